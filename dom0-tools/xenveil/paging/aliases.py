# SPDX-License-Identifier: MIT
"""Finds a guest's moving modules.

Adelie maps their code twice: without the right to execute at its home in the modules' range, and with that right at an
alias.
"""

from collections import Counter
from collections.abc import Iterator

from .page_tables import ENTRIES, NX, PUD, TOP, Page, PageTables, frame_of, is_table, size_at
from .ranges import MODULES_END, MODULES_START, VMALLOC_SIZE


def _pages(tables: PageTables, root: int, start: int, end: int, level: int) -> Iterator[Page]:
    """Yields the real pages in a range that lies within one table of that level. Entries that repeat are dummies."""
    entry, found, _ = tables.walk(root, start, level + 1)
    if found != level + 1 or not is_table(entry, found):
        return
    entries = memoryview(tables.raw[frame_of(entry)]).cast("Q")
    uses, size = Counter(entries), size_at(level)
    for address in range(start, end, size):
        entry = entries[address // size % ENTRIES]
        if entry and uses[entry] == 1:
            yield from (
                _pages(tables, root, address, address + size, level - 1)
                if level == PUD
                else tables.pages(root, address)
            )


def find(tables: PageTables, root: int, vmalloc: int) -> set[tuple[int, int]]:
    """Returns each frame of a moving module's code, paired with each address at which it can be executed."""
    modules = list(_pages(tables, root, MODULES_START, MODULES_END, PUD - 1))
    at_home = {page.frame for page in modules if page.flags & NX}
    tops = range(vmalloc - vmalloc % size_at(TOP), min(vmalloc + VMALLOC_SIZE, MODULES_START), size_at(TOP))
    own = {tables.walk(root, top, TOP)[0]: top for top in tops}
    far = (page for top in own.values() for page in _pages(tables, root, top, top + size_at(TOP), PUD))
    return {
        (page.frame, page.address)
        for pages in (modules, far)
        for page in pages
        if page.frame in at_home and not page.flags & NX
    }
