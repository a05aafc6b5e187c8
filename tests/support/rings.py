# SPDX-License-Identifier: MIT
"""A guest that serves a disk and a network over Xen's rings, and its client."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from support.moving import PROBES
from xenveil_lab import Guest, Host, Kernel, make_initrd
from xenveil_lab.common import tool
from xenveil_lab.guest import Setting

BACK_DRIVERS = ("xen-blkback", "xen-netback")
FRONT_DRIVERS = ("xen-blkfront", "xen-netfront", "ext4", "fuse")


def files(scratch: Path, back: Iterable[Path], front: Iterable[Path], extras: Iterable[Path] = ()) -> dict[str, Path]:
    """Returns the files that dom0 needs in order to boot both guests, by their names there."""
    tool("mke2fs", "-q", "-F", "-t", "ext4", "-b", "4096", scratch / "disk.img", "12M")
    probes = [PROBES / "guest-probe", PROBES / "fuse-probe", *extras]
    return {
        "/lab/xenveil": Kernel().folder / "vmlinuz",
        f"/lab/{scratch.name}-back": make_initrd(scratch / "back", back, [scratch / "disk.img", *probes]),
        f"/lab/{scratch.name}-front": make_initrd(scratch / "front", front, probes),
    }


def _attach(front: Guest, back: Guest) -> None:
    """What "xl devd" and the hotplug scripts would do in a driver domain, which this small one lacks."""
    back.run("losetup /dev/loop0 /disk.img")
    backends = f"/local/domain/{back.domid}/backend"
    front.xl("block-attach", f"backend={back.name},backendtype=phy,format=raw,vdev=xvda,target=/dev/loop0")
    front.host.run(f"xenstore-write {backends}/vbd/{front.domid}/51712/physical-device 7:0")
    front.xl("network-attach", f"backend={back.name}")
    front.host.run(f"xenstore-write {backends}/vif/{front.domid}/0/hotplug-status connected")

    vif = f"vif{front.domid}.0"
    back.run(f"until ip link set {vif} up 2>/dev/null; do usleep 10000; done; ip address add 192.0.2.1/24 dev {vif}")
    front.run(
        "until [ -e /dev/xvda ] && ip link set eth0 up 2>/dev/null; do usleep 10000; done\n"
        "ip address add 192.0.2.2/24 dev eth0; until ping -c 1 -W 1 192.0.2.1 >/dev/null; do :; done\n"
        "mount /dev/xvda /mnt; touch /fused; /fuse-probe /fused"
    )


@contextlib.contextmanager
def pair(host: Host, stem: str, args: str = "", **settings: Setting) -> Iterator[tuple[Guest, Guest]]:
    """Yields the client and its server, connected. `stem` is the name of the scratch folder that files() was given."""
    with (
        Guest(host, "back", "xenveil", args, ramdisk=f"/lab/{stem}-back", **settings) as back,
        Guest(host, "front", "xenveil", args, ramdisk=f"/lab/{stem}-front", **settings) as front,
    ):
        _attach(front, back)
        yield front, back


def send(sender: Guest, receiver: Guest, address: str, sink: str) -> str:
    """Sends the sender's /data into the command `sink` on the receiver, and returns that command's output."""
    sender.run("nc -l -p 1 -e cat /data >/dev/null 2>&1 &")
    return receiver.run(f"until nc {address} 1 -e sh -c '{sink} >/run/got'; do :; done 2>/dev/null; cat /run/got")
