# SPDX-License-Identifier: MIT
"""The planner fails the build on what it cannot repair. These are small links with the real tools."""

import subprocess

import pytest

from link import Link, PlanError, Ref
from plan_format import PlanFormat
from support import TOP
from support.headers import assert_facts
from tables import Key

LOADER = TOP / "hv/kaslr-loader"
SCRIPT = """SECTIONS {
    . = 0xffffffff81000000;
    .text : AT(0x1000000) { *(.text) }
    .text.shuffled : ALIGN(16) SUBALIGN(16) { *(.text.[a-z]*) . = ALIGN(16); }
    .data : { *(.data) }
}"""
FUNCTIONS = """
.text
_start: nop
.section .text.first, "ax"
first: .fill 16, 1, 0x90
.Lend:
.section .text.second, "ax"
second: call first
"""


def link(folder, source):
    (folder / "script").write_text(SCRIPT)
    subprocess.run(["as", "-o", "a.o"], input=f"{FUNCTIONS}{source}\n".encode(), cwd=folder, check=True)
    subprocess.run("ld -e 0 -T script -Map map -o out a.o".split(), cwd=folder, check=True)
    return Link(folder / "out", folder / "map")


def test_end_of_a_unit_is_not_the_start_of_the_next(tmp_path):
    found = link(tmp_path, ".data; .quad .Lend; .quad second; .long second - .; .quad _start")
    assert sorted(found.refs) == [Ref(33, 0, True), Ref(48, 0, False), Ref(56, 1, False), Ref(64, 1, True)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (".data; .quad first - .", "has type 24"),
        (".data; .quad first + 0x80000000", "64-bit value that is derived"),
        (".balign 4096", "aligned to more than 64"),
        ("after:", "after is at the very end"),
        ('.section .text.empty, "ax"; .Lempty: .data; .quad .Lempty', "empty function"),
        ('.section .text.first, "ax", @progbits, unique, 1; nop', "several sections named .text.first"),
    ],
)
def test_refusal_names_the_place(tmp_path, source, cause):
    with pytest.raises(PlanError, match=cause) as refusal:
        link(tmp_path, source)
    assert "a.o" in str(refusal.value)


def test_planner_reads_the_loaders_headers_as_the_compiler_does():
    form = PlanFormat(LOADER)
    macros = "KASLR_MAX_UNITS", "PLAN_VERSION", "PLAN_REF_GAP", "PLAN_REF_RELATIVE", "PLAN_REF_UNIT_SHIFT"
    table = form.pack("plan_table", key=3, row_size=2, position=1)
    facts = {macro: form.number(macro) for macro in macros} | {key: form.key(key) for key in Key}
    facts |= {"sizeof(struct plan_table)": len(table), "offsetof(struct plan_table, key)": table.index(3)}
    assert_facts(facts, LOADER / "plan.h")


def test_field_that_the_planner_does_not_know_fails_the_build():
    with pytest.raises(PlanError, match="struct plan_table differ in key"):
        PlanFormat(LOADER).pack("plan_table", position=1, row_size=2)
