# SPDX-License-Identifier: MIT
"""The planner fails the build on what it cannot repair. These are small links with the real tools."""

import subprocess

import pytest

from link import Link, PlanError, Ref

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
