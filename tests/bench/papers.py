# SPDX-License-Identifier: MIT
"""Each paper's headline figures beside ours, as a table and a plot.

The papers timed hardware; we count instructions.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from support import BUILD
from support.census import Census
from xenveil_lab import Kernel

from . import adelie, boot, page_tables, system

PLOT = BUILD / "papers.svg"


class Headline(NamedTuple):
    paper: str
    figure: str
    theirs: float
    ours: float


def _function_bytes(setting: str) -> int:
    return sum(each.size for each in Census(Kernel(system.build_kernel(setting)).folder / "vmlinux").functions)


def _headlines() -> Iterator[Headline]:
    boots = {name: sum(counts) for name, counts in boot.measure().items()}
    base, off = boots['kaslr = "base"'], boots['kaslr = "off"']
    yield Headline("In-monitor KASLR", "Boot, against no KASLR", 0.04, base / off - 1)
    yield Headline("In-monitor KASLR", "Boot, against self-randomization", -0.22, base / boots[boot.PEER] - 1)

    yield Headline("KHide", "Size of the code", 0.27, _function_bytes(system.ALL) / _function_bytes(system.CONTROL) - 1)
    yield Headline("KHide", "Web server; ours with all layers", 0.04, system.cost("Web server"))

    neither, flare, lazarus = map(page_tables.instructions, ("Neither", "FLARE", "LAZARUS"))
    yield Headline("LAZARUS", "System calls, against no isolation", 0.47, lazarus["syscall"] / neither["syscall"] - 1)
    yield Headline("FLARE", "Loading a module", 0.04, flare["module"] / neither["module"] - 1)

    calls = adelie.calls_and_moves()
    yield Headline("Adelie", "Null ioctl", 0.10, calls.moving_ioctl / calls.ordinary_ioctl - 1)
    yield Headline("Adelie", "Share of a core for moves at 20 ms", 0.004, calls.move * 50 / 2e9)


def _plot(headlines: Sequence[Headline], target: Path) -> None:
    from matplotlib import figure as figures  # type: ignore[import-not-found]
    from matplotlib import rcParams

    # These settings keep the labels as text in the SVG, and make the same figures give the same file.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "xenveil"})
    figure = figures.Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for shift, label, colour, values in (
        (-0.2, "The paper: time, on hardware", "#9aa5b1", [100 * each.theirs for each in headlines]),
        (0.2, "xenveil: instructions, on an emulator", "#1f6fb2", [100 * each.ours for each in headlines]),
    ):
        bars = axes.barh([row + shift for row in range(len(headlines))], values, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%+.1f", padding=3)
    axes.set_yticks(range(len(headlines)), [f"{each.paper}\n{each.figure}" for each in headlines])
    axes.set(xlabel="Cost in percent; less is better", xmargin=0.12)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(target, metadata={"Date": None})


def main() -> None:
    headlines = list(_headlines())
    print("\n| Paper | Figure | Theirs | Ours |\n|---|---|--:|--:|")
    for each in headlines:
        print(f"| {each.paper} | {each.figure} | {100 * each.theirs:+.2g}% | {each.ours:+.2%} |")
    _plot(headlines, PLOT)
    print(f"\nThe plot is {PLOT}.")
