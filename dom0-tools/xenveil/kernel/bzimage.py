# SPDX-License-Identifier: MIT
"""Takes the payload out of a bzImage, and puts another in. Offsets are from Linux's boot.rst."""

import re
import struct
import zlib

from .. import XenveilError
from . import compression, loader

SETUP_SECTS = 0x1F1
SYSSIZE = 0x1F4
KERNEL_VERSION = 0x20E
PAYLOAD_LENGTH = 0x24C
INIT_SIZE = 0x260
PE_POINTER = 0x3C
PE_CHECKSUM = 0x58
PE_CERTIFICATES = 0xA8
MAX_DECOMPRESSOR = 1 << 20
FIRST_WITHOUT_CRC = (6, 15)


def _word(data: bytearray, at: int) -> int:
    return int.from_bytes(data[at : at + 4], "little")


class BzImage:
    def __init__(self, file: bytearray, payload: loader.Payload):
        self.file = file
        self._start: int = payload.offset
        self._end: int = payload.offset + payload.size
        self._unpacked_size: int = payload.unpacked_size
        # This is the size of the image proper. A signature, if there is one, follows it.
        self._size = (file[SETUP_SECTS] + 1) * 512 + _word(file, SYSSIZE) * 16
        if len(file) < self._size < self._end + MAX_DECOMPRESSOR:
            raise loader.error("TRUNCATED")
        found = compression.identify(file[self._start : self._start + 16])
        if not found:
            raise XenveilError("the kernel image is corrupt, or in a compression that Linux 6.12 lacks; use another")
        self.compression = found

        pe = _word(file, PE_POINTER)
        self._pe = pe if file.startswith(b"MZ") and pe < self._start - 256 and file.startswith(b"PE\0\0", pe) else None
        self.signed = self._pe is not None and bool(_word(file, self._pe + PE_CERTIFICATES))
        version = 0x200 + _word(file, KERNEL_VERSION) % 0x10000
        release = re.match(rb"(\d{1,3})\.(\d{1,3})[!-~]*", file[version : version + 128])
        self.release = release[0].decode() if release else None
        self._has_crc = release is not None and (int(release[1]), int(release[2])) < FIRST_WITHOUT_CRC

    def _unsigned(self) -> bytearray:
        image = self.file[: self._size]
        if self._pe is not None:
            struct.pack_into("<I", image, self._pe + PE_CHECKSUM, 0)
            struct.pack_into("<Q", image, self._pe + PE_CERTIFICATES, 0)
        return image

    def _find_lengths(self) -> int | None:
        """Returns where the decompressor keeps its input_len and output_len.

        They are found by their values, so the result is None if somebody has swapped the payload.
        """
        lengths = struct.pack("<II", self._end - self._start, self._unpacked_size)
        at = self.file.find(lengths, self._end, self._size)
        return at if 0 <= at == self.file.rfind(lengths, self._end, self._size) else None

    def unpack(self) -> bytearray:
        # LZ4 has no checksum, so the image's own CRC stands in. The other compressions notice damage by themselves.
        needs_crc = self.compression.name == "lz4" and self._has_crc and self._find_lengths()
        if needs_crc and zlib.crc32(self._unsigned()) != 0xFFFFFFFF:
            raise loader.error("CORRUPT")
        return self.compression.unpack(bytes(memoryview(self.file)[self._start : self._end]), self._unpacked_size)

    def repack(self, payload: bytes) -> bytearray:
        """The decompressor is linked around its payload, so the new one must fit where the old one was."""
        lengths, room = self._find_lengths(), self._end - self._start
        if not lengths:
            raise XenveilError("this bzImage's decompressor was not built for its payload; use --format elf")
        packed = self.compression.pack(payload, False)
        if len(packed) > room:
            packed = self.compression.pack(payload, True)
        if len(packed) > room:
            raise XenveilError("the shuffled kernel does not compress enough to fit its bzImage; use --format elf")

        image = self._unsigned()
        image[self._start : self._end] = packed.ljust(room, b"\0")
        struct.pack_into("<II", image, lengths, len(packed), len(payload))
        struct.pack_into("<I", image, PAYLOAD_LENGTH, len(packed))
        # The kernel unpacks in place, and its output must not catch up with its input. The input now ends sooner, and
        # the output may be longer, so init_size grows by both.
        slack = room - len(packed) + max(0, len(payload) - self._unpacked_size)
        struct.pack_into("<I", image, INIT_SIZE, (_word(image, INIT_SIZE) + slack + 0xFFF) & 0xFFFFF000)
        if self._has_crc:
            struct.pack_into("<I", image, len(image) - 4, zlib.crc32(image[:-4]) ^ 0xFFFFFFFF)
        return image
