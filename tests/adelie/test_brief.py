# SPDX-License-Identifier: MIT
"""The proof that a function cannot sleep, on a small kernel that the real assembler and linker have made."""

import random

import pytest

from brief import reasons_to_sleep
from call_graph import CallGraph
from xenveil_lab.common import tool

START = """
.macro function name, code:vararg
    .type \\name, @function
\\name:
    .irp line, \\code
    \\line
    .endr
    ret
    .size \\name, . - \\name
.endm
.macro alternative instruction:vararg
1:  .skip 8, 0x90
    .pushsection .altinstr_replacement, "ax"
2:  \\instruction
3:  .section .altinstructions, "a"
    .long 1b - ., 2b - ., 0
    .byte 8, 3b - 2b
    .popsection
.endm
.macro may_fault
1:  mov (%rdi), %rax
    .pushsection __ex_table, "a"
    .long 1b - ., 1b - ., 3
    .popsection
.endm
.data
pv_ops: .quad 0, 0
pointer: .quad 0
.section .init.text, "ax"
function only_at_boot, nop
.text
__x86_return_thunk: ret
__x86_indirect_thunk_rax: jmp *%rax
function __schedule, nop
function __SCT__hook, "jmp leaf"
function __SCT__tp_func_event, "call *%rax"
function _printk, "call *%rax"
function labelled.cold, "call __schedule"
"""
BRIEF = {
    "leaf": "nop",
    "chain": '"call leaf", "jmp __x86_return_thunk"',
    "recursive": '"call recursive", "jne chain"',
    "paravirtual": '"call *pv_ops+8(%rip)"',
    "traced": '"call __SCT__tp_func_event"',
    "reporting": '"call _printk"',
    "harmless_alternative": '"alternative call leaf"',
}
SLEEPING = {
    "direct": '"call __schedule"',
    "deep": '"call leaf", "call direct"',
    "tail": '"jmp deep"',
    "conditional_tail": '"jne deep"',
    "into_the_middle": '"jmp direct + 5"',
    "register": '"call *%rax"',
    "memory": '"call *pointer(%rip)"',
    "prefixed": '"notrack jmp *%rax"',
    "retpoline": '".byte 0x2e", "call __x86_indirect_thunk_rax"',
    "static_call": '"call __SCT__hook"',
    "faulting": "may_fault",
    "patched": '"alternative call __schedule"',
    "labelled": "nop",
    "freed": '"call only_at_boot"',
    "into_a_thunk": '"jmp __x86_return_thunk + 1"',
}


@pytest.fixture(scope="module")
def reasons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    functions = "".join(f"function {name}, {code}\n" for name, code in (BRIEF | SLEEPING).items())
    (folder / "kernel.s").write_text(f"{START}{functions}.type alias, @function\n.set alias, direct\n")
    tool("gcc", "-nostdlib", "-static", "-Wl,-e,0", "-o", folder / "vmlinux", folder / "kernel.s")
    return reasons_to_sleep(CallGraph(folder / "vmlinux", "objdump").callees)


def test_function_that_reaches_nothing_doubtful_is_proved(reasons):
    assert not BRIEF.keys() & reasons.keys()


@pytest.mark.parametrize("name", [*SLEEPING, "alias"])
def test_each_way_to_sleep_is_found(reasons, name):
    assert name in reasons


def test_verdict_is_that_of_a_plain_search():
    draw = random.Random(1)
    for _ in range(300):
        names = [f"f{number}" for number in range(12)]
        anything = [*names, "__schedule", "unknown", "panic"]
        graph = {name: set(draw.sample(anything, draw.randrange(3))) for name in (*names, "__schedule", "panic")}
        found = reasons_to_sleep(graph)
        for name in names:
            reached = {name}
            for _ in anything:
                reached |= {callee for each in reached - {"panic"} for callee in graph.get(each, ())}
            assert (name in found) == bool(reached & {"__schedule", "unknown"})
