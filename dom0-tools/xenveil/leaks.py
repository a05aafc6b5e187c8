# SPDX-License-Identifier: MIT
"""How much of a range's position the page tables give away.

The prober is granted the exact look of the real thing. It may be wherever the tables look just like that.
"""

import math
from collections.abc import Sequence

from . import Report
from .page_tables import PageTables
from .ranges import Range
from .shapes import Shapes

PARTIAL_SENSES = ("presence", "page_size", "nx")


def look_alikes(shapes: Shapes, place: Range) -> int:
    """A bit for each shift, set where the tables look as they do at the real place. The last shift is bit 0."""
    rows = shapes.rows(place.start, place.end, place.level)
    cells, margin, width = "".join(rows), max(0, -place.shifts.start), len(place.shifts)
    by_shape: dict[str, list[int]] = {}
    for index in place.real:
        by_shape.setdefault(cells[index], []).append(index)

    alike = (1 << width) - 1
    for shape, indexes in by_shape.items():
        marked = {
            row: "".join(["01"[each == shape] for each in row]) if shape in row else "0" * len(row) for row in set(rows)
        }
        marks = "0" * margin + "".join(map(marked.__getitem__, rows)) + "0" * width
        for index in indexes:
            alike &= int(marks[margin + index + place.shifts.start :][:width], 2)
            if alike.bit_count() <= 1:
                return alike
    return alike


def leaked_bits(alike: int, places: int) -> float:
    """Look-alikes may lie outside of what KASLR can choose, so their spacing counts as well as their number."""
    count = max(1, alike.bit_count())
    spacing = (alike.bit_length() - (alike & -alike).bit_length()) / (count - 1) if count > 1 else places
    return round(math.log2(min(places, max(places / count, spacing, 1))), 2)


def measure(tables: PageTables, kernel_root: int, user_root: int | None, ranges: dict[str, Range]) -> Report:
    def views(sense: str) -> Sequence[Shapes]:
        if user_root is None:
            return [Shapes(tables, kernel_root, sense)]
        return [Shapes(tables, user_root, sense), Shapes(tables, kernel_root, sense, only_global=True)]

    def candidates(place: Range, seen: Sequence[Shapes]) -> int:
        return look_alikes(seen[0], place) & (look_alikes(seen[1], place) if seen[1:] else -1)

    everything, partial = views("all"), {sense: views(sense) for sense in PARTIAL_SENSES}
    report = {}
    for name, place in ranges.items():
        alike = candidates(place, everything)
        bits = leaked_bits(alike, place.places)
        report[name] = {
            "entropy_bits": round(math.log2(place.places), 2),
            "leaked_bits": bits,
            "leaked_bits_by": {
                sense: bits and leaked_bits(candidates(place, seen), place.places) for sense, seen in partial.items()
            },
            "recovered_address": f"{place.base:#x}" if alike.bit_count() == 1 else None,
        }
    return report
