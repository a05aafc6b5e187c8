# SPDX-License-Identifier: MIT
"""What the full kernel's hardening costs, beside Debian's cloud kernel."""

import re
import tempfile
from pathlib import Path

from support import BUILD
from support.subjects import full_kernel
from xenveil_lab import Guest, Host, Kernel, Machine
from xenveil_lab.common import progress

from .boot import count_boot
from .khide import LOOPS

MEMORY_MB = 512
ROUNDS = 3
CONTROL = "Debian's kernel"
# Of the layers, only diversity is left. It has no switch at boot, and neither have the other additions.
STOCK_PTI = "pti=on lazarus=off flare=off"
SWITCHES = "page_table_check=off", "slab_merge", "init_on_free=1"
SETTINGS = {
    CONTROL: ("debian-6.12", "pti=on"),
    "The full kernel": ("full", STOCK_PTI),
    **{f"With {each}": ("full", f"{STOCK_PTI} {each}") for each in SWITCHES},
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
        for name in "debian-6.12", full_kernel().name:
            files |= Kernel(name).files(Path(scratch), [BUILD / "probes/guest-probe"])
        with Host(Machine("intel"), files) as host:
            control, *others = (measure(host, setting) for setting in SETTINGS)

    print("\nThe guest's instructions on Bochs, an emulator, and its memory. Loops are per round.\n")
    print(f"| | {' | '.join(control)} |\n|---|{'--:|' * len(control)}")
    print(f"| {CONTROL} | {' | '.join(f'{value:,.0f}' for value in control.values())} |")
    for setting, figures in zip(list(SETTINGS)[1:], others, strict=True):
        print(f"| {setting} | {' | '.join(f'{figures[name] / old - 1:+.1%}' for name, old in control.items())} |")
