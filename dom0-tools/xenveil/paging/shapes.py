# SPDX-License-Identifier: MIT
"""Page tables as a prober sees them: one character for each entry, the same wherever the entries look the same."""

from collections.abc import Callable, Hashable

from .page_tables import (
    ENTRIES,
    GLOBAL,
    LARGE,
    NX,
    PRESENT,
    PTE,
    USER,
    WRITABLE,
    PageTables,
    frame_of,
    is_table,
    rights_after,
    size_at,
)

ABSENT = "\0"

# A sense takes a page's level and flags, and returns what a prober sees of it, or None if the page seems absent.
Sense = Callable[[int, int], Hashable]

SENSES: dict[str, Sense] = {
    "all": lambda level, flags: (level, flags & (NX | USER | GLOBAL)),
    "presence": lambda level, flags: True,
    "page_size": lambda level, flags: level,
    "nx": lambda level, flags: flags & NX,
    "writable": lambda level, flags: flags & WRITABLE or None,
}

# Only these bits of an entry matter to a prober, unless the entry leads to a table.
_SEEN = PRESENT | WRITABLE | USER | LARGE | GLOBAL | NX
_ALL_SEEN = int.from_bytes(_SEEN.to_bytes(8, "little") * ENTRIES, "little")


class Shapes:
    """The tables under one root, as one sense sees them.

    With only_global it sees just the global pages, which stay in the TLB after a switch to other tables.
    """

    def __init__(self, tables: PageTables, root: int, sense: str, only_global: bool = False) -> None:
        self._tables, self._root, self._sense, self._only_global = tables, root, SENSES[sense], only_global
        # Timing also tells at which level a walk ends without a page.
        self._sees_depth = sense == "all" and not only_global
        self._characters: dict[Hashable, str] = {None: ABSENT}
        self._plain = {ABSENT}
        self._rows: dict[tuple[bytes, int, int], str] = {}
        self._leaves: dict[tuple[int, int, int], str] = {}

    def _character(self, look: Hashable) -> str:
        return self._characters.setdefault(look, chr(len(self._characters)))

    def _shape(self, entry: int, level: int, rights: int) -> str:
        if is_table(entry, level):
            row = self._row(entry, level, rights)
            uniform = not self._sees_depth and row[0] in self._plain and row == row[0] * ENTRIES
            return row[0] if uniform else self._character(row)
        if (key := (entry & _SEEN, level, rights)) not in self._leaves:
            self._leaves[key] = self._leaf(*key)
        return self._leaves[key]

    def _leaf(self, entry: int, level: int, rights: int) -> str:
        if not entry & PRESENT or (self._only_global and not entry & GLOBAL):
            return self._character(("absent", level)) if self._sees_depth else ABSENT
        character = self._character(self._sense(level, rights_after(entry, rights) | entry & GLOBAL))
        self._plain.add(character)
        return character

    def _row(self, entry: int, level: int, rights: int) -> str:
        """Returns the shapes of all entries in the table that this entry points to."""
        table, rights = self._tables.raw[frame_of(entry)], rights_after(entry, rights)
        if (row := self._rows.get((table, level, rights))) is None:
            content = table
            if level - 1 == PTE:
                content = (int.from_bytes(table, "little") & _ALL_SEEN).to_bytes(len(table), "little")
            entries = memoryview(content).cast("Q")
            shapes = {each: self._shape(each, level - 1, rights) for each in set(entries)}
            row = self._rows[table, level, rights] = "".join(map(shapes.__getitem__, entries))
        return row

    def rows(self, start: int, end: int, level: int) -> list[str]:
        """Returns the shapes of that level's entries, one string for each table. The range must cover whole tables."""
        found = []
        for address in range(start, end, size_at(level + 1)):
            entry, at, rights = self._tables.walk(self._root, address, level + 1)
            found.append(
                self._row(entry, at, rights) if is_table(entry, at) else self._shape(entry, at, rights) * ENTRIES
            )
        return found
