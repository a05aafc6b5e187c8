# SPDX-License-Identifier: MIT
"""Native cycles of the real stubs and wrappers, which a count of instructions does not show."""

import shutil
import tempfile
from pathlib import Path

from support import BUILD, TOP
from xenveil_lab.common import tool

HERE = Path(__file__).parent
RUNS = 5
MITIGATIONS = {"none": "None, or enhanced IBRS", "retpoline": "Retpolines", "safe-ret": "Retpolines and Safe RET"}
CALLS = ("A brief call out", "A call out that may sleep", "A call in")
# The linker marks both ends of a section whose name is a word of C.
SECTIONS = {".return_sites": "return_sites", ".retpoline_sites": "retpoline_sites", ".text..stubs": "moving"}
# Only a move, or a new user of a stack, leads to these.
UNUSED = ("adelie_note_use", "adelie_claim_stack", "adelie_rekey_call", "adelie_decrypt")


def _build(folder: Path, moving: str) -> Path:
    shutil.copytree(HERE / "calls", folder)
    for name in "entry.S", "private.h":
        shutil.copy(TOP / "driver-domain/adelie/runtime" / name, folder)
    make = "make", "-C", BUILD / "guest/headers", f"M={folder}"
    tool(*make, f"ADELIE={moving}", "modules")
    tool(*make, "ADELIE=n", "kernel.o", "entry.o")

    objects = [folder / name for name in ("module.ko", "kernel.o", "entry.o")]
    for each in objects:
        tool("objcopy", *(f"--rename-section={old}={new}" for old, new in SECTIONS.items()), each)
    flags = "-O2", "-Wall", "-Wextra", "-Werror", "-fno-pie", "-no-pie", "-Wl,-z,noexecstack"
    unused = (f"-Wl,--defsym={name}=0" for name in UNUSED)
    tool("gcc", *flags, *unused, "-o", folder / "cycles", HERE / "cycles.c", *objects)
    return folder / "cycles"


def main() -> None:
    print("\nCycles of a call to an empty function, natively. The spread is that of the ratio over several runs.\n")
    print("| Mitigation | Call | Stock | Adelie | Ratio | Spread |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        programs = {moving: _build(Path(scratch, moving), moving) for moving in "ny"}
        for mitigation, title in MITIGATIONS.items():
            runs = [
                [list(map(float, tool(program, mitigation, moving).split())) for moving, program in programs.items()]
                for _ in range(RUNS)
            ]
            for row, call in enumerate(CALLS):
                pairs = sorted(((run[0][row], run[1][row]) for run in runs), key=lambda pair: pair[1] / pair[0])
                ratios = [moved / stock for stock, moved in pairs]
                stock, moved = pairs[RUNS // 2]
                figures = f"{stock:.1f} | {moved:.1f} | {moved / stock:.2f} | {ratios[-2] - ratios[1]:.2f}"
                print(f"| {'' if row else title} | {call} | {figures} |")
