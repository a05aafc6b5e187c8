# SPDX-License-Identifier: MIT
"""A copy of the upper half of a guest's page tables. They are untrusted: any entry may point anywhere."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from . import UntestableError

PTE, PMD, PUD, TOP = range(4)
ENTRIES = 512
PAGE_SHIFT = 12
PRESENT, WRITABLE, USER, LARGE, GLOBAL, NX = 1, 2, 4, 1 << 7, 1 << 8, 1 << 63
FRAME = (1 << 52) - (1 << PAGE_SHIFT)
UPPER_HALF = (1 << 64) - (1 << 47)

# A guest of 1 TiB has about 2,100 tables above the last level, with FLARE's. Its last level grows with its use.
MAX_UPPER_TABLES = 8192
MAX_TABLES = 65536

# What a walk has been allowed before its first entry.
ALL_RIGHTS = WRITABLE | USER

Reader = Callable[[Sequence[int]], Iterable[bytes | None]]


def size_at(level: int) -> int:
    return 1 << PAGE_SHIFT + 9 * level


def index_at(address: int, level: int) -> int:
    return address // size_at(level) % ENTRIES


def frame_of(entry: int) -> int:
    return (entry & FRAME) >> PAGE_SHIFT


def is_table(entry: int, level: int) -> bool:
    return bool(entry & PRESENT) and level > PTE and (level == TOP or not entry & LARGE)


def rights_after(entry: int, rights: int) -> int:
    return rights & entry & ALL_RIGHTS | (rights | entry) & NX


class Page(NamedTuple):
    address: int
    level: int
    frame: int
    flags: int


class PageTables:
    def __init__(self, read: Reader, roots: Sequence[int]) -> None:
        self.raw: dict[int, bytes] = {}
        frames = set(roots)
        for level in TOP, PUD, PMD, PTE:
            self._copy(read, sorted(frames - self.raw.keys()), MAX_TABLES if level == PTE else MAX_UPPER_TABLES)
            tables = {self.raw[frame][ENTRIES * 4 if level == TOP else 0 :] for frame in frames if level > PTE}
            entries = (entry for table in tables for entry in set(memoryview(table).cast("Q")))
            frames = {frame_of(entry) for entry in entries if is_table(entry, level)}

    def _copy(self, read: Reader, frames: list[int], limit: int) -> None:
        if len(self.raw) + len(frames) > limit:
            raise UntestableError(f"its kernel has over {limit:,} page tables, which is the limit; restart the guest")
        # As on the CPU, a table outside of RAM maps nothing.
        self.raw.update((frame, page or bytes(ENTRIES * 8)) for frame, page in zip(frames, read(frames), strict=True))

    def entry(self, table: int, index: int) -> int:
        return int(struct.unpack_from("<Q", self.raw[table], index * 8)[0])

    def walk(self, root: int, address: int, level: int) -> tuple[int, int, int]:
        """The entry at that level or the last one above it, its level, and the rights up to it."""
        at, rights = TOP, ALL_RIGHTS
        entry = self.entry(root, index_at(address, at)) if address >= UPPER_HALF else 0
        while at > level and is_table(entry, at):
            at, rights = at - 1, rights_after(entry, rights)
            entry = self.entry(frame_of(entry), index_at(address, at))
        return entry, at, rights

    def translate(self, root: int, address: int) -> int | None:
        """The frame."""
        entry, level, _ = self.walk(root, address, PTE)
        return (entry & FRAME & -size_at(level) | address % size_at(level)) >> PAGE_SHIFT if entry & PRESENT else None

    def pages(self, root: int, slot: int) -> Iterator[Page]:
        """What is mapped in the 2 MiB from that address."""
        entry, level, rights = self.walk(root, slot, PMD)
        if is_table(entry, level):
            rights = rights_after(entry, rights)
            for index, leaf in enumerate(memoryview(self.raw[frame_of(entry)]).cast("Q")):
                if leaf & PRESENT:
                    yield Page(slot + index * size_at(PTE), PTE, frame_of(leaf), rights_after(leaf, rights))
        elif (frame := self.translate(root, slot)) is not None:
            yield Page(slot, PMD, frame, rights_after(entry, rights))
