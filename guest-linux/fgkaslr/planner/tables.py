# SPDX-License-Identifier: GPL-2.0-only
"""Cuts the kernel's tables that are sorted by address into one slice for each unit."""

import struct
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from link import UNIT_ALIGN, Link, PlanError, Ref

EXTABLE_ROW = 12
ORC_ROW = 6


class Key(StrEnum):
    """The members of enum plan_key in the loader's plan.h."""

    NONE = "PLAN_KEY_NONE"
    RELATIVE = "PLAN_KEY_RELATIVE"
    ABSOLUTE = "PLAN_KEY_ABSOLUTE"
    NEGATED = "PLAN_KEY_NEGATED"


class Table(NamedTuple):
    position: int
    row_size: int
    key: Key
    rows: list[int]


class Symbols(NamedTuple):
    total: int
    first: int
    offsets: Table
    names: Table


def _read(link: Link, start: int, end: int, row: str) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Returns the address and the fields of each row of a table."""
    offset = link.elf.offset_of(start)
    rows = struct.iter_unpack(row, link.elf.data[offset : offset + end - start])
    return zip(range(start, end, struct.calcsize(row)), rows, strict=True)


def _slice(link: Link, name: str, owners: list[int]) -> tuple[int, list[int]]:
    """Given each row's unit, returns the first row that is in a unit, and how many rows each unit has."""
    moving = [row for row, unit in enumerate(owners) if unit != link.fixed]
    first = moving[0] if moving else 0
    run = owners[first : first + len(moving)]
    if link.fixed in run or run != sorted(run):
        raise PlanError(f"{name} is not sorted by address: enable CONFIG_BUILDTIME_TABLE_SORT")
    counts = Counter(run)
    return first, [counts[unit] for unit in range(link.fixed)]


def code(link: Link) -> Table:
    rows = [(end - start) // UNIT_ALIGN for start, end in pairwise(link.bounds)]
    return Table(link.position(link.start), UNIT_ALIGN, Key.NONE, rows)


def exceptions(link: Link) -> tuple[Table, list[Ref]]:
    """Returns the exception table, and a reference for each fixup, which may be in another unit than its row."""
    start = link.symbols["__start___ex_table"]
    owners, fixups = [], []
    for at, (instruction, fixup, _) in _read(link, start, link.symbols["__stop___ex_table"], "<iii"):
        owners.append(link.unit_at(at + instruction))
        if at + 4 + fixup not in link.fixup_units:
            raise PlanError(f"no object explains the exception fixup at {at + 4 + fixup:#x}")
        fixups.append(Ref(link.position(at + 4), link.fixup_units[at + 4 + fixup], True))
    first, rows = _slice(link, "the exception table", owners)
    return Table(link.position(start) + first * EXTABLE_ROW, EXTABLE_ROW, Key.RELATIVE, rows), fixups


def orc(link: Link) -> list[Table]:
    start, end = link.symbols["__start_orc_unwind_ip"], link.symbols["__stop_orc_unwind_ip"]
    if link.symbols["__stop_orc_unwind"] - link.symbols["__start_orc_unwind"] != (end - start) // 4 * ORC_ROW:
        raise PlanError(f"ORC's entries are not {ORC_ROW} bytes long")
    closing, owners = link.orc_ends.copy(), []
    for at, (distance,) in _read(link, start, end, "<i"):
        # Among the rows for one address, sorttable puts first those that end the preceding section.
        closes = closing[at + distance] > 0
        if closes:
            closing[at + distance] -= 1
        owners.append(link.unit_at(at + distance - closes))
    first, rows = _slice(link, "ORC", owners)
    return [
        Table(link.position(start) + first * 4, 4, Key.RELATIVE, rows),
        Table(link.position(link.symbols["__start_orc_unwind"]) + first * ORC_ROW, ORC_ROW, Key.NONE, rows),
    ]


def ftrace_sites(link: Link) -> list[Table]:
    if "__start_mcount_loc" not in link.symbols:
        return []
    start, end = link.symbols["__start_mcount_loc"], link.symbols["__stop_mcount_loc"]
    first, rows = _slice(link, "__mcount_loc", [link.unit_at(site) for _, (site,) in _read(link, start, end, "<Q")])
    return [Table(link.position(start) + first * 8, 8, Key.ABSOLUTE, rows)]


def kallsyms(link: Link) -> Symbols:
    data, start, names = link.elf.data, link.symbols["kallsyms_offsets"], link.symbols["kallsyms_names"]
    (count,) = struct.unpack_from("<I", data, link.elf.offset_of(link.symbols["kallsyms_num_syms"]))
    (base,) = struct.unpack_from("<Q", data, link.elf.offset_of(link.symbols["kallsyms_relative_base"]))
    offsets = [offset for _, (offset,) in _read(link, start, start + 4 * count, "<i")]
    # With CONFIG_KALLSYMS_ABSOLUTE_PERCPU, the positive ones are per-CPU variables.
    negated = offsets[-1] < 0
    owners = [link.unit_at(base - 1 - offset if negated else base + offset) for offset in offsets]
    first, rows = _slice(link, "kallsyms", owners)

    at, name_bytes, before = link.elf.offset_of(names), [0] * link.fixed, 0
    for number, unit in enumerate(owners[: first + sum(rows)]):
        size = 2 + (data[at] & 0x7F | data[at + 1] << 7) if data[at] & 0x80 else 1 + data[at]
        at += size
        if number < first:
            before += size
        else:
            name_bytes[unit] += size
    return Symbols(
        count,
        first,
        Table(link.position(start) + first * 4, 4, Key.NEGATED if negated else Key.ABSOLUTE, rows),
        Table(link.position(names) + before, 1, Key.NONE, name_bytes),
    )
