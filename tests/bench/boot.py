# SPDX-License-Identifier: MIT
"""Instructions from xl create to init."""

import contextlib
import functools
import shutil
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from support import BUILD, images
from support.subjects import full_kernel
from xenveil import LAYERS
from xenveil_lab import Guest, Host, Kernel, LabError, Machine
from xenveil_lab.build import built
from xenveil_lab.common import progress, tool

from . import system

BOOTS = 3
MEMORY_MB = 256
PEER = "PVH GRUB, the kernel randomizes itself"
GRUB = BUILD / "lab/grub/usr/lib/grub-xen/grub-i386-xen_pvh.bin"
DEBIAN = "debian-6.12"
PACKAGED = "/usr/lib/xenveil/kernels"

# FLARE is off where LAZARUS is on, as it would hide nothing more.
REQUIRE = f"xenveil.require={','.join(layer for layer in LAYERS if layer != 'flare')}"
EVERY_LAYER: dict[str, str | int] = {"kaslr": "function", "khide": 1, "integrity": 1}

NO_LAYER, LAYERED = "No layer, with PTI, on stock Xen", "Every layer"
SAME_KERNEL = "The same kernel with its layers off, on stock Xen"
FULL = "The full kernel, with every layer"
STOCK_DEBIAN = {"on": "Debian's kernel with PTI, on stock Xen", "off": "Debian's kernel without PTI, on stock Xen"}
BASE_DEBIAN = {pti: name.replace(", on stock Xen", ', kaslr = "base"') for pti, name in STOCK_DEBIAN.items()}
FIRST = "Its first start, which fills the cache"
# Each row, its control, and the largest ratio that is aimed at.
COMPARISONS = (
    (LAYERED, NO_LAYER, 0.95),
    (LAYERED, SAME_KERNEL, None),
    (BASE_DEBIAN["on"], STOCK_DEBIAN["on"], 0.9),
    (BASE_DEBIAN["off"], STOCK_DEBIAN["off"], 0.9),
    (FIRST, STOCK_DEBIAN["off"], None),
    (FULL, STOCK_DEBIAN["on"], None),
    (FULL, STOCK_DEBIAN["off"], None),
)


class Boots(NamedTuple):
    """The instructions of several boots: dom0's for xl create, and the guest's."""

    counts: list[tuple[int, int]]

    @property
    def totals(self) -> list[int]:
        return list(map(sum, self.counts))

    @property
    def median(self) -> tuple[int, int]:
        return self.counts[self.totals.index(statistics.median_high(self.totals))]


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
def bench_host(more: Mapping[str, Path] | None = None) -> Iterator[Host]:
    with tempfile.TemporaryDirectory() as scratch:
        files = Kernel().files(Path(scratch), [BUILD / "probes/guest-probe", *Kernel().modules("dummy")])
        files |= {"/lab/grub": built(GRUB), "/lab/grub.img": _grub_disk(Path(scratch), files)}
        files |= more or {}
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


def _repeat(title: str, guest: Guest, disk: str = "") -> Boots:
    """A start that is not counted comes first. It reads the files from dom0's disk, and fills the cache."""
    progress(f"booting {BOOTS} times: {title} (about 1 min)")
    if (created := guest.create("-p")).status:
        raise LabError(f"xl create failed:\n{created.output}")
    counts = []
    for _ in range(BOOTS):
        guest.destroy()
        guest.host.run("sync; sleep 1")
        counts.append(count_boot(guest, disk))
    guest.destroy()
    return Boots(counts)


def _first_starts(guest: Guest) -> Boots:
    """Writing the entry out to dom0's disk comes later, and is not counted."""
    progress(f"booting {BOOTS} times with an empty cache (about 1 min)")
    counts = []
    for _ in range(BOOTS):
        guest.host.run("rm -r /var/cache/xenveil/kernels; sync; sleep 1")
        counts.append(count_boot(guest))
        guest.destroy()
    return Boots(counts)


def _files(scratch: Path, kernels: Iterable[str]) -> dict[str, Path]:
    return {name: path for kernel in kernels for name, path in Kernel(kernel).files(scratch).items()}


def _as_packaged(scratch: Path, kernel: str) -> dict[str, Path]:
    copy = images.write_unpacked(Kernel(kernel).folder / "vmlinuz", scratch / f"unpacked-{kernel}")
    return {f"{PACKAGED}/{kernel}": Kernel(kernel).folder / "vmlinuz", f"{PACKAGED}/{copy.name}": copy}


@functools.cache
def measure() -> dict[str, tuple[int, int]]:
    """What KASLR itself costs. As in the in-monitor paper, the kernel is unpacked without KASLR too."""
    with tempfile.TemporaryDirectory() as scratch:
        (elf := Path(scratch, "elf")).write_bytes(images.payload(images.our_kernel()))
        with bench_host({"/lab/elf": elf, **_as_packaged(Path(scratch), "xenveil")}) as host:
            counts = {}
            for mode, kernel in ("off", "/lab/elf"), *((mode, f"{PACKAGED}/xenveil") for mode in ("base", "function")):
                title = f'kaslr = "{mode}"'
                counts[title] = _repeat(title, Guest(host, "bench", memory=MEMORY_MB, kaslr=mode, kernel=kernel)).median
            peer = Guest(host, "bench", memory=MEMORY_MB, kernel="/lab/grub")
            del peer.settings["ramdisk"], peer.settings["cmdline"]
            counts[PEER] = _repeat(PEER, peer, "/lab/grub.img,raw,xvda,ro").median
    return counts


def on_stock_xen() -> dict[str, Boots]:
    control = system.build_kernel(system.CONTROL)
    rows = {
        NO_LAYER: (control, "pti=on"),
        # Diversity has no switch at boot, and the image keeps the tables that the other layers need.
        SAME_KERNEL: ("xenveil", "pti=on lazarus=off flare=off adelie.period_ms=0"),
        **{name: (DEBIAN, f"pti={pti}") for pti, name in STOCK_DEBIAN.items()},
    }
    with tempfile.TemporaryDirectory() as scratch:
        files = _files(Path(scratch), [control, "xenveil", DEBIAN]) | {
            "/usr/bin/dom0-probe": BUILD / "probes/dom0-probe"
        }
        with Host(Machine("intel", stock=True), files) as host:
            return {name: _repeat(name, Guest(host, "bench", *row, memory=MEMORY_MB)) for name, row in rows.items()}


def on_our_xen() -> dict[str, Boots]:
    ours = {LAYERED: "xenveil", FULL: full_kernel().name}
    boots = {}
    with tempfile.TemporaryDirectory() as scratch:
        files = _files(Path(scratch), [*ours.values(), DEBIAN]) | {"/usr/bin/dom0-probe": BUILD / "probes/dom0-probe"}
        for kernel in ours.values():
            files |= _as_packaged(Path(scratch), kernel)
        with Host(Machine("intel"), files) as host:
            for name, kernel in ours.items():
                guest = Guest(host, "bench", kernel, REQUIRE, memory=MEMORY_MB, **EVERY_LAYER)
                guest.settings["kernel"] = f"{PACKAGED}/{kernel}"
                boots[name] = _repeat(name, guest)
            for pti, name in BASE_DEBIAN.items():
                guest = Guest(host, "bench", DEBIAN, f"pti={pti}", memory=MEMORY_MB, kaslr="base")
                boots[name] = _repeat(name, guest)
            boots[FIRST] = _first_starts(guest)
    return boots


def _millions(create: int, guest: int) -> str:
    return f"{create / 1e6:,.1f} | {guest / 1e6:,.1f} | {(create + guest) / 1e6:,.1f}"


def _verdict(ratio: float, spread: float, target: float) -> str:
    if spread >= abs(target - ratio) / 2:
        return f"{target}, too close to judge"
    return f"{target}, {'met' if ratio <= target else 'missed'}"


def report(boots: Mapping[str, Boots]) -> None:
    print(f"\nMillions of instructions from xl create to init, on Bochs, an emulator: the median of {BOOTS} boots.\n")
    print("| | xl create | Guest | Total | Range of the totals |\n|---|--:|--:|--:|--:|")
    for name, each in boots.items():
        print(f"| {name} | {_millions(*each.median)} | {(max(each.totals) - min(each.totals)) / 1e6:.1f} |")

    print("\nThe spread is the range of the ratio over all pairs of boots. A verdict needs twice that as a margin.\n")
    print("| | Against | Ratio | Spread | Target |\n|---|---|--:|--:|---|")
    for name, control, target in COMPARISONS:
        ours, theirs = boots[name], boots[control]
        ratio = sum(ours.median) / sum(theirs.median)
        spread = max(ours.totals) / min(theirs.totals) - min(ours.totals) / max(theirs.totals)
        verdict = _verdict(ratio, spread, target) if target else ""
        print(f"| {name} | {control} | {ratio:.3f} | {spread:.3f} | {verdict} |")


def main() -> None:
    report(on_stock_xen() | on_our_xen())
    counts = measure()
    print("\nKASLR alone, on xenveil's kernel. Without KASLR it is an ELF file, which needs no unpacking either.\n")
    print("| | xl create | Guest | Total | Change |\n|---|--:|--:|--:|--:|")
    control = sum(counts['kaslr = "off"'])
    for name, count in counts.items():
        print(f"| {name} | {_millions(*count)} | {sum(count) / control - 1:+.2%} |")
