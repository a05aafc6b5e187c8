# SPDX-License-Identifier: MIT
"""What the compiler plugin costs, natively, beside builds without it."""

import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from xenveil_lab import BUILD
from xenveil_lab.common import progress

from .census import Census
from .subjects import PLUGIN_SETTINGS, PROGRAMS, plugin_flags, shell, small_kernel

ROUNDS = 15
SETTINGS = ("plain", *PLUGIN_SETTINGS)

Row = dict[str, float]


def _print(name: str, row: Row, unit: str = "{:.3f} s") -> None:
    changes = " | ".join(f"{row[setting] / row['plain'] - 1:+.1%}" for setting in PLUGIN_SETTINGS)
    print(f"| {name} | {unit.format(row['plain'])} | {changes} |", flush=True)


def _measure_programs(scratch: Path) -> tuple[dict[str, Row], Row]:
    (scratch / "seed").write_text("1")
    with tarfile.open(scratch / "text", "w") as text:
        text.add(BUILD / "guest/headers/include", "include")
    runs: dict[str, Row] = defaultdict(dict)
    builds = dict.fromkeys(SETTINGS, 0.0)
    for program in PROGRAMS.values():
        progress(f"building {program.name} {len(SETTINGS)} times, and timing it (about 4 min)")
        folders = {setting: scratch / f"{program.name}-{setting}" for setting in SETTINGS}
        for setting, folder in folders.items():
            flags = plugin_flags(scratch / "seed", *PLUGIN_SETTINGS[setting]) if setting != "plain" else []
            builds[setting] += program.build(folder, flags)
        for name, script in program.workloads.items():
            row = runs[f"{program.name}, {name}"]
            # In turns, so that all see the same machine.
            for setting in SETTINGS * ROUNDS:
                seconds = shell(script, folders[setting], TEXT=str(scratch / "text"))
                row[setting] = min(row.get(setting, seconds), seconds)
    return runs, builds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs, builds = _measure_programs(Path(scratch))
    print(f"\nCPU time, natively: the least of {ROUNDS} runs.\n")
    print("| | Without the plugin | Default | Flat 50%, all calls lifted |\n|---|--:|--:|--:|")
    for name, row in runs.items():
        _print(name, row)
    _print("Geometric mean", {setting: geometric_mean(row[setting] for row in runs.values()) for setting in SETTINGS})
    _print("Compiling both", builds, "{:.0f} s")

    kernels = {setting: Census(small_kernel(setting, 1) / "vmlinux") for setting in SETTINGS}
    sizes: Row = {setting: sum(each.size for each in kernel.functions) for setting, kernel in kernels.items()}
    _print("Bytes in a small kernel's functions", sizes, "{:,}")
