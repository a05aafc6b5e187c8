# SPDX-License-Identifier: MIT
"""write_unpacked.py VMLINUZ OUT: writes a kernel's unpacked copy, in the format of toolstack/xg_unpacked.h."""

import ctypes
import struct
import sys
from pathlib import Path

from xenveil import XenveilError, outputs
from xenveil.kernel import kernel_file

MAGIC, VERSION = b"xenveil unpacked", 1


class Digest(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def header(source: bytes, payload: bytes) -> bytes:
    xxhash = ctypes.CDLL("libxxhash.so.0")
    xxhash.XXH3_128bits.restype, xxhash.XXH3_64bits.restype = Digest, ctypes.c_uint64
    digest = xxhash.XXH3_128bits(source, ctypes.c_size_t(len(source)))
    checksum = xxhash.XXH3_64bits(payload, ctypes.c_size_t(len(payload)))
    return struct.pack("<16s6Q", MAGIC, VERSION, len(source), digest.low, digest.high, len(payload), checksum)


def write(path: Path, out: Path) -> None:
    kernel, bzimage = kernel_file.read(path)
    if not bzimage:
        raise XenveilError(f"{str(path)!r} is not packed; name the bzImage (vmlinuz)")
    payload = bytes(kernel.payload)
    outputs.write_secret(out, [header(path.read_bytes(), payload), payload])


if __name__ == "__main__":
    try:
        write(*map(Path, sys.argv[1:]))
    except XenveilError as refusal:
        sys.exit(f"error: {refusal}")
