# SPDX-License-Identifier: MIT
"""The file format of lzop, in which Linux expects LZO data: a header, and then blocks with sizes and checksums."""

import struct
import zlib
from collections.abc import Iterator

from .. import dependencies
from .streams import MAX_BLOCKS, Reader, blocks

MAGIC = b"\x89LZO\0\r\n\x1a\n"
BLOCK = 256 << 10
ADLER, PACKED_ADLER, CRC, PACKED_CRC, FILTER = 0x1, 0x2, 0x100, 0x200, 0x800
# The library's own header is not part of lzop's format.
WITH_HEADER = False


def _read_header(source: Reader) -> int:
    """Returns the header's flags, which say which checksums each block has."""
    recent = struct.unpack(">H", source.take(len(MAGIC) + 2)[-2:])[0] >= 0x0940
    flags = int.from_bytes(source.take(9 + recent)[-4:])
    source.skip(8 + 4 * bool(flags & FILTER) + 4 * recent)
    source.skip(source.take(1)[0] + 4)
    return flags


def stream(source: Reader) -> Iterator[bytes]:
    lzo, flags = dependencies.load("lzo"), _read_header(source)
    checks = [check for flag, check in ((ADLER, zlib.adler32), (CRC, zlib.crc32)) if flags & flag]
    for _ in range(MAX_BLOCKS):
        if not (size := int.from_bytes(source.take(4))):
            return
        packed, *sums = struct.unpack(f">{1 + len(checks)}I", source.take(4 + 4 * len(checks)))
        if not packed <= size <= BLOCK:
            break
        source.skip((packed < size) * 4 * (flags & (PACKED_ADLER | PACKED_CRC)).bit_count())
        block = source.take(packed)
        # A block that did not shrink is stored as it is.
        if packed < size:
            try:
                block = lzo.decompress(block, WITH_HEADER, size)
            except lzo.error:
                break
        if len(block) != size or sums != [check(block) for check in checks]:
            break
        yield block
    raise ValueError


def compress(data: bytes, _hard: bool) -> bytes:
    """The library has two levels, and with the quick one no kernel would fit back into its bzImage."""
    lzo = dependencies.load("lzo")
    # The fields are three versions, the method, the level, the flags, a mode, a time, and the length of a name.
    header = struct.pack(">HHHBBIIIIB", 0x1040, 0x20A0, 0x0940, 3, 9, ADLER, 0, 0, 0, 0)
    packed = [MAGIC, header, struct.pack(">I", zlib.adler32(header))]
    for block in blocks(data, BLOCK):
        body = min(block, lzo.compress(block, 9, WITH_HEADER), key=len)
        packed += [struct.pack(">III", len(block), len(body), zlib.adler32(block)), body]
    return b"".join([*packed, bytes(4)])
