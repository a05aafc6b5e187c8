# SPDX-License-Identifier: MIT
"""What hiding the tables costs, beside the same kernel with khide.tables=off."""

import struct
import tempfile
from pathlib import Path

from support import BUILD
from xenveil_lab import Guest, Host, Kernel, make_initrd
from xenveil_lab.common import progress, tool
from xenveil_lab.initrd import DISK_DRIVERS

from .boot import BOOTS, MEMORY_MB, bench_host, count_boot
from .khide import LOOPS, exits

PROBES = BUILD / "probes"
RUNS = 5
LOAD = "Loading and unloading {}"
TARGETS = {
    "Boot": 1.03,
    **dict.fromkeys(LOOPS, 1.002),
    **{LOAD.format(name): 1.1 for name in ("dummy", "fuse")},
}
BACKTRACE_TARGET = 5

# For each row, the instructions and KHide's exits.
Figures = dict[str, tuple[float, int | None]]


def _guest(host: Host, tables: str) -> Guest:
    """Modules are held still, as a move in the middle of a loop would outweigh what is measured."""
    args = f"adelie.period_ms=0 khide.tables={tables}"
    return Guest(host, "bench", args=args, memory=MEMORY_MB, khide=1, kaslr="function")


def _boot(host: Host, tables: str) -> int:
    guest, counts = _guest(host, tables), []
    for _ in range(BOOTS):
        counts.append(sum(count_boot(guest)))
        guest.destroy()
    return min(counts)


def _loop(guest: Guest, name: str, rounds: int) -> tuple[float, int]:
    guest.run(f"/guest-probe loop {name} 1")
    before = exits(guest)
    fewest = min(map(int, guest.run(f"for i in $(seq {RUNS}); do /guest-probe loop {name} {rounds}; done").split()))
    return fewest / rounds, exits(guest) - before


def measure(host: Host, tables: str, initrd: Path, disk: Path) -> Figures:
    progress(f"measuring khide.tables={tables} (about 5 min)")
    figures: Figures = {"Boot": (_boot(host, tables), None)}
    guest = _guest(host, tables)
    guest.settings |= {"ramdisk": guest.copy_of(initrd), "disk": [f"{guest.copy_of(disk)},raw,xvda,rw"]}
    with guest:
        figures |= {name: _loop(guest, name, rounds) for name, rounds in LOOPS.items()}
        for name in "dummy", "fuse":
            figures[LOAD.format(name)] = int(guest.run(f"/guest-probe load /{name}.ko {name}")), None
        guest.run("mount /dev/xvda /mnt; insmod /probe.ko")
        for probe, where in ("backtrace", "a system call"), ("ext4_backtrace", "ext4"):
            for named, how in enumerate(("", ", with names")):
                answer = guest.run(f"exec 3<>/sys/kernel/debug/probe/run; echo {probe} {named} >&3; cat <&3")
                frames, ticks = struct.unpack("<QQ", bytes.fromhex(answer))
                figures[f"Backtrace of {frames} frames from {where}{how}"] = ticks, None
    return figures


def main() -> None:
    with bench_host() as host, tempfile.TemporaryDirectory() as scratch:
        files = [*Kernel().modules("dummy"), *Kernel().modules("fuse"), PROBES / "probe.ko", PROBES / "guest-probe"]
        initrd = make_initrd(Path(scratch, "initrd"), Kernel().drivers(*DISK_DRIVERS), files)
        tool("mke2fs", "-q", "-t", "ext4", disk := Path(scratch, "disk.img"), "16M")
        off, on = (measure(host, tables, initrd, disk) for tables in ("off", "on"))

    print("\nInstructions on Bochs, an emulator, with khide = 1. Loops are per round.\n")
    print("| | Readable tables | Hidden | Ratio | Target | KHide exits |\n|---|--:|--:|--:|--:|--:|")
    for name, (hidden, taken) in on.items():
        readable, target = off[name][0], TARGETS.get(name, BACKTRACE_TARGET)
        cells = f"{readable:,.0f}", f"{hidden:,.0f}", f"{hidden / readable:.4f}", target, "" if taken is None else taken
        print(f"| {name} | {' | '.join(map(str, cells))} |")
