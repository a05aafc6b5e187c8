# SPDX-License-Identifier: MIT
"""What moving costs, beside the same drivers built the ordinary way."""

import json
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from support import BUILD, TOP, rings
from support.moving import DEVICE_DRIVERS, PROBES, SET_UP_DEVICES, moves, set_period, with_devices
from xenveil_lab import Guest, Host, Kernel, Machine, PlainGuest, make_initrd
from xenveil_lab.agent import Agent
from xenveil_lab.common import progress

ROUNDS = 3
MIB, RING_MIB = 32, 8
FIVE_MODULES = ("e1000e", "nvme", "xhci-hcd", "fuse", "ext4")
# Both emulators run a billion instructions a second, but the figures assume a CPU that runs two billion, so each period
# is doubled.
PERIODS = {"20 ms": 40, "5 ms": 10}
ORDINARY = "ordinary"

_FAR = "nsenter -t $(cat /run/far) -n"
_SEND = f"-e dd if=/dev/zero bs=64k count={MIB * 16} status=none"
_SINK = "-e dd of=/dev/null bs=64k status=none"


def _store(path: str, mib: int, direct: bool) -> str:
    write, read = ("oflag=direct", "iflag=direct") if direct else ("", "")
    return (
        f"dd if=/dev/zero of={path} bs=128k count={mib * 4} conv=fsync {write}; echo 1 >/proc/sys/vm/drop_caches;"
        f" dd if={path} of=/dev/null bs=128k count={mib * 4} {read}"
    )


WORKLOADS = {
    "e1000 to e1000e": f"{_FAR} nc -l -p 1 {_SINK} & usleep 10000; nc 192.0.2.2 1 {_SEND}; wait",
    "e1000e to e1000": f"nc -l -p 1 {_SINK} & usleep 10000; {_FAR} nc 192.0.2.1 1 {_SEND}; wait",
    "usb-storage on xhci": _store("/dev/sda", MIB, True),
    "fuse": _store("/fused", MIB, False),
    "ext4 on nvme": _store("/mnt/file", MIB, False),
    "ext4 on nvme, direct": _store("/mnt/file", MIB, True),
    "nvme": f"dd if=/dev/nvme0n1 of=/dev/null bs=128k count={MIB * 8} iflag=direct",
}

Table = dict[str, dict[str, float]]


def _ordinary(drivers: Iterable[Path]) -> list[Path]:
    return [BUILD / "ordinary-drivers" / path.name for path in drivers]


def _counting(scratch: Path) -> tuple[str, ...]:
    return "-icount", "shift=0", "-qmp", f"unix:{scratch}/qmp,server=on,wait=off"


def _qemu_count(scratch: Path) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(scratch / "qmp"))
        connection.sendall(b'{"execute": "qmp_capabilities"} {"execute": "query-replay"}')
        answers = (json.loads(line).get("return", {}) for line in connection.makefile())
        return int(next(answer["icount"] for answer in answers if "icount" in answer))


def _least(count: Callable[[], int], work: Callable[[], object]) -> int:
    costs = []
    for _ in range(ROUNDS):
        before = count()
        work()
        costs.append(count() - before)
    return min(costs)


def _settings(moving: bool, *guests: Agent) -> Iterator[str]:
    for name, period in PERIODS.items() if moving else [(ORDINARY, 0)]:
        for guest in guests:
            set_period(guest, period)
        yield name


def _measure_devices(scratch: Path, moving: bool, table: Table) -> None:
    drivers = Kernel().drivers(*DEVICE_DRIVERS)
    with with_devices(
        Kernel().folder / "vmlinuz", drivers if moving else _ordinary(drivers), scratch, "", _counting(scratch)
    ) as guest:
        guest.run(SET_UP_DEVICES)
        for setting in _settings(moving, guest):
            for name, script in WORKLOADS.items():
                cost = _least(partial(_qemu_count, scratch), partial(guest.run, script))
                table.setdefault(name, {})[setting] = cost / (MIB << 20)


def _xen_count(*guests: Guest) -> int:
    return sum(map(int, guests[0].host.run(";".join(f"dom0-probe cpu-time {each.domid}" for each in guests)).split()))


def _ring_files(scratch: Path, moving: bool) -> dict[str, Path]:
    (folder := scratch / f"moving{moving:d}").mkdir()
    back, front = (Kernel().drivers(*names) for names in (rings.BACK_DRIVERS, rings.FRONT_DRIVERS))
    return rings.files(folder, *((back, front) if moving else map(_ordinary, (back, front))))


def _measure_rings(host: Host, moving: bool, table: Table) -> None:
    with rings.pair(host, f"moving{moving:d}") as (front, back):
        back.run(f"head -c {RING_MIB << 20} /dev/zero >/data")
        front.run("umount /mnt")
        workloads = {
            "xen-netback to xen-netfront": partial(rings.send, back, front, "192.0.2.1", "dd of=/dev/null bs=64k"),
            "xen-blkfront and xen-blkback": partial(front.run, _store("/dev/xvda", RING_MIB, True)),
        }
        for setting in _settings(moving, front, back):
            for name, work in workloads.items():
                table.setdefault(name, {})[setting] = _least(partial(_xen_count, front, back), work) / (RING_MIB << 20)


class CallsAndMoves(NamedTuple):
    modules: int
    move: float
    ordinary_ioctl: float
    moving_ioctl: float


def _measure_calls_and_moves(scratch: Path) -> CallsAndMoves:
    """Loads FIVE_MODULES. The modules that they depend on move too, and count towards the cost of a move."""
    files = [PROBES / name for name in ("guest-probe", "mover.ko", "unmoved.ko")]
    initrd = make_initrd(scratch / "initrd", Kernel().drivers(*FIVE_MODULES), files)
    with PlainGuest(Kernel().folder / "vmlinuz", initrd, options=_counting(scratch)) as guest:
        idle = {}
        for period in 0, 10:
            set_period(guest, period)
            before = moves(guest)
            idle[period] = _least(partial(_qemu_count, scratch), partial(guest.run, "sleep 2"))
        rounds = (moves(guest)["ext4"] - before["ext4"]) / ROUNDS

        set_period(guest, PERIODS["20 ms"])
        ordinary, moving = (
            int(guest.run(f"insmod /{name}.ko; /guest-probe loop ioctl 2000; rmmod mover")) / 2000
            for name in ("unmoved", "mover")
        )
    return CallsAndMoves(len(before), (idle[10] - idle[0]) / rounds, ordinary, moving)


@cache
def calls_and_moves() -> CallsAndMoves:
    with tempfile.TemporaryDirectory() as scratch:
        return _measure_calls_and_moves(Path(scratch))


def main() -> None:
    subprocess.run([TOP / "scripts/build-ordinary-drivers"], check=True)
    modules, move, ordinary, moved = calls_and_moves()
    print(f"A move of {modules} modules: {move:,.0f} instructions.")
    print(f"A null ioctl: {moved:.0f} instructions against {ordinary:.0f}, {moved / ordinary - 1:+.1%}.")
    table: Table = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        progress("moving data on QEMU (about 3 min)")
        for moving in False, True:
            _measure_devices(scratch, moving, table)

        progress("moving data over Xen's rings (about 4 min)")
        files = (
            _ring_files(scratch, False) | _ring_files(scratch, True) | {"/usr/bin/dom0-probe": PROBES / "dom0-probe"}
        )
        with Host(Machine("intel"), files) as host:
            for moving in False, True:
                _measure_rings(host, moving, table)

    print("\nInstructions for each byte, on emulators.\n")
    print(f"| | Ordinary | {' | '.join(PERIODS)} |\n|---|--:|--:|--:|")
    for name, row in table.items():
        changes = " | ".join(f"{row[setting] / row[ORDINARY] - 1:+.1%}" for setting in PERIODS)
        print(f"| {name} | {row[ORDINARY]:.2f} | {changes} |")
