# SPDX-License-Identifier: MIT
"""The ranges in which Linux randomizes, and where in each the real mappings are, by the kernel's own tables."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from .. import UntestableError
from .page_tables import ENTRIES, NX, PAGE_SHIFT, PMD, PTE, PUD, Page, PageTables, frame_of, is_table, size_at
from .shapes import ABSENT, Shapes

IMAGE_START, MODULES_START, MODULES_END = 0xFFFFFFFF80000000, 0xFFFFFFFFC0000000, 0xFFFFFFFFFF000000
REGIONS_START, REGIONS_END = 0xFFFF888000000000, 0xFFFFFE0000000000
STOCK_IMAGE = 0xFFFFFFFF81000000
SLOT, GIB = size_at(PMD), size_at(PUD)
VMALLOC_SIZE = 32 << 40
MODULE_OFFSETS = 1024
# Linux gives each of the three regions a third of the spare room to move in. This is what is spare beside vmalloc, a
# direct map and a vmemmap of 1 TiB each, and 10 TiB of padding for memory hotplug. With a larger number, a kernel that
# has that padding would seem to leak.
REGION_PLACES = (REGIONS_END - REGIONS_START - VMALLOC_SIZE - (12 << 40)) // 3 // GIB
MAX_REAL_GIB = 8192


def is_randomized_range(address: int) -> bool:
    return IMAGE_START <= address < MODULES_END or REGIONS_START <= address < REGIONS_END


@dataclass(frozen=True)
class Range:
    start: int
    end: int
    level: int
    # The entries of that level that are no dummies, counted from the start.
    real: list[int]
    # The distances, in entries, by which the real mappings could be moved, and how many positions KASLR chooses from.
    shifts: range
    places: int

    @property
    def base(self) -> int:
        return self.start + self.real[0] * size_at(self.level)


def _foreign(what: str) -> UntestableError:
    return UntestableError(f"its page tables have no {what} as Linux lays it out; wait until a Linux guest has booted")


def _image(tables: PageTables, root: int) -> tuple[Range, set[int]]:
    """Returns the image's range, and the frames that can be executed in it.

    Among the dummies, the real image is the one linear mapping that contains the very table that maps it.
    """
    entry, level, _ = tables.walk(root, IMAGE_START, PUD)
    first_pages = (next(tables.pages(root, IMAGE_START + slot * SLOT), None) for slot in range(ENTRIES))
    frames = {slot: page.frame - (page.address % SLOT >> PAGE_SHIFT) for slot, page in enumerate(first_pages) if page}
    uses = Counter(frames.values())
    offsets = {slot: frame - slot * ENTRIES for slot, frame in frames.items() if uses[frame] == 1}
    home = next((slot for slot in offsets if 0 <= frame_of(entry) - frames[slot] < ENTRIES), None)
    if home is None or not is_table(entry, level):
        raise _foreign("kernel image")

    slots = [slot for slot, offset in offsets.items() if offset == offsets[home]]
    shifts = range(min(0, (STOCK_IMAGE - IMAGE_START) // SLOT - slots[0]), ENTRIES - slots[-1])
    image = Range(IMAGE_START, MODULES_START, PMD, list(range(slots[0], slots[-1] + 1)), shifts, len(shifts))
    # Dummies repeat, so one slot of each kind has them all.
    kinds = {tables.walk(root, IMAGE_START + slot * SLOT, PMD)[0]: slot for slot in frames}
    code = (
        page for slot in kinds.values() for page in tables.pages(root, IMAGE_START + slot * SLOT) if not page.flags & NX
    )
    return image, {frame for page in code for frame in page.frames}


def _modules(tables: PageTables, root: int) -> tuple[Range, list[Page]]:
    """Returns the modules' range and its real pages. A frame is a dummy if a table that repeats maps it."""
    slots = {slot: tables.walk(root, slot, PMD)[0] for slot in range(MODULES_START, MODULES_END, SLOT)}
    uses = Counter(slots.values())
    shared = {entry: slot for slot, entry in slots.items() if uses[entry] > 1}
    dummies = {page.frame for slot in shared.values() for page in tables.pages(root, slot)}
    own = (page for slot, entry in slots.items() if entry not in shared for page in tables.pages(root, slot))
    pages = [page for page in own if page.frame not in dummies]

    real = [page.address - MODULES_START >> PAGE_SHIFT for page in pages]
    # With FLARE, data starts as far into the upper half as code does into the lower.
    half = (MODULES_END - MODULES_START) // 2 >> PAGE_SHIFT
    offset = min([MODULE_OFFSETS, *(index % half for index in real)])
    return Range(
        MODULES_START, MODULES_END, PTE, real, range(1 - offset, 1 - offset + MODULE_OFFSETS), MODULE_OFFSETS
    ), pages


def _regions(tables: PageTables, root: int) -> dict[str, Range]:
    """Finds the direct map, vmalloc and vmemmap, which lie in that order. Only real mappings are writable."""
    writable = Shapes(tables, root, "writable")
    rows = writable.rows(REGIONS_START, REGIONS_END, PUD)
    used = ((number, row) for number, row in enumerate(rows) if row.strip(ABSENT))
    real = [number * ENTRIES + i for number, row in used for i, shape in enumerate(row) if shape != ABSENT]
    if len(real) > MAX_REAL_GIB:
        raise UntestableError(f"its kernel maps over {MAX_REAL_GIB:,} GiB, which is the limit; give it less memory")
    if not real or tables.translate(root, REGIONS_START + real[0] * GIB + (root << PAGE_SHIFT)) != root:
        raise _foreign("direct map")

    def is_linear(index: int) -> bool:
        start = REGIONS_START + index * GIB
        unused = ENTRIES - len(writable.rows(start, start + GIB, PMD)[0].lstrip(ABSENT))
        page = next(tables.pages(root, start + unused * SLOT))
        return page.frame << PAGE_SHIFT == page.address - REGIONS_START - real[0] * GIB

    vmalloc = next((index for index in real if not is_linear(index)), real[0])
    vmemmap = vmalloc + VMALLOC_SIZE // GIB
    parts = {
        "direct_map": [index for index in real if index < vmalloc],
        "vmalloc": [index for index in real if vmalloc <= index < vmemmap],
        "vmemmap": [index for index in real if index >= vmemmap],
    }
    if not all(parts.values()):
        raise _foreign("vmalloc range and vmemmap")
    return {
        name: Range(
            REGIONS_START, REGIONS_END, PUD, part, range(-part[0], len(rows) * ENTRIES - part[-1]), REGION_PLACES
        )
        for name, part in parts.items()
    }


@dataclass(frozen=True)
class KernelMappings:
    ranges: dict[str, Range]
    # The frames that can be executed in the image's range, dummies included, and the real ones in the modules' range.
    image_code: list[int]
    module_code: list[int]

    @classmethod
    def find(cls, tables: PageTables, root: int) -> Self:
        image, image_code = _image(tables, root)
        modules, pages = _modules(tables, root)
        ranges = {"image": image, "modules": modules, **_regions(tables, root)}
        module_code = [frame for page in pages if not page.flags & NX for frame in page.frames]
        return cls(ranges, sorted(image_code), module_code)
