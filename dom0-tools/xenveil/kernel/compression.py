# SPDX-License-Identifier: MIT
"""The seven compressions of a bzImage's payload and of a ramdisk, in the framing that Linux's decompressors take.

The input is untrusted. Every codec therefore yields its output in pieces of a bounded size, and the caller stops
asking for more once it has reached its own limit.
"""

import bz2
import lzma
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from .. import dependencies, elf
from . import loader, lzop
from .streams import MAX_BLOCKS, Reader, blocks

LZ4_MAGIC = b"\x02\x21\x4c\x18"
LZ4_BLOCK = 8 << 20
LZMA_MEMORY = 256 << 20
# One call of a decompressor gets at most FEED bytes, and returns at most STEP.
STEP, FEED = 1 << 20, 256 << 10
# zstandard takes no limit for its output, so its input is kept small. Four bytes unpack to 128 KiB at most, and so
# one call returns about 16 MiB at most.
ZSTD_FEED = 512
ZSTD_WINDOW = 128 << 20
# A corrupt stream raises one of these. A stream that is cut short raises EOFError.
DAMAGE = (zlib.error, lzma.LZMAError, OSError, ValueError)


class _Decompressor(Protocol):
    """What the decompressors of zlib, bz2 and lzma have in common."""

    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def _stream(start: Callable[[], _Decompressor], source: Reader) -> Iterator[bytes]:
    stream = start()
    while not stream.eof:
        block = source.some(FEED)
        while not stream.eof and (piece := stream.decompress(block, STEP)):
            block = getattr(stream, "unconsumed_tail", b"")
            yield piece
    source.put_back(len(stream.unused_data))


def _stream_lz4(source: Reader) -> Iterator[bytes]:
    """LZ4's legacy format has no end mark, so a stream ends at four zeros or at the end of the input."""
    lz4 = dependencies.load("lz4.block")
    for _ in range(MAX_BLOCKS):
        if not any(source.peek(4)):
            return
        if (header := source.take(4)) != LZ4_MAGIC:
            if (packed := int.from_bytes(header, "little")) > 2 * LZ4_BLOCK:
                break
            try:
                yield lz4.decompress(source.take(packed), uncompressed_size=LZ4_BLOCK)
            except lz4.LZ4BlockError:
                break
    raise ValueError


def _pack_lz4(data: bytes, hard: bool) -> bytes:
    lz4, packed = dependencies.load("lz4.block"), [LZ4_MAGIC]
    for block in blocks(data, LZ4_BLOCK):
        body = lz4.compress(block, mode="high_compression", compression=12 if hard else 4, store_size=False)
        packed += [struct.pack("<I", len(body)), body]
    return b"".join(packed)


def _stream_zstd(source: Reader) -> Iterator[bytes]:
    zstandard = dependencies.load("zstandard")
    stream = zstandard.ZstdDecompressor(max_window_size=ZSTD_WINDOW).decompressobj()
    try:
        while not stream.eof:
            if piece := stream.decompress(source.some(ZSTD_FEED)):
                yield piece
    except zstandard.ZstdError:
        raise ValueError from None
    source.put_back(len(stream.unused_data))


def _pack_zstd(data: bytes, hard: bool) -> bytes:
    return bytes(dependencies.load("zstandard").ZstdCompressor(level=22 if hard else 12).compress(data))


def _pack_xz(data: bytes, hard: bool) -> bytes:
    filters: list[dict[str, int]] = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 8 if hard else 2}]
    return lzma.compress(data, check=lzma.CHECK_CRC32, filters=filters)


class Compression(NamedTuple):
    name: str
    magic: bytes
    # Yields what one stream unpacks to, and leaves the reader at the first byte behind that stream.
    stream: Callable[[Reader], Iterator[bytes]]
    # With True as its second argument, it takes longer and gives less.
    compress: Callable[[bytes, bool], bytes]

    @property
    def _appends_size(self) -> bool:
        """Every payload ends in its unpacked size. Only in gzip is that a part of the stream."""
        return self.name != "gzip"

    def unpack(self, payload: bytes, size: int) -> bytearray:
        """Unpacks a bzImage's payload, which must be an ELF file of exactly this size."""
        source = Reader([payload[:-4] if self._appends_size else payload])
        out, done = bytearray(size), 0
        try:
            for piece in self.stream(source):
                start, done = done, done + len(piece)
                if done > size:
                    break
                out[start:done] = piece
                if done >= 4 and not out.startswith(elf.MAGIC[:4]):
                    raise ValueError
                # The loader has made this test with the payload's whole length, which junk behind the stream inflates.
                loader.check_expansion(source.position, done)
        except (*DAMAGE, EOFError):
            raise loader.error("CORRUPT") from None
        if done != size:
            raise loader.error("CORRUPT")
        return out

    def pack(self, data: bytes, hard: bool) -> bytes:
        """Makes a bzImage's payload."""
        return self.compress(data, hard) + (struct.pack("<I", len(data)) if self._appends_size else b"")


COMPRESSIONS = (
    Compression(
        "gzip",
        b"\x1f\x8b",
        partial(_stream, lambda: zlib.decompressobj(31)),
        lambda data, hard: zlib.compress(data, 9 if hard else 6, 31),
    ),
    Compression("bzip2", b"BZh", partial(_stream, bz2.BZ2Decompressor), lambda data, _: bz2.compress(data)),
    Compression(
        "lzma",
        b"\x5d\x00",
        partial(_stream, lambda: lzma.LZMADecompressor(lzma.FORMAT_ALONE, LZMA_MEMORY)),
        lambda data, hard: lzma.compress(data, lzma.FORMAT_ALONE, preset=8 if hard else 2),
    ),
    Compression(
        "xz", b"\xfd7zXZ\0", partial(_stream, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, LZMA_MEMORY)), _pack_xz
    ),
    Compression("lzo", lzop.MAGIC, lzop.stream, lzop.compress),
    Compression("lz4", LZ4_MAGIC, _stream_lz4, _pack_lz4),
    Compression("zstd", b"\x28\xb5\x2f\xfd", _stream_zstd, _pack_zstd),
)


def identify(data: bytes | bytearray) -> Compression | None:
    return next((each for each in COMPRESSIONS if data.startswith(each.magic)), None)
