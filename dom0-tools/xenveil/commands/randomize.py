# SPDX-License-Identifier: MIT
"""xenveil randomize: does the domain builder's work ahead of time, for a monitor without our patches."""

import argparse
import secrets
import struct
from collections.abc import Iterator
from pathlib import Path

from .. import XenveilError, files, outputs, printable, seeds
from ..elf import KERNEL_MAP, Elf, Note
from ..kernel import kernel_file, loader, relocations
from ..kernel.elf_writer import Load, write_elf
from ..kernel.loader import LoadableKernel
from ..kernel.shuffle import Shuffle
from . import options

MIB = 1 << 20
# Above this address a guest's memory may have a hole, and only its monitor knows where.
SURE_RAM = 1536 * MIB
DEFAULT_MEMORY_MB = 128
# The domain builder takes no larger ramdisk than this.
MAX_RAMDISK_MB = 1024
MAX_SEED_FILE = MIB
RANDOMIZED = Note(loader.NOTE_NAME, loader.NOTE_RANDOMIZED)
# The low half of KERNEL_MAP, as the lists of relocations have it.
LIST_BASE = KERNEL_MAP & 0xFFFFFFFF


def _enough_mb(kernel: LoadableKernel) -> int:
    lowest: int = max(kernel.start, loader.ENTRY_ADDRESS) + kernel.image.alignment + kernel.size + loader.ALIGN
    return lowest * 4 // 3 // MIB + 1


def _memory_mb(kernel: LoadableKernel, given: int | None) -> int:
    return given or max(DEFAULT_MEMORY_MB, _enough_mb(kernel))


def _ceiling(memory_mb: int) -> int:
    """The last quarter of the memory is left to the ramdisk and the firmware."""
    return min(memory_mb * MIB * 3 // 4, SURE_RAM)


def place(kernel: LoadableKernel, memory_mb: int | None, seed: bytes) -> loader.KaslrLayout:
    try:
        return kernel.place(_ceiling(_memory_mb(kernel, memory_mb)), seed)
    except loader.LoaderError:
        raise XenveilError(f"the kernel has no room in that memory; use --memory {_enough_mb(kernel)}") from None


def _ramdisk_room(memory_mb: int) -> str:
    """Says how large a ramdisk fits behind the highest place that the kernel could have drawn.

    The room behind its real place would give that place away.
    """
    room_mb = min((memory_mb * MIB - _ceiling(memory_mb)) // MIB - 1, MAX_RAMDISK_MB)
    return f"A guest needs {memory_mb} MiB, in which a ramdisk of up to {room_mb} MiB fits (unpacked, if it is in gzip)"


def _as_elf(kernel: LoadableKernel, shuffle: Shuffle | None, layout: loader.KaslrLayout) -> Iterator[bytes | bytearray]:
    loaded = kernel.load(layout.virtual_offset, shuffle.order if shuffle else None)
    # Xen's other notes describe a PV kernel at its link address.
    notes = [note for note in Elf(kernel.payload).notes() if note.name != b"Xen"]
    notes += [Note(b"Xen", kernel_file.XEN_PHYS32_ENTRY, struct.pack("<Q", loader.ENTRY_ADDRESS)), RANDOMIZED]
    loads = [
        Load(loader.ENTRY_ADDRESS, loader.ENTRY_ADDRESS, kernel.entry_area(layout)),
        Load(layout.physical_address, layout.physical_address, loaded),
    ]
    return write_elf(loader.ENTRY_ADDRESS, loads, notes)


def _as_payload(kernel: LoadableKernel, shuffle: Shuffle) -> bytes:
    """Makes a bzImage's payload, which is shuffled but not moved.

    The kernel's own decompressor picks the base and applies the lists of relocations.
    """
    load = Load(KERNEL_MAP + kernel.start, kernel.start, kernel.load(0, shuffle.order), kernel.image.alignment)
    notes = [*Elf(kernel.payload).notes(), RANDOMIZED]
    base = LIST_BASE + kernel.start
    lists = ([base + shuffle.shuffled(entry - base) for entry in entries] for entries in kernel.relocations())
    return b"".join([*write_elf(kernel.image.entry, [load], notes), relocations.pack(lists)])


def randomize(
    source: Path, target: Path, mode: str | None, output_format: str, seed: bytes | None, memory_mb: int | None
) -> str:
    """Writes the image, and returns words for the user that say what was done and reveal nothing of the layout."""
    kernel, bzimage = kernel_file.read(source)
    kernel.check_relocatable()
    seed = seed or secrets.token_bytes(loader.SEED_SIZE)
    mode = mode or ("function" if kernel.image.plan else "base")
    shuffle = Shuffle(kernel.plan(), seed) if mode == "function" else None
    shuffled = f"{len(shuffle.order):,} units of code shuffled" if shuffle else "functions in their linked order"

    if output_format == "elf":
        outputs.write_secret(target, _as_elf(kernel, shuffle, place(kernel, memory_mb, seed)))
        return f"a PVH ELF file at a random base, with {shuffled}. {_ramdisk_room(_memory_mb(kernel, memory_mb))}"

    if not bzimage:
        raise XenveilError("--format bzimage needs the decompressor of a bzImage; give it one, or use --format elf")
    if not shuffle:
        raise XenveilError(
            "a bzImage picks its own base wherever its decompressor runs, so base mode has nothing to add; "
            "use --format elf for a PVH boot"
        )
    outputs.write_secret(target, [bzimage.repack(_as_payload(kernel, shuffle))])
    return f"a bzImage with {shuffled}. Its decompressor picks the base, except in a PVH boot, which skips it" + (
        ". The signature is gone: sign it again" if bzimage.signed else ""
    )


def _seed_argument(text: str) -> bytes:
    try:
        return seeds.parse(text)
    except ValueError as remedy:
        raise argparse.ArgumentTypeError(str(remedy)) from None


def _read_seed(path: Path) -> bytes:
    data = files.read_or_stdin(str(path), MAX_SEED_FILE, "the seed", "name a file that has only the seed")
    try:
        return seeds.parse(data.decode("utf-8-sig", "replace"))
    except ValueError as remedy:
        raise XenveilError(f"{str(path)!r} has no seed; {remedy}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_kernel_file(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="the image to write")
    parser.add_argument("--mode", choices=("base", "function"), help="default: function, if the kernel supports it")
    parser.add_argument("--format", choices=("elf", "bzimage"), default="elf", help="default: elf, for a PVH boot")
    seed = parser.add_mutually_exclusive_group()
    seed.add_argument(
        "--seed-file", type=Path, metavar="FILE", help="hex digits, or - for stdin; the same seed gives the same layout"
    )
    seed.add_argument(
        "--seed", type=_seed_argument, metavar="HEX", help="the seed itself, which other users can see in ps"
    )
    meaning = f"the least that a guest will have (default: {DEFAULT_MEMORY_MB})"
    parser.add_argument("--memory", type=options.number("MiB"), metavar="MIB", help=meaning)


def run(args: argparse.Namespace) -> None:
    seed = args.seed if args.seed_file is None else _read_seed(args.seed_file)
    done = randomize(args.kernel, args.output, args.mode, args.format, seed, args.memory)
    print(printable(f"Wrote {args.output}: {done}."))
