# SPDX-License-Identifier: MIT
"""The audit's search for the tables that locate code, on images that no guest has to boot."""

import random
import struct
from collections import Counter

import pytest

from support import BUILD
from support.memory_dump import RELATIVE_TABLES, Linked
from support.probing import PAGE, STOCK_TEXT
from xenveil.paging import code_tables
from xenveil.paging.code_tables import Image

TEXT = range(STOCK_TEXT, STOCK_TEXT + (2 << 20))
SOURCES = {
    "ORC": "orc",
    "ksymtab": "ksymtab",
    "exceptions": "exception_table",
    "bugs": "bug_table",
    "jumps": "jump_table",
    "static calls": "static_calls",
}


def counts(image):
    found = Counter()
    for source, addresses in code_tables.relative_tables(image):
        found[source] += sum(address in image.text for address in addresses)
    return found


@pytest.fixture(scope="module")
def linked():
    return Linked(BUILD / "guest")


@pytest.mark.qemu
@pytest.mark.parametrize("kept", [None, *SOURCES])
def test_each_table_of_the_guest_kernel_is_found_alone_and_nothing_else_is(linked, kept):
    data, draw, rows = bytearray(linked.image), random.Random(1), 0
    # The kernel frees everything from here on.
    del data[linked.symbols["__init_begin"] - linked.text.start & -PAGE :]
    for name, (first, last, words, _) in RELATIVE_TABLES.items():
        start, end = (linked.symbols[bound] - linked.text.start for bound in (first, last))
        if name == kept:
            rows = (end - start) // (4 * words)
        else:
            data[start:end] = draw.randbytes(end - start)
    found = counts(Image(linked.text.start, linked.text, data))
    assert list(found) == ([SOURCES[kept]] if kept else [])
    assert rows * 0.6 <= found.total() <= rows * 1.2


@pytest.mark.parametrize("seed", range(10))
def test_numbers_and_pointers_are_no_table(seed):
    draw = random.Random(seed)
    kinds = [
        lambda: draw.randbytes(PAGE),
        lambda: struct.pack("<1024i", *(draw.randint(-70000, 70000) for _ in range(1024))),
        lambda: struct.pack("<512Q", *draw.choices(TEXT, k=512)),
        lambda: struct.pack("<512Q", *sorted(draw.choices(TEXT, k=512))),
    ]
    pages = [draw.choice(kinds)() for _ in range(200)]
    assert counts(Image(TEXT.start, TEXT, bytearray(2 * len(TEXT)) + b"".join(pages))) == {}
    assert list(code_tables.ftrace_records([None, *pages], TEXT)) == []


def test_records_of_ftrace_are_found():
    addresses = sorted(random.Random(1).sample(TEXT, PAGE // 16))
    page = b"".join(struct.pack("<QQ", address, 0x80000001) for address in addresses)
    assert list(code_tables.ftrace_records([page], TEXT)) == addresses
