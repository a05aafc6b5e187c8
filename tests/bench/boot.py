# SPDX-License-Identifier: MIT
"""Instructions from xl create to init."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support import BUILD
from xenveil_lab import Guest, Host, Kernel, Machine
from xenveil_lab.build import built
from xenveil_lab.common import progress, tool

BOOTS = 3
MEMORY_MB = 256
PEER = "PVH GRUB, the kernel randomizes itself"
GRUB = BUILD / "lab/grub/usr/lib/grub-xen/grub-i386-xen_pvh.bin"


def _grub_disk(scratch: Path, files: dict[str, Path]) -> Path:
    root = scratch / "grub"
    (root / "boot/grub").mkdir(parents=True)
    shutil.copy(files["/lab/xenveil"], root / "vmlinuz")
    shutil.copy(files["/lab/xenveil.cpio"], root / "initrd")
    (root / "boot/grub/grub.cfg").write_text(
        "linux /vmlinuz console=hvc0 quiet xenveil.require=kaslr\ninitrd /initrd\nboot\n"
    )
    tool("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", root, scratch / "grub.img", "64M")
    return scratch / "grub.img"


@contextlib.contextmanager
def bench_host() -> Iterator[Host]:
    with tempfile.TemporaryDirectory() as scratch:
        files = Kernel().files(Path(scratch), [BUILD / "probes/guest-probe", *Kernel().modules("dummy")])
        files |= {"/lab/grub": built(GRUB), "/lab/grub.img": _grub_disk(Path(scratch), files)}
        with Host(Machine("intel"), {**files, "/usr/bin/dom0-probe": BUILD / "probes/dom0-probe"}) as host:
            yield host


def count_boot(guest: Guest, disk: str = "") -> tuple[int, int]:
    """Returns dom0's instructions for xl create, and the guest's until init answers.

    Attaching a disk is not counted.
    """
    guest.host.put("bench.cfg", guest.config().encode())
    before, after = guest.host.run("dom0-probe cpu-time 0; xl create -q -p bench.cfg; dom0-probe cpu-time 0").split()
    guest.find()
    if disk:
        guest.xl("block-attach", disk)
    guest.xl("unpause")
    in_guest = guest.host.run(f"lab-agent {guest.domid} guest-ready >/dev/null; dom0-probe cpu-time {guest.domid}")
    return int(after) - int(before), int(in_guest)


def _fewest(guest: Guest, disk: str = "") -> tuple[int, int]:
    counts = []
    for _ in range(BOOTS):
        counts.append(count_boot(guest, disk))
        guest.destroy()
    return min(count[0] for count in counts), min(count[1] for count in counts)


@functools.cache
def measure() -> dict[str, tuple[int, int]]:
    with bench_host() as host:
        counts = {}
        for mode in "off", "base", "function":
            progress(f"booting with kaslr = {mode}, {BOOTS} times (about 1 min)")
            counts[f'kaslr = "{mode}"'] = _fewest(Guest(host, "bench", memory=MEMORY_MB, kaslr=mode))
        progress(f"booting through GRUB, {BOOTS} times (about 2 min)")
        peer = Guest(host, "bench", memory=MEMORY_MB, kernel="/lab/grub")
        del peer.settings["ramdisk"], peer.settings["cmdline"]
        counts[PEER] = _fewest(peer, "/lab/grub.img,raw,xvda,ro")
    return counts


def main() -> None:
    counts = measure()
    print("\nMillions of instructions from xl create to init, on Bochs, an emulator.\n")
    print("| | xl create | Guest | Total | Change |\n|---|--:|--:|--:|--:|")
    control = sum(counts['kaslr = "off"'])
    for name, (create, guest) in counts.items():
        total = create + guest
        print(
            f"| {name} | {create / 1e6:,.1f} | {guest / 1e6:,.1f} | {total / 1e6:,.1f} | {total / control - 1:+.2%} |"
        )
