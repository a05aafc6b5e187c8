# SPDX-License-Identifier: MIT
"""What the full kernel's hardening costs, beside Debian's cloud configuration with the same layers."""

import re
import tempfile
from pathlib import Path

from support import BUILD
from support.subjects import cloud_kernel, full_kernel
from xenveil_lab import Guest, Host, Kernel, Machine
from xenveil_lab.common import progress

from .boot import count_boot
from .khide import LOOPS

MEMORY_MB = 512
ROUNDS = 3
CONTROL = "Debian's options"
# Each setting is a kernel and its parameters. The other additions have no switch at boot.
SETTINGS = {
    CONTROL: ("cloud", ""),
    "The full kernel": ("full", ""),
    "With page_table_check=off": ("full", "page_table_check=off"),
    "With slab_merge": ("full", "slab_merge"),
    "With init_on_free=1": ("full", "init_on_free=1"),
}


def measure(host: Host, setting: str) -> dict[str, float]:
    progress(f"measuring: {setting} (about 1 min)")
    guest = Guest(host, "bench", *SETTINGS[setting], memory=MEMORY_MB)
    figures: dict[str, float] = {"boot": count_boot(guest)[1]}
    (free,) = re.findall(r"MemFree: +(\d+)", guest.run("cat /proc/meminfo"))
    figures["KiB in use"] = (MEMORY_MB << 10) - int(free)
    for name, rounds in LOOPS.items():
        figures[name] = min(int(guest.run(f"/guest-probe loop {name} {rounds}")) for _ in range(ROUNDS)) / rounds
    guest.destroy()
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        files = {"/usr/bin/dom0-probe": BUILD / "probes/dom0-probe"}
        for folder in cloud_kernel(), full_kernel():
            files |= Kernel(folder.name).files(Path(scratch), [BUILD / "probes/guest-probe"])
        with Host(Machine("intel"), files) as host:
            control, *others = (measure(host, setting) for setting in SETTINGS)

    print("\nThe guest's instructions on Bochs, an emulator, and its memory. Loops are per round.\n")
    print(f"| | {' | '.join(control)} |\n|---|{'--:|' * len(control)}")
    print(f"| {CONTROL} | {' | '.join(f'{value:,.0f}' for value in control.values())} |")
    for setting, figures in zip(list(SETTINGS)[1:], others, strict=True):
        print(f"| {setting} | {' | '.join(f'{figures[name] / old - 1:+.1%}' for name, old in control.items())} |")
