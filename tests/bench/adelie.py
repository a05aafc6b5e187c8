# SPDX-License-Identifier: MIT
"""What moving costs, beside the same drivers built the ordinary way."""

import itertools
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from support import BUILD, TOP, rings
from support.moving import DEVICE_DRIVERS, PROBES, SET_UP_DEVICES, moves, set_period, with_devices
from xenveil_lab import Host, Kernel, Machine, PlainGuest, make_initrd
from xenveil_lab.agent import Agent
from xenveil_lab.common import progress

from . import pace
from .meter import SLOWDOWN, Meter, marked_work, qemu_options
from .spread import change, mean

# Each process starts with a round that warms up. The spread is that between the processes.
PROCESSES, ROUNDS = 5, 2
# More processes run until a mean is this steady. The spread of a change between two such means is at most 0.8 points.
STEADY, MAX_PROCESSES = 0.005, 50
FIVE_MODULES = ("e1000e", "nvme", "xhci-hcd", "fuse", "ext4")
PERIOD_MS = 20 * SLOWDOWN
# Each has a CPU model and a kernel command line. QEMU has no enhanced IBRS, with which Linux uses no thunks either.
RETPOLINES = "Retpolines"
MITIGATIONS = {
    "No thunks": ("qemu64", "spectre_v2=off"),
    RETPOLINES: ("qemu64", ""),
    "AMD's return thunks": ("EPYC,-xsavec", ""),
}


class Workload(NamedTuple):
    # This command takes the bytes of a round, and the number of rounds.
    command: str
    mib: int


_FAR = "nsenter -t $(cat /run/far) -n"
DEVICE_WORKLOADS = {
    "e1000 to e1000e": Workload("/marked-work send 192.0.2.2", 2),
    "e1000e to e1000": Workload(f"{_FAR} /marked-work send 192.0.2.1", 2),
    "usb-storage on xhci": Workload("/marked-work store /dev/sda direct", 8),
    "fuse": Workload("/marked-work store /fused cached", 2),
    "ext4 on nvme": Workload("/marked-work store /mnt/file cached", 8),
    "ext4 on nvme, direct": Workload("/marked-work store /mnt/file direct", 8),
    "nvme": Workload("/marked-work read /dev/nvme0n1", 16),
}
BACK_WORKLOADS = {"xen-netback to xen-netfront": Workload("/marked-work send 192.0.2.2", 2)}
FRONT_WORKLOADS = {"xen-blkfront and xen-blkback": Workload("/marked-work store /dev/xvda direct", 4)}

# Each process's instructions for a byte: by workload, and then by mitigation and whether the drivers move.
Setting = tuple[str, bool]
Table = dict[str, dict[Setting, list[float]]]


def _ordinary(drivers: Iterable[Path]) -> list[Path]:
    return [BUILD / "ordinary-drivers" / path.name for path in drivers]


def _run_processes(guest: Agent, meter: Meter, workload: Workload) -> list[float]:
    size = workload.mib << 20
    guest.run(f"for _ in $(seq {PROCESSES}); do {workload.command} {size} {1 + ROUNDS}; done")
    costs = [each["instructions"] / size for each in meter.take()]
    return [fmean(costs[first : first + ROUNDS]) for first in range(1, len(costs), 1 + ROUNDS)]


def _measure(guest: Agent, meter: Meter, workloads: Mapping[str, Workload], setting: Setting, table: Table) -> None:
    for name, workload in workloads.items():
        costs = _run_processes(guest, meter, workload)
        while mean(costs).spread > STEADY * fmean(costs) and len(costs) < MAX_PROCESSES:
            costs += _run_processes(guest, meter, workload)
        table.setdefault(name, {})[setting] = costs


def _measure_devices(scratch: Path, setting: Setting, table: Table) -> None:
    mitigation, moving = setting
    cpu, args = MITIGATIONS[mitigation]
    drivers, meter = Kernel().drivers(*DEVICE_DRIVERS), Meter(scratch)
    drivers = drivers if moving else _ordinary(drivers)
    options = *qemu_options(scratch), "-cpu", f"{cpu},+rdrand"
    with with_devices(Kernel().folder / "vmlinuz", drivers, scratch, args, options, [marked_work()]) as guest:
        # QEMU translates a module again after each move, so they hold still while the boot's background work ends.
        set_period(guest, 0)
        guest.run(f"{SET_UP_DEVICES}/marked-work sink; {_FAR} /marked-work sink; sleep 30")
        set_period(guest, PERIOD_MS)
        _measure(guest, meter, DEVICE_WORKLOADS, setting, table)


def _ring_files(scratch: Path, moving: bool) -> dict[str, Path]:
    (folder := scratch / f"moving{moving:d}").mkdir()
    back, front = (Kernel().drivers(*names) for names in (rings.BACK_DRIVERS, rings.FRONT_DRIVERS))
    if not moving:
        back, front = _ordinary(back), _ordinary(front)
    return rings.files(folder, back, front, [marked_work()])


def _measure_rings(host: Host, moving: bool, table: Table) -> None:
    meter = Meter(host.scratch)
    with rings.pair(host, f"moving{moving:d}") as (front, back):
        front.run("umount /mnt; /marked-work sink")
        for guest in front, back:
            set_period(guest, PERIOD_MS)
        _measure(back, meter, BACK_WORKLOADS, (RETPOLINES, moving), table)
        _measure(front, meter, FRONT_WORKLOADS, (RETPOLINES, moving), table)


class CallsAndMoves(NamedTuple):
    modules: int
    move: float
    ordinary_ioctl: float
    moving_ioctl: float


def _measure_calls_and_moves(scratch: Path) -> CallsAndMoves:
    """Loads FIVE_MODULES. The modules that they depend on move too, and count towards the cost of a move."""
    files = [marked_work(), *(PROBES / name for name in ("guest-probe", "mover.ko", "unmoved.ko"))]
    initrd, meter = make_initrd(scratch / "initrd", Kernel().drivers(*FIVE_MODULES), files), Meter(scratch)
    with PlainGuest(Kernel().folder / "vmlinuz", initrd, options=qemu_options(scratch)) as guest:
        modules, counts = len(moves(guest)), []
        guest.run("sleep 10")
        for period in 0, PERIOD_MS:
            set_period(guest, period)
            counts += pace.count(guest, meter, "call", "/dev/fuse", 1)
        ordinary, moving = (
            int(guest.run(f"insmod /{name}.ko; /guest-probe loop ioctl 2000; rmmod mover")) / 2000
            for name in ("unmoved", "mover")
        )
    still, moved = counts
    return CallsAndMoves(modules, (moved["instructions"] - still["instructions"]) / moved["rounds"], ordinary, moving)


@cache
def calls_and_moves() -> CallsAndMoves:
    with tempfile.TemporaryDirectory() as scratch:
        return _measure_calls_and_moves(Path(scratch))


def devices() -> Table:
    progress("moving data on QEMU (about 4 min)")
    table: Table = {}
    with tempfile.TemporaryDirectory() as scratch:
        for setting in itertools.product(MITIGATIONS, (False, True)):
            _measure_devices(Path(scratch), setting, table)
    return table


def xen_rings() -> Table:
    progress("moving data over Xen's rings (about 2 min)")
    table: Table = {}
    with tempfile.TemporaryDirectory() as scratch:
        files = _ring_files(Path(scratch), False) | _ring_files(Path(scratch), True)
        with Host(Machine("intel"), files) as host:
            for moving in False, True:
                _measure_rings(host, moving, table)
    return table


def report(table: Table) -> None:
    print("\nInstructions for each byte, on emulators. ± is twice the standard error, in points.\n")
    print(f"| | Ordinary, with retpolines | {' | '.join(MITIGATIONS)} |\n|---|--:|{'--:|' * len(MITIGATIONS)}")
    for name, row in table.items():
        pairs = ((row.get((each, True)), row.get((each, False))) for each in MITIGATIONS)
        changes = (change(moving, ordinary).percent() if moving and ordinary else "" for moving, ordinary in pairs)
        print(f"| {name} | {fmean(row[RETPOLINES, False]):.3f} | {' | '.join(changes)} |")


def main() -> None:
    subprocess.run([TOP / "scripts/build-ordinary-drivers"], check=True)
    modules, move, ordinary, moved = calls_and_moves()
    print(f"A move of {modules} modules: {move:,.0f} instructions.")
    print(f"A null ioctl: {moved:.0f} instructions against {ordinary:.0f}, {moved / ordinary - 1:+.1%}.")
    report(devices() | xen_rings())
