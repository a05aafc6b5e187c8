# SPDX-License-Identifier: MIT
"""What the compiler plugin costs, natively, beside builds without it."""

import shutil
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from support import BUILD, CACHE
from support.census import Census
from support.subjects import PLUGIN_SETTINGS, PROGRAMS, plugin_flags, shell, small_kernel
from xenveil_lab.common import progress

ROUNDS, COMPILE_ROUNDS = 15, 5
KERNEL_FILES = ("lib/rhashtable.c", "fs/select.c", "net/ipv4/tcp_input.c", "drivers/net/tun.c")
SETTINGS = ("plain", *PLUGIN_SETTINGS)

Row = dict[str, float]


def _print(name: str, row: Row, unit: str = "{:.3f} s") -> None:
    changes = " | ".join(f"{row[setting] / row['plain'] - 1:+.1%}" for setting in PLUGIN_SETTINGS)
    print(f"| {name} | {unit.format(row['plain'])} | {changes} |", flush=True)


def _flags(scratch: Path, setting: str) -> list[str]:
    (scratch / "seed").write_text("1")
    return plugin_flags(scratch / "seed", *PLUGIN_SETTINGS[setting]) if setting != "plain" else []


def _least(rounds: int, run: Callable[[str], float]) -> Row:
    """Returns each setting's best time.

    The settings take turns, so that a change in the machine's load hits them all.
    """
    times = [{setting: run(setting) for setting in SETTINGS} for _ in range(rounds)]
    return {setting: min(each[setting] for each in times) for setting in SETTINGS}


def _measure_compiling(scratch: Path) -> Row:
    """Times files of Linux that build outside of its tree, with the guest kernel's own flags and no cache."""
    progress("timing the compiler (about 2 min)")
    folder = scratch / "kernel-files"
    folder.mkdir()
    for name in KERNEL_FILES:
        shutil.copy(CACHE / "linux/tree" / name, folder)
    objects = " ".join(f"{Path(name).stem}.o" for name in KERNEL_FILES)

    def compile_all(setting: str) -> float:
        (folder / "Kbuild").write_text(f"obj-m := {objects}\nccflags-y := {' '.join(_flags(scratch, setting))}\n")
        script = f'rm -f *.o; make -C "$HEADERS" M="$PWD" CONFIG_GCC_PLUGINS= {objects}'
        return shell(script, folder, HEADERS=str(BUILD / "guest/headers"))

    return _least(COMPILE_ROUNDS, compile_all)


def _run(scratch: Path, program: str, script: str, setting: str) -> float:
    return shell(script, scratch / f"{program}-{setting}", TEXT=str(scratch / "text"))


def _measure_programs(scratch: Path) -> dict[str, Row]:
    with tarfile.open(scratch / "text", "w") as text:
        text.add(BUILD / "guest/headers/include", "include")
    runs = {}
    for program in PROGRAMS.values():
        progress(f"building {program.name} {len(SETTINGS)} times, and timing it (about 4 min)")
        for setting in SETTINGS:
            program.build(scratch / f"{program.name}-{setting}", _flags(scratch, setting))
        for name, script in program.workloads.items():
            runs[f"{program.name}, {name}"] = _least(ROUNDS, partial(_run, scratch, program.name, script))
    return runs


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs, compiling = _measure_programs(Path(scratch)), _measure_compiling(Path(scratch))
    print(f"\nCPU time, natively: the least of {ROUNDS} runs, or of {COMPILE_ROUNDS} for the compiler.\n")
    print("| | Without the plugin | Default | Flat 50%, all calls lifted |\n|---|--:|--:|--:|")
    for name, row in runs.items():
        _print(name, row)
    _print("Geometric mean", {setting: geometric_mean(row[setting] for row in runs.values()) for setting in SETTINGS})
    _print(f"Compiling {len(KERNEL_FILES)} files of Linux", compiling)

    kernels = {setting: Census(small_kernel(setting, 1) / "vmlinux") for setting in SETTINGS}
    sizes: Row = {setting: sum(each.size for each in kernel.functions) for setting, kernel in kernels.items()}
    _print("Bytes in a small kernel's functions", sizes, "{:,}")
