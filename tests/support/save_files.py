# SPDX-License-Identifier: MIT
"""Our record in the save file of a PVH guest, and commands for dom0 that damage it."""

import struct
from dataclasses import dataclass

RECORD_TYPE = 0x78760001
STREAM_HEADER = struct.Struct("<II")
OWN_HEADER = struct.Struct("<III")
END_RECORD = bytes(STREAM_HEADER.size)


def write_at(name, offset, data):
    escaped = "".join(f"\\{byte:03o}" for byte in data)
    return f"printf '{escaped}' | dd of={name} bs=1 seek={offset} conv=notrunc 2>/dev/null"


@dataclass(frozen=True)
class SaveFile:
    name: str
    data: bytes

    @property
    def record(self):
        """The record's offsets in the file, from the stream's header for it up to the END record."""
        end = len(self.data) - len(END_RECORD)
        start = end
        while True:
            start = self.data.rindex(struct.pack("<I", RECORD_TYPE), 0, start)
            if start + STREAM_HEADER.size + STREAM_HEADER.unpack_from(self.data, start)[1] == end:
                return range(start, end)

    def flip(self, offset, bits):
        return write_at(self.name, offset, [self.data[offset] ^ bits])

    def to_version_1(self):
        """A command that rewrites the record in version 1, which has no checksum and no padding of its own."""
        start = self.record.start
        _, *sizes = OWN_HEADER.unpack_from(self.data, start + STREAM_HEADER.size)
        length = OWN_HEADER.size + sum(sizes)
        headers = STREAM_HEADER.pack(RECORD_TYPE, length) + OWN_HEADER.pack(1, *sizes)
        end = start + STREAM_HEADER.size + length
        padded = end + -length % 8 + len(END_RECORD)
        return f"{write_at(self.name, start, headers)}; truncate -s {end} {self.name}; truncate -s {padded} {self.name}"
