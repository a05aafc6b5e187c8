# SPDX-License-Identifier: MIT
"""write_unpacked.py VMLINUZ OUT: writes a kernel's unpacked copy, in the format of toolstack/xg_unpacked.h."""

import ctypes
import itertools
import struct
import sys
from pathlib import Path

from xenveil import XenveilError, elf, outputs
from xenveil.kernel import kernel_file

MAGIC, VERSION = b"xenveil unpacked", 1
END_SIZE = 64 << 10
PAGE = 4096


class Digest(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def header(source: bytes, payload: bytes) -> bytes:
    xxhash = ctypes.CDLL("libxxhash.so.0")
    xxhash.XXH3_128bits.restype, xxhash.XXH3_64bits_withSeed.restype = Digest, ctypes.c_uint64

    def xxh3_64(data: bytes, seed: int = 0) -> int:
        return int(xxhash.XXH3_64bits_withSeed(data, ctypes.c_size_t(len(data)), ctypes.c_uint64(seed)))

    ends = xxh3_64(source[-END_SIZE:], xxh3_64(source[:END_SIZE], len(source)))
    digest = xxhash.XXH3_128bits(source, ctypes.c_size_t(len(source)))
    return struct.pack("<16s6Q", MAGIC, VERSION, ends, digest.low, digest.high, len(payload), xxh3_64(payload))


def without_padding(payload: bytearray) -> bytes:
    """The linker aligns segments to 2 MiB in the file too, and a start would map and check those zeros."""
    fields = elf.HEADER.unpack_from(payload)
    segments = range(fields[5], fields[5] + fields[10] * elf.SEGMENT.size, elf.SEGMENT.size)
    sections = range(fields[6], fields[6] + fields[12] * elf.SECTION.size, elf.SECTION.size)
    parsed = (elf.Segment(*elf.SEGMENT.unpack_from(payload, at)) for at in segments)
    used = sorted((each.offset, each.offset + each.file_size) for each in parsed if each.type == elf.PT_LOAD)
    between = itertools.pairwise([(0, segments.stop), *used])
    gaps = [(end + (start - end) % PAGE, start) for (_, end), (start, _) in between if end < start]
    gaps = [(start, end) for start, end in gaps if not any(payload[start:end])]

    result = payload.copy()
    # These are the places of e_shoff, and of each p_offset and sh_offset.
    for at in 40, *(at + 8 for at in segments), *(at + 24 for at in sections):
        (offset,) = struct.unpack_from("<Q", result, at)
        struct.pack_into("<Q", result, at, offset - sum(min(offset, b) - a for a, b in gaps if a < offset))
    for start, end in reversed(gaps):
        del result[start:end]
    return bytes(result)


def write(path: Path, out: Path) -> None:
    kernel, bzimage = kernel_file.read(path)
    if not bzimage:
        raise XenveilError(f"{str(path)!r} is not packed; name the bzImage (vmlinuz)")
    payload = without_padding(bytearray(kernel.payload))
    outputs.write_secret(out, [header(bytes(bzimage.file), payload), payload])


if __name__ == "__main__":
    try:
        write(*map(Path, sys.argv[1:]))
    except XenveilError as refusal:
        sys.exit(f"error: {refusal}")
