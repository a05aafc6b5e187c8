# SPDX-License-Identifier: MIT
"""What hiding the tables costs, beside the same kernel with khide.tables=off."""

import functools
import struct
import tempfile
from pathlib import Path

from support import BUILD
from xenveil_lab import Guest, Host, Kernel, make_initrd
from xenveil_lab.common import progress, tool
from xenveil_lab.initrd import DISK_DRIVERS

from .boot import MEMORY_MB, bench_host
from .khide import LOOPS
from .pairs import BOOT, STILL, Figures, boot_and_loops, module_load, report

PROBES = BUILD / "probes"
MODULES = ("dummy", "fuse")
LOAD = "Loading and unloading {}"
TARGETS = {BOOT: 1.03, **dict.fromkeys(LOOPS, 1.002), **{LOAD.format(name): 1.1 for name in MODULES}}
BACKTRACE_TARGET = 5


def measure(host: Host, tables: str, initrd: Path, disk: Path) -> Figures:
    progress(f"measuring khide.tables={tables} (about 5 min)")
    args = f"{STILL} khide.tables={tables}"
    hidden = functools.partial(Guest, host, "bench", args=args, memory=MEMORY_MB, khide=1, kaslr="function")
    figures = boot_and_loops(hidden())
    with hidden(ramdisk=initrd, disk=[disk]) as guest:
        for name in MODULES:
            figures[LOAD.format(name)] = module_load(guest, name), None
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
    report(("Readable tables", "Hidden"), off, on, dict.fromkeys(on, BACKTRACE_TARGET) | TARGETS)
