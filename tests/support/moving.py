# SPDX-License-Identifier: MIT
"""Guests with moving modules, and data for their drivers to move."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from support import BUILD
from xenveil.xen import moving_modules
from xenveil_lab import PlainGuest, make_initrd
from xenveil_lab.agent import Agent
from xenveil_lab.common import tool

PROBES = BUILD / "probes"
PERIOD = "/sys/module/adelie/parameters/period_ms"
DEVICE_DRIVERS = ("e1000", "e1000e", "nvme", "xhci-pci", "usb-storage", "fuse", "ext4")
# The two CPUs take turns on one thread. With a thread each, QEMU 7.2 can trap on an INT3 that the other CPU has already
# patched out.
TWO_CPUS = ("-smp", "2", "-accel", "tcg,thread=single")

# The second NIC goes into a namespace of its own, so that packets to it cross the wire.
CONNECT_CARDS = """
unshare -n sleep 1000000 >/dev/null 2>&1 &
echo $! >/run/far; usleep 200000
ip link set eth1 netns $(cat /run/far)
ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up
nsenter -t $(cat /run/far) -n sh -c 'ip address add 192.0.2.2/24 dev eth1; ip link set eth1 up'
until ping -c 1 -W 1 192.0.2.2 >/dev/null; do :; done
"""
SET_UP_DEVICES = f"""
until [ -e /dev/nvme0n1 ] && [ -e /dev/sda ]; do usleep 100000; done
{CONNECT_CARDS}
mount /dev/nvme0n1 /mnt; touch /fused; /fuse-probe /fused
"""

# Each of the TRANSFERS prints /data after it has been through the drivers.
_STORE = "dd if=/data of={0} bs=256k conv=fsync 2>/dev/null; echo 3 >/proc/sys/vm/drop_caches; head -c $size {0}"
_FETCH = "until {0} 1 -e sh -c 'cat >/run/got' 2>/dev/null; do usleep 100000; done; cat /run/got"
TRANSFERS = {
    "e1000 to e1000e": "nsenter -t $(cat /run/far) -n nc -l -p 1 -e cat /data & " + _FETCH.format("nc 192.0.2.2"),
    "e1000e to e1000": "nc -l -p 1 -e cat /data & " + _FETCH.format("nsenter -t $(cat /run/far) -n nc 192.0.2.1"),
    "ext4": _STORE.format("/mnt/file"),
    "usb-storage on xhci": _STORE.format("/dev/sda"),
    "fuse": _STORE.format("/fused"),
}


def report(guest: Agent) -> dict[str, Any]:
    return dict(moving_modules.parse(guest.run("cat /proc/adelie")))


def moves(guest: Agent) -> dict[str, int]:
    return {name: module.get("moves", 0) for name, module in report(guest)["modules"].items()}


def set_period(guest: Agent, milliseconds: int) -> None:
    guest.run(f"echo {milliseconds} >{PERIOD}")


def ask(guest: Agent, probe: str, argument: int = 0) -> str:
    """Runs a probe of the module in tests/probes/mover, and returns its answer."""
    return guest.run(f"exec 3<>/sys/kernel/debug/mover; echo {probe} {argument:x} >&3; cat <&3", 300)


def numbers(guest: Agent, probe: str, argument: int = 0) -> list[int]:
    return [int(word, 16) for word in ask(guest, probe, argument).split()]


def keep_in_use(guest: Agent, count: int) -> None:
    """Calls the module in tests/probes/mover until all modules have moved that many times."""
    ask(guest, "sample", count + 1)


def new_data(guest: Agent, kib: int) -> str:
    """Fills the guest's /data with random bytes, and returns their checksum."""
    return guest.run(f"head -c {kib << 10} /dev/urandom >/data; md5sum </data")


def transfer(guest: Agent, name: str) -> str:
    return guest.run(f"size=$(wc -c </data); ({TRANSFERS[name]}) | md5sum", 300)


def with_devices(
    kernel: Path,
    drivers: Iterable[Path],
    scratch: Path,
    args: str = "",
    options: Iterable[str] = (),
    extras: Iterable[Path] = (),
) -> PlainGuest:
    """Returns a guest on QEMU alone, with NVMe and USB disks, and two NICs that are wired only to each other."""
    for name in "nvme", "usb":
        (scratch / f"{name}.img").unlink(missing_ok=True)
        tool("mke2fs", "-q", "-t", "ext4", "-b", "4096", scratch / f"{name}.img", "128M")
    folder = str(scratch).replace(",", ",,")
    devices = [
        *"-netdev hubport,id=left,hubid=0 -device e1000,netdev=left,romfile=".split(),
        *"-netdev hubport,id=right,hubid=0 -device e1000e,netdev=right,romfile=".split(),
        *("-drive", f"file={folder}/nvme.img,id=nvme,if=none,format=raw,cache=unsafe"),
        *("-drive", f"file={folder}/usb.img,id=usb,if=none,format=raw,cache=unsafe"),
        *"-device nvme,drive=nvme,serial=1 -device qemu-xhci -device usb-storage,drive=usb".split(),
    ]
    initrd = make_initrd(scratch / "initrd", drivers, [PROBES / "fuse-probe", PROBES / "guest-probe", *extras])
    return PlainGuest(kernel, initrd, f"usb_storage.delay_use=0 {args}", 384, [*devices, *options])
