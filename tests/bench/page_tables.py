# SPDX-License-Identifier: MIT
"""What LAZARUS and FLARE cost, each beside the kernel that it replaces, and what they leave to a prober."""

import functools
import tempfile
from pathlib import Path
from statistics import mean

from support import BUILD
from support.surveying import BOTH, FLARE_ALONE, LAZARUS_ALONE, STOCK_PTI, UNPROTECTED, Surveyed
from xenveil_lab import Guest, make_initrd
from xenveil_lab.common import progress

from .boot import MEMORY_MB, bench_host, count_boot

PAGE = 4096
BOOTS = 8
LOOPS = {"syscall": 2000, "fault": 200, "fork": 10}
MODULE_ROUNDS, TRIES = 4, 5
KERNELS = {"Neither": UNPROTECTED, "FLARE": FLARE_ALONE, "Stock PTI": STOCK_PTI, "LAZARUS": LAZARUS_ALONE, "Both": BOTH}
CONTROLS = {"FLARE": "Neither", "LAZARUS": "Stock PTI", "Both": "Stock PTI"}


def _module_load(guest: Guest) -> float:
    """Uses Xen's count of CPU time, because the loop sleeps and the kernel's workers do a part of each load."""

    def spent(rounds: int) -> int:
        before = int(guest.host.run(f"dom0-probe cpu-time {guest.domid}"))
        guest.run(f"/guest-probe loop module {rounds}")
        return int(guest.host.run(f"dom0-probe cpu-time {guest.domid}")) - before

    spent(1)
    return (min(spent(MODULE_ROUNDS) for _ in range(3)) - min(spent(0) for _ in range(3))) / MODULE_ROUNDS / TRIES


@functools.cache
def instructions(name: str) -> dict[str, float]:
    progress(f"counting instructions: {name} (about 1 min)")
    with bench_host() as host:
        guest = Guest(host, "bench", args=KERNELS[name], memory=MEMORY_MB, kaslr="base")
        counts: dict[str, float] = {"boot": count_boot(guest)[1]}
        for loop, rounds in LOOPS.items():
            counts[loop] = int(guest.run(f"/guest-probe loop {loop} {rounds}")) / rounds
        return counts | {"module": _module_load(guest)}


def _survey(initrd: Path, name: str) -> tuple[float, dict[str, float]]:
    """Returns the mean KiB of page tables, which vary with the layout, and the most bits that any boot leaked."""
    tables, leaks = [], []
    for _ in range(BOOTS):
        with Surveyed(BUILD / "guest/vmlinuz", initrd, KERNELS[name], MEMORY_MB) as guest:
            guest.run("insmod /probe.ko")
            survey = guest.survey()
        tables.append(len(survey.tables.raw) * PAGE / 1024)
        leaks.append(survey.leaks)
    return mean(tables), {place: max(leak[place]["leaked_bits"] for leak in leaks) for place in leaks[0]}


def _print_header(first: str) -> None:
    print(f"| {first} | {' | '.join(KERNELS)} |\n|---|{'--:|' * len(KERNELS)}")


def main() -> None:
    counts = {name: instructions(name) for name in KERNELS}
    progress(f"surveying {BOOTS} boots of each (about 2 min)")
    with tempfile.TemporaryDirectory() as scratch:
        initrd = make_initrd(Path(scratch, "initrd"), files=[BUILD / "probes/probe.ko"])
        surveys = {name: _survey(initrd, name) for name in KERNELS}

    print(
        "\nInstructions on Bochs, an emulator, and page tables on QEMU. Changes are against the control to the left.\n"
    )
    _print_header("")
    for row in counts["Neither"]:
        cells = (
            f"{count[row] / counts[CONTROLS[name]][row] - 1:+.2%}" if name in CONTROLS else f"{count[row]:,.0f}"
            for name, count in counts.items()
        )
        print(f"| {row} | {' | '.join(cells)} |")
    sizes = (
        f"{size - surveys[CONTROLS[name]][0]:+.0f}" if name in CONTROLS else f"{size:.0f}"
        for name, (size, _) in surveys.items()
    )
    print(f"| KiB of page tables | {' | '.join(sizes)} |\n")

    _print_header("Bits leaked")
    for place in surveys["Neither"][1]:
        print(f"| {place} | {' | '.join(f'{bits[place]:.1f}' for _, bits in surveys.values())} |")
