# SPDX-License-Identifier: MIT
"""No codec hands out more at once than a small dom0 can hold, or more in all than a payload has claimed."""

import functools
import struct

import pytest

from support import images
from xenveil import XenveilError, elf
from xenveil.kernel import compression
from xenveil.kernel.streams import Reader
from xenveil_lab.common import tool

SIZE = 24 << 20


@functools.cache
def zeros(name, size=SIZE):
    """Packs what starts like an ELF file, with the usual tool."""
    return tool(*images.COMPRESSORS[name].split(), "-c", data=elf.MAGIC.ljust(size, b"\0"))


@pytest.mark.parametrize("name", images.COMPRESSORS)
def test_stream_comes_in_bounded_pieces_and_is_read_to_its_end(name):
    source = Reader([zeros(name), bytes(4)])
    sizes = [len(piece) for piece in compression.identify(zeros(name)).stream(source)]
    assert (sum(sizes), source.position) == (SIZE, len(zeros(name)))
    assert max(sizes) < 17 << 20


@pytest.mark.parametrize("name", images.COMPRESSORS)
def test_payload_must_have_the_size_that_it_claims(name):
    size = 300_000
    payload = zeros(name, size) + (b"" if name == "gzip" else struct.pack("<I", size))
    codec = compression.identify(payload)
    assert codec.unpack(payload, size) == elf.MAGIC.ljust(size, b"\0")
    for claim in size - 1, size + 1:
        with pytest.raises(XenveilError, match="corrupt"):
            codec.unpack(payload, claim)


def test_junk_behind_the_stream_does_not_hide_a_bomb():
    payload = zeros("zstd", 80 << 20) + bytes(8 << 20)
    with pytest.raises(XenveilError, match="decompression bomb"):
        compression.identify(payload).unpack(payload, 80 << 20)
