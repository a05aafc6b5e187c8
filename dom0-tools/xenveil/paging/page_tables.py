# SPDX-License-Identifier: MIT
"""A copy of the upper half of a guest's page tables. They are untrusted: any entry may point anywhere."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import UntestableError

PTE, PMD, PUD, TOP = range(4)
ENTRIES = 512
PAGE_SHIFT = 12
PRESENT, WRITABLE, USER, LARGE, GLOBAL, NX = 1, 2, 4, 1 << 7, 1 << 8, 1 << 63
FRAME = (1 << 52) - (1 << PAGE_SHIFT)
UPPER_HALF = (1 << 64) - (1 << 47)

# A guest of 1 TiB has about 2,100 tables above the last level, FLARE's included. The number of tables at the last level
# depends on what the guest does.
MAX_UPPER_TABLES = 8192
MAX_TABLES = 65536
# A link is an entry that leads to a table, and equal entries of one table count once. In a real kernel only the few
# tables of dummies have more than one link that leads to them.
MAX_LINKS = 2 * MAX_TABLES

# A walk starts with these rights, and each entry on its way can take some away.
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

    @property
    def frames(self) -> range:
        return range(self.frame, self.frame + ENTRIES**self.level)


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UntestableError(f"its kernel has over {limit:,} {what}, which is the limit; restart the guest")


class PageTables:
    """A table counts against the limits for each level and each set of rights it is used with, as each is work."""

    def __init__(self, read: Reader, roots: Sequence[int]) -> None:
        self.raw: dict[int, bytes] = {}
        uses, count, links = {(root, ALL_RIGHTS) for root in roots}, 0, 0
        for level in TOP, PUD, PMD:
            self._copy(read, uses)
            count += len(uses)
            below: set[tuple[int, int]] = set()
            for frame, rights in uses:
                entries = set(memoryview(self.raw[frame]).cast("Q")[ENTRIES // 2 if level == TOP else 0 :])
                found = [(frame_of(each), rights_after(each, rights)) for each in entries if is_table(each, level)]
                below.update(found)
                links += len(found)
                _check_limit(count + len(below), MAX_TABLES if level == PMD else MAX_UPPER_TABLES, "page tables")
                _check_limit(links, MAX_LINKS, "links between page tables")
            uses = below
        self._copy(read, uses)

    def _copy(self, read: Reader, uses: set[tuple[int, int]]) -> None:
        frames = sorted({frame for frame, _ in uses} - self.raw.keys())
        # As on the CPU, a table outside of RAM maps nothing.
        self.raw.update((frame, page or bytes(ENTRIES * 8)) for frame, page in zip(frames, read(frames), strict=True))

    def entry(self, table: int, index: int) -> int:
        return int(struct.unpack_from("<Q", self.raw[table], index * 8)[0])

    def walk(self, root: int, address: int, level: int) -> tuple[int, int, int]:
        """Walks towards an address, down to that level at most.

        Returns the entry at which it stops, that entry's level, and the rights that the entries above it leave.
        """
        at, rights = TOP, ALL_RIGHTS
        entry = self.entry(root, index_at(address, at)) if address >= UPPER_HALF else 0
        while at > level and is_table(entry, at):
            at, rights = at - 1, rights_after(entry, rights)
            entry = self.entry(frame_of(entry), index_at(address, at))
        return entry, at, rights

    def translate(self, root: int, address: int) -> int | None:
        """Returns the frame that is mapped at an address, or None if there is none."""
        entry, level, _ = self.walk(root, address, PTE)
        return (entry & FRAME & -size_at(level) | address % size_at(level)) >> PAGE_SHIFT if entry & PRESENT else None

    def pages(self, root: int, slot: int) -> Iterator[Page]:
        """Yields the pages that are mapped in the 2 MiB from that address."""
        entry, level, rights = self.walk(root, slot, PMD)
        if is_table(entry, level):
            rights = rights_after(entry, rights)
            for index, leaf in enumerate(memoryview(self.raw[frame_of(entry)]).cast("Q")):
                if leaf & PRESENT:
                    yield Page(slot + index * size_at(PTE), PTE, frame_of(leaf), rights_after(leaf, rights))
        elif (frame := self.translate(root, slot)) is not None:
            yield Page(slot, PMD, frame, rights_after(entry, rights))
