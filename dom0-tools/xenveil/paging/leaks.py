# SPDX-License-Identifier: MIT
"""How much of a range's position the page tables give away.

The prober is assumed to know exactly how the real mappings look in the tables. Every position at which the tables look
the same is then a candidate, and the fewer candidates there are, the more bits have leaked.
"""

import math
from collections.abc import Iterator
from typing import TypedDict

from .page_tables import ENTRIES, PageTables
from .ranges import Range
from .shapes import Shapes

PARTIAL_SENSES = ("presence", "page_size", "nx")


class Leak(TypedDict):
    entropy_bits: float
    leaked_bits: float
    # What leaks to a prober who has only one of PARTIAL_SENSES.
    leaked_bits_by: dict[str, float]
    recovered_address: str | None


def _marks(row: str) -> dict[str, int]:
    """Returns, for each shape in a row, a mask of the entries that have it. The last entry is bit 0."""
    marks = dict.fromkeys(row, 0)
    for bit, shape in enumerate(reversed(row)):
        marks[shape] |= 1 << bit
    return marks


def look_alikes(shapes: Shapes, place: Range) -> int:
    """Returns a mask of the shifts at which the tables look as they do at the real place. The last shift is bit 0."""
    rows = shapes.rows(place.start, place.end, place.level)
    marks, width = {row: _marks(row) for row in set(rows)}, len(place.shifts)
    by_shape: dict[str, list[int]] = {}
    for index in place.real:
        by_shape.setdefault(rows[index // ENTRIES][index % ENTRIES], []).append(index)

    alike = (1 << width) - 1
    for shape, indexes in by_shape.items():
        # The zeros that are shifted in stand for positions past the end of the range, which match nothing.
        cells = int.from_bytes(b"".join(marks[row].get(shape, 0).to_bytes(ENTRIES // 8) for row in rows)) << width
        for index in indexes:
            alike &= cells >> len(rows) * ENTRIES - index - place.shifts.start
            if alike.bit_count() <= 1:
                return alike
    return alike


def leaked_bits(alike: int, places: int) -> float:
    """Look-alikes may lie outside of what KASLR can choose, so their spacing counts as well as their number."""
    count = max(1, alike.bit_count())
    spacing = (alike.bit_length() - (alike & -alike).bit_length()) / (count - 1) if count > 1 else places
    return round(math.log2(min(places, max(places / count, spacing, 1))), 2)


def views(tables: PageTables, kernel_root: int, user_root: int | None, sense: str) -> Iterator[Shapes]:
    """Yields what user mode can probe: its own tables, and under PTI the kernel's global pages, kept in the TLB."""
    if user_root is not None:
        yield Shapes(tables, user_root, sense)
    yield Shapes(tables, kernel_root, sense, only_global=user_root is not None)


def measure(tables: PageTables, kernel_root: int, user_root: int | None, ranges: dict[str, Range]) -> dict[str, Leak]:
    def candidates(sense: str, names: list[str]) -> dict[str, int]:
        """Returns the shifts that look alike in every view. It takes one view at a time, as each can be large."""
        found = dict.fromkeys(names, -1)
        for shapes in views(tables, kernel_root, user_root, sense):
            found = {name: alike & look_alikes(shapes, ranges[name]) for name, alike in found.items()}
        return found

    def bits(found: dict[str, int]) -> dict[str, float]:
        return {name: leaked_bits(alike, ranges[name].places) for name, alike in found.items()}

    everything = candidates("all", list(ranges))
    leaked = bits(everything)
    partial = {sense: bits(candidates(sense, [name for name in ranges if leaked[name]])) for sense in PARTIAL_SENSES}
    report: dict[str, Leak] = {}
    for name, place in ranges.items():
        report[name] = {
            "entropy_bits": round(math.log2(place.places), 2),
            "leaked_bits": leaked[name],
            "leaked_bits_by": {sense: found.get(name, 0.0) for sense, found in partial.items()},
            "recovered_address": f"{place.base:#x}" if everything[name].bit_count() == 1 else None,
        }
    return report
