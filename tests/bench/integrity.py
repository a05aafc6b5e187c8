# SPDX-License-Identifier: MIT
"""What integrity costs, beside KHide alone."""

from xenveil_lab import Guest, Host
from xenveil_lab.common import progress

from .boot import MEMORY_MB, bench_host
from .khide import LOOPS
from .pairs import BOOT, STILL, Figures, boot_and_loops, module_load, report

TARGETS = {BOOT: 1.01, **dict.fromkeys(LOOPS, 1.002)}


def measure(host: Host, integrity: int) -> Figures:
    progress(f"measuring integrity = {integrity} (about 5 min)")
    guest = Guest(host, "bench", args=STILL, memory=MEMORY_MB, khide=1, kaslr="function", integrity=integrity)
    figures = boot_and_loops(guest)
    with guest:
        first, fewest = map(int, guest.run("/guest-probe seccomp 20").split())
        module = module_load(guest, "dummy")
    return figures | {
        "Loading the first seccomp filter": (first, None),
        "Loading another": (fewest, None),
        "Loading and unloading dummy": (module, None),
    }


def main() -> None:
    with bench_host() as host:
        report(("integrity = 0", "integrity = 1"), measure(host, 0), measure(host, 1), TARGETS)
