# SPDX-License-Identifier: MIT
"""Measures a guest with KHide beside a control that differs in one setting."""

import statistics
from collections.abc import Mapping

from xenveil_lab import Guest

from .boot import count_boot
from .khide import LOOPS, exits

BOOTS, RUNS = 4, 5
BOOT = "From xl create to init"
# Modules are held still, as a move in the middle of a loop would outweigh what is measured.
STILL = "adelie.period_ms=0"

# For each row, the instructions, and KHide's exits where they are counted.
Figures = dict[str, tuple[float, int | None]]


def _loop(guest: Guest, name: str, rounds: int) -> tuple[float, int]:
    guest.run(f"/guest-probe loop {name} 1")
    before = exits(guest)
    fewest = min(map(int, guest.run(f"for i in $(seq {RUNS}); do /guest-probe loop {name} {rounds}; done").split()))
    return fewest / rounds, exits(guest) - before


def module_load(guest: Guest, name: str) -> float:
    """Returns the median, since a rare round is far cheaper than all the others."""
    return statistics.median(map(int, guest.run(f"/guest-probe load /{name}.ko {name}").split()))


def boot_and_loops(guest: Guest) -> Figures:
    """Returns the fewest instructions of several boots, and the exits of all together."""
    boots, loops = [], []
    for _ in range(BOOTS):
        boots.append(sum(count_boot(guest)))
        loops.append({name: _loop(guest, name, rounds) for name, rounds in LOOPS.items()})
        guest.destroy()
    figures: Figures = {BOOT: (min(boots), None)}
    for name in LOOPS:
        figures[name] = min(each[name][0] for each in loops), sum(each[name][1] for each in loops)
    return figures


def report(titles: tuple[str, str], control: Figures, measured: Figures, targets: Mapping[str, float]) -> None:
    print("\nInstructions on Bochs, an emulator, with khide = 1. Loops are per round.\n")
    print(f"| | {' | '.join(titles)} | Ratio | Target | KHide exits |\n|---|--:|--:|--:|--:|--:|")
    for name, (count, taken) in measured.items():
        base = control[name][0]
        cells = f"{base:,.0f}", f"{count:,.0f}", f"{count / base:.4f}", targets.get(name), taken
        print(f"| {name} | {' | '.join('' if cell is None else str(cell) for cell in cells)} |")
