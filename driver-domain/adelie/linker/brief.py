# SPDX-License-Identifier: GPL-2.0-only
"""Lists the kernel's exported functions that cannot sleep. A module keeps its generation while it calls one of them.

A function can sleep unless all that it can reach is known not to. So whatever this program cannot follow counts as
sleeping: an indirect branch, a static call, an instruction that may fault, and code outside any function.
"""

import argparse
import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Set
from pathlib import Path

from call_graph import PARAVIRT, CallGraph
from xenveil import XenveilError

# The proof stops at these, which the kernel itself calls with interrupts off or from any context.
TRUSTED = (
    # Returning, and operations that stand for an instruction, a hypercall or a spinlock.
    "__x86_return_thunk",
    PARAVIRT,
    "__SCT__xen_hypercall",
    # Tracing.
    "__fentry__",
    "__SCT__tp_func_*",
    # Preemption, which the kernel puts off while a CPU keeps a generation.
    "__SCT__preempt_schedule",
    "__SCT__preempt_schedule_notrace",
    "preempt_schedule",
    "preempt_schedule_notrace",
    "preempt_schedule_thunk",
    "preempt_schedule_notrace_thunk",
    # Reports of bugs.
    "_printk",
    "vprintk",
    "dump_stack",
    "panic",
    "__ubsan_handle_*",
    # Wake-ups, which call through pointers with the scheduler's or a queue's lock held.
    "__wake_up_common",
    "wake_up_q",
    "try_to_wake_up",
    "rcu_read_unlock_special",
)
SLEEPING = ("__schedule", "__SCT__*")

# The stub for a brief call overwrites %r11, as C allows. Functions in assembly may have conventions of their own, but
# not those that the compiler calls by itself.
CALLED_BY_COMPILER = ("memcpy", "memmove", "memset")
EXPORT = "__export_symbol_"


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return name in patterns or any(name.startswith(each[:-1]) for each in patterns if each.endswith("*"))


def reasons_to_sleep(callees: Mapping[str, Set[str]]) -> dict[str, str | None]:
    """Returns, for each function that may sleep, its callee on a shortest way to something that is not proved."""
    callers = defaultdict(list)
    for caller in sorted(callees):
        if not _matches(caller, TRUSTED):
            for callee in callees[caller]:
                callers[callee].append(caller)

    ends = (name for name in sorted({*callers, *callees}) if name not in callees or _matches(name, SLEEPING))
    reasons: dict[str, str | None] = {name: None for name in ends if not _matches(name, TRUSTED)}
    waiting = deque(reasons)
    while waiting:
        callee = waiting.popleft()
        for caller in callers[callee]:
            if caller not in reasons:
                reasons[caller] = callee
                waiting.append(caller)
    return reasons


def exports_from_c(vmlinux_o: Path, readelf: str) -> Iterator[str]:
    """Each export leaves a local symbol, and those follow the name of their source file."""
    table = subprocess.run([readelf, "--syms", "--wide", vmlinux_o], check=True, stdout=subprocess.PIPE, text=True)
    source = ""
    for kind, name in re.findall(r"(?m) (FILE|NOTYPE) +LOCAL .* (\S+)$", table.stdout):
        if kind == "FILE":
            source = name
        elif name.startswith(EXPORT) and source.endswith(".c"):
            yield name.removeprefix(EXPORT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vmlinux", type=Path, help="the kernel, with vmlinux.o beside it")
    parser.add_argument("--objdump", default="objdump")
    parser.add_argument("--readelf", default="readelf")
    parser.add_argument("--why", nargs="+", metavar="FUNCTION", help="show what keeps these off the list instead")
    arguments = parser.parse_args()
    try:
        callees = CallGraph(arguments.vmlinux, arguments.objdump).callees
        exports = {*exports_from_c(arguments.vmlinux.with_suffix(".o"), arguments.readelf), *CALLED_BY_COMPILER}
    except (XenveilError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{arguments.vmlinux}: error: {error}")

    reasons = reasons_to_sleep(callees)
    for name in arguments.why or ():
        way = [name]
        while reason := reasons.get(way[-1]):
            way.append(reason)
        print(" > ".join(way) if name in reasons else f"{name} cannot sleep")
    if not arguments.why:
        brief = (name for name in exports if name in callees and name not in reasons)
        print(*sorted(name for name in brief if not _matches(name, TRUSTED)), sep="\n")


if __name__ == "__main__":
    main()
