# SPDX-License-Identifier: MIT
"""What an ordinary user gets back from an address of the kernel's, by tests/probes/entry-probe.c."""

from support import TOP
from xenveil_lab.common import tool

WIDTHS = (64, 32)
WAYS = ["jump", "sample", "step", "load"]


def compile_probes(folder):
    flags = "-O2 -s -static -Wall -Wextra -Wno-unused-parameter -Werror".split()
    for bits in WIDTHS:
        tool("gcc", f"-m{bits}", *flags, "-o", folder / f"entry-probe-{bits}", TOP / "tests/probes/entry-probe.c")
    return [folder / f"entry-probe-{bits}" for bits in WIDTHS]


def outcomes(guest, start, size, bits=64):
    """The words that each way of trying gave. It fails unless every byte gave the same, but for its own address."""
    # Debian's default keeps users from perf altogether, and upstream's does not.
    answer = guest.run(f"echo 2 >/proc/sys/kernel/perf_event_paranoid; /entry-probe-{bits} {start:x} {size:x}")
    rows = [line.split() for line in answer.splitlines()]
    assert [(row[0], int(row[1]) >= size) for row in rows] == [(way, True) for way in WAYS], answer
    found = {row[0]: row[2:] for row in rows}
    assert all("T" in words for words in found.values()), answer
    return found
