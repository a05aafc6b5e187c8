# SPDX-License-Identifier: MIT
"""Symbol tables in each form that scripts/kallsyms.c has written since Linux 6.1."""

import random
import string
import struct

import pytest

from support.probing import STOCK_TEXT
from xenveil import XenveilError
from xenveil.kernel.kallsyms import Kallsyms

FORMS = {
    "6.1": "offsets base count names markers order tokens index",
    "6.4": "count names markers tokens index offsets base order",
    "6.15": "count names markers tokens index offsets base order",
    "7.0": "count names markers tokens index offsets order",
}


def draw_symbols(draw):
    """Returns random symbols' positions by name. Some names need two bytes for their length; some share a position."""
    positions = [0, *sorted(16 * draw.randrange(4000) for _ in range(draw.randrange(300, 900)))]
    sizes = [draw.choice([3, 8, 20, 150]) for _ in positions]
    return {f"f{n}_" + "".join(draw.choices(string.ascii_lowercase, k=sizes[n])): at for n, at in enumerate(positions)}


def image_with(symbols, release, draw):
    names = [f"T{name}".encode() for name in symbols]
    names = [bytes([len(n)] if len(n) < 128 else [len(n) & 0x7F | 0x80, len(n) >> 7]) + n for n in names]
    tokens = [bytes([code]) if chr(code) in string.printable else b"_" * draw.randint(2, 5) for code in range(256)]

    def offsets(here):
        for number, position in enumerate(symbols.values()):
            yield {"6.15": position, "7.0": position - here - 4 * number}.get(release, -1 - position)

    parts = {
        "count": struct.pack("<I", len(names)),
        "names": b"".join(names),
        "markers": b"".join(struct.pack("<I", sum(map(len, names[:n]))) for n in range(0, len(names), 256)),
        "tokens": b"\0".join(tokens) + b"\0",
        "index": b"".join(struct.pack("<H", sum(map(len, tokens[:n])) + n) for n in range(256)),
        "base": struct.pack("<Q", STOCK_TEXT),
        "order": b"".join(n.to_bytes(3, "big") for n in draw.sample(range(len(names)), len(names))),
    }
    image = bytearray(draw.randbytes(draw.randrange(1 << 16, 1 << 17)))
    for part in FORMS[release].split():
        image += bytes(-len(image) % (4 if release == "7.0" else 8))
        image += struct.pack(f"<{len(names)}i", *offsets(len(image))) if part == "offsets" else parts[part]
    return image + draw.randbytes(100)


@pytest.mark.parametrize("release", FORMS)
def test_every_symbol_is_found(release):
    for seed in range(20):
        draw = random.Random(seed)
        symbols = draw_symbols(draw)
        table = Kallsyms(image_with(symbols, release, draw), STOCK_TEXT)
        assert {name: table.addresses(name) for name in symbols} == {
            name: [STOCK_TEXT + position] for name, position in symbols.items()
        }


@pytest.mark.parametrize("release", FORMS)
def test_table_with_encrypted_offsets_is_not_found(release):
    draw = random.Random(1)
    symbols = {name: draw.randrange(1 << 30) for name in draw_symbols(draw)}
    with pytest.raises(XenveilError, match="symbol table was not found"):
        Kallsyms(image_with(symbols, release, draw), STOCK_TEXT)


@pytest.mark.parametrize("release", FORMS)
def test_damaged_table_is_read_or_refused(release, long):
    draw, outcomes = random.Random(1), set()
    whole = image_with(draw_symbols(draw), release, draw)
    for _ in range(3000 if long else 100):
        image = whole[: draw.choice([len(whole), draw.randrange(1 << 16, len(whole))])]
        for _ in range(draw.choice([1, 100])):
            image[draw.randrange(len(image))] = draw.choice([0, 0x80, 0xFF])
        try:
            table = Kallsyms(image, STOCK_TEXT)
            table.addresses("f0"), table.at_or_before(STOCK_TEXT + 100)
            outcomes.add("read")
        except XenveilError as error:
            outcomes.add(str(error).partition(";")[0])
    assert outcomes == {"read", "the kernel's symbol table was not found"}
