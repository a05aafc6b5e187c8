# SPDX-License-Identifier: MIT
"""Searches a guest's memory for the tables that locate the core kernel's code.

Like a reader inside the guest it has no kernel file and no layout. It knows a table by the shape of its rows, and by
their pointing into the kernel's text.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, compress, count, islice, pairwise, takewhile
from operator import add
from typing import NamedTuple, TypedDict

from .. import UntestableError, XenveilError
from ..kernel.kallsyms import Kallsyms
from ..xen.guest_state import PAGE
from . import ranges
from .page_tables import ENTRIES, NX, PAGE_SHIFT, Reader
from .survey import Survey

MAX_IMAGE = 256 << 20
MAX_SEARCHED_GIB = 256
# The largest real table, ORC, has under a million rows.
MAX_PLACES = 2 << 20
# The image is judged in pieces of this many 32-bit words, each by its first few.
PIECE, SAMPLE = 256, 32
# No shape can match a sample with fewer offsets to text.
MIN_OFFSETS = 6
# An offset of fewer bytes than this is taken for a number.
NEAR = 256
# One of ftrace's records is an address and flags, and they fill whole pages.
RECORD_WORDS, MIN_RECORDS = 2, 32


class Shape(NamedTuple):
    """A row, as a letter for each word: it is an offset to Text, to data Ahead or Behind, or to nowhere (a dot)."""

    source: str
    words: int
    row: re.Pattern[str]


SHAPES = (
    Shape("orc", 1, re.compile("T")),
    Shape("jump_table", 4, re.compile("TT[^T][^T]")),
    Shape("exception_table", 3, re.compile("TT[^T]")),
    Shape("ksymtab", 3, re.compile("TAA")),
    Shape("bug_table", 3, re.compile("TB[^T]")),
    Shape("static_calls", 2, re.compile("T[AB]")),
)
SOURCES = ("kallsyms", "ksymtab", "orc", "ftrace", "exception_table", "bug_table", "jump_table", "static_calls")
# This share of a piece's rows must have the shape. ORC's is the highest, as the other tables are half offsets to text.
ENOUGH_ROWS = {"orc": 0.9}
USUALLY_ENOUGH_ROWS = 0.6


class SourceReport(TypedDict):
    places: int
    share: float | None


class TablesReport(TypedDict):
    functions: int | None
    whole_memory: bool
    sources: dict[str, SourceReport]


class Image(NamedTuple):
    """The kernel's image as it is mapped, with zeroes for its text and its holes."""

    base: int
    text: range
    data: bytearray

    @classmethod
    def read(cls, survey: Survey, read: Reader) -> "Image":
        place = survey.kernel.ranges["image"]
        if (size := len(place.real) * ranges.SLOT) > MAX_IMAGE:
            raise UntestableError(f"its kernel is over {MAX_IMAGE >> 20} MiB, which is the limit; boot a smaller one")
        slots = range(place.base, place.base + size, ranges.SLOT)
        pages = [page for slot in slots for page in survey.tables.pages(survey.root, slot)]
        code = list(takewhile(lambda page: not page.flags & NX, pages))
        text_end = code[-1].address + len(code[-1].frames) * PAGE if code else place.base

        offsets = {
            page.address - place.base + number * PAGE: frame
            for page in pages[len(code) :]
            for number, frame in enumerate(page.frames)
        }
        data = bytearray(size)
        for offset, contents in zip(offsets, read(list(offsets.values())), strict=True):
            data[offset : offset + PAGE] = contents or bytes(PAGE)
        return cls(place.base, range(place.base, text_end), data)

    def letter(self, address: int, offset: int) -> str:
        if abs(offset) < NEAR or not 0 <= address + offset - self.base < len(self.data):
            return "."
        return "T" if address + offset in self.text else "A" if offset > 0 else "B"


def _shape_of(letters: str) -> tuple[Shape, int] | None:
    """Returns the shape that the rows have, and the word at which the first of them starts."""
    if letters.count("T") < MIN_OFFSETS:
        return None
    for shape in SHAPES:
        for first in range(shape.words):
            starts = range(first, len(letters) - shape.words + 1, shape.words)
            matches = sum(1 for start in starts if shape.row.match(letters, start))
            if matches >= ENOUGH_ROWS.get(shape.source, USUALLY_ENOUGH_ROWS) * len(starts):
                return shape, first
    return None


def relative_tables(image: Image) -> Iterator[tuple[str, Iterable[int]]]:
    """Yields a source and addresses, for each piece of the image that has rows of offsets to code."""
    words, text = memoryview(image.data).cast("i"), image.text
    starts, likely = range(len(text) // 4, len(words) - PIECE + 1, PIECE), set[int]()
    # Every shape has an offset to text in its first few words. Python tests those far faster by columns.
    for first in range(starts.start, starts.start + max(shape.words for shape in SHAPES)):
        targets = map(add, count(image.base + 4 * first, 4 * PIECE), words[first::PIECE])
        likely.update(compress(starts, map(text.__contains__, targets)))

    for start in sorted(likely):
        addresses = range(image.base + 4 * start, image.base + 4 * (start + PIECE), 4)
        piece = words[start : start + PIECE]
        found = _shape_of("".join(map(image.letter, addresses, piece[:SAMPLE])))
        # The negated offsets of kallsyms can look like ORC's, but they descend.
        if found and (found[0].source != "orc" or addresses[0] + piece[0] < addresses[SAMPLE] + piece[SAMPLE]):
            rows = slice(found[1], None, found[0].words)
            yield found[0].source, map(add, addresses[rows], piece[rows])


def ftrace_records(pages: Iterable[bytes | None], text: range) -> Iterator[int]:
    for page in pages:
        if page and int.from_bytes(page[:8], "little") in text:
            words = memoryview(page).cast("Q")
            addresses = words[::RECORD_WORDS]
            ascends = all(a < b in text for a, b in pairwise(addresses[:MIN_RECORDS]))
            if ascends and max(words[1::RECORD_WORDS][:MIN_RECORDS]) < 1 << 32:
                yield from addresses


def _ram(survey: Survey, read: Reader) -> Iterator[bytes | None]:
    """Yields the pages that the direct map has."""
    direct_map = survey.kernel.ranges["direct_map"]
    for index in direct_map.real:
        first = direct_map.start + index * ranges.GIB
        for slot in range(first, first + ranges.GIB, ranges.SLOT):
            frame = slot - direct_map.base >> PAGE_SHIFT
            page = next(survey.tables.pages(survey.root, slot), None)
            # FLARE's dummies are not mapped linearly.
            if page and page.frame - frame == page.address - slot >> PAGE_SHIFT:
                yield from read(range(frame, frame + ENTRIES))


def _functions(image: Image) -> list[int]:
    try:
        return Kallsyms(image.data, image.base).functions(image.text)
    except XenveilError:
        return []


def _share(places: list[int], functions: list[int], text: range) -> float | None:
    """Returns the share of the functions in which one of the ascending places lies."""
    if not functions:
        return None if places else 0.0
    counts = [bisect_left(places, start) for start in chain(functions, [text.stop])]
    return round(sum(a < b for a, b in pairwise(counts)) / len(functions), 4)


def search(survey: Survey, read: Reader, is_populated: bool) -> TablesReport:
    """Reading a page that is still to be populated on demand could crash the guest, so then only the image is read."""
    image, found = Image.read(survey, read), defaultdict[str, list[int]](list)
    whole_memory = is_populated and len(survey.kernel.ranges["direct_map"].real) <= MAX_SEARCHED_GIB

    functions = found["kallsyms"] = _functions(image)
    for source, addresses in relative_tables(image):
        found[source] += islice(addresses, MAX_PLACES - len(found[source]))
    if whole_memory:
        found["ftrace"] += islice(ftrace_records(_ram(survey, read), image.text), MAX_PLACES)

    sources: dict[str, SourceReport] = {}
    for source in SOURCES:
        places = sorted(found[source])
        places = places[bisect_left(places, image.text.start) : bisect_left(places, image.text.stop)]
        sources[source] = {"places": len(places), "share": _share(places, functions, image.text)}
    return {"functions": len(functions) or None, "whole_memory": whole_memory, "sources": sources}


def readable(report: TablesReport) -> list[str]:
    return [source for source, found in report["sources"].items() if found["places"]]
