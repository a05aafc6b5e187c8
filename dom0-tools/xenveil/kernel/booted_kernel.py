# SPDX-License-Identifier: MIT
"""A kernel's symbols as one boot had them. A size is the distance to the next symbol, so a shuffle changes some."""

from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .. import XenveilError
from ..elf import KERNEL_MAP
from . import kernel_file
from .kallsyms import Kallsyms, Symbol
from .shuffle import EVERYTHING, Shuffle, Stretch

# A real kernel has a symbol in nearly every unit, and a few dozen functions of one name at most.
MAX_EMPTY_UNITS = 64
MAX_NAMESAKES = 1000
# Without CONFIG_KALLSYMS_ALL the data behind these symbols has none of its own, and must not be named after them.
ENDS = ("_etext", "_einittext")


class Place(NamedTuple):
    function: str
    offset: int
    size: int
    # The place's address in vmlinux, before any shuffle or move.
    linked: int
    is_code: bool


class Build:
    """A kernel file that the guest has booted, and its symbols as they were linked."""

    def __init__(self, path: Path, build_id: str):
        self.path = path
        self.kernel = kernel_file.read(path).kernel
        if self.kernel.build_id != build_id:
            raise XenveilError(f"{str(path)!r} is not the kernel that the guest booted")
        self.base = KERNEL_MAP + self.kernel.start
        self.symbols = Kallsyms(self.kernel.load(0), self.base)


class BootedKernel:
    """A build with one boot's layout.

    The seed is empty if that boot's functions were not shuffled, and a position counts from the start of the image as
    it ran.
    """

    def __init__(self, build: Build, virtual_offset: int, seed: bytes):
        self.build = build
        self._seed = seed
        self._start = build.base + virtual_offset
        self._by_size: dict[str, dict[int | None, list[int]]] = {}

    @cached_property
    def _shuffle(self) -> Shuffle | None:
        return Shuffle(self.build.kernel.plan(), self._seed) if self._seed else None

    def _stretch(self, position: int) -> Stretch:
        return self._shuffle.stretch(position) if self._shuffle else EVERYTHING

    def _at_or_before(self, position: int) -> tuple[int, Symbol] | None:
        for _ in range(MAX_EMPTY_UNITS):
            stretch = self._stretch(position)
            origin = self.build.base - stretch.move
            symbol = self.build.symbols.at_or_before(origin + position)
            if symbol and symbol.address - origin >= stretch.start:
                return symbol.address - origin, symbol
            position = stretch.start - 1
        return None

    def _size(self, start: int) -> int | None:
        position = start + 1
        for _ in range(MAX_EMPTY_UNITS):
            stretch = self._stretch(position)
            origin = self.build.base - stretch.move
            following = self.build.symbols.address_after(origin + position - 1)
            if following and following - origin < stretch.end:
                return following - origin - start
            position = stretch.end
        return None

    def count_held(self, ascending: list[int]) -> int:
        return bisect_left(ascending, self._start + self.build.kernel.size) - bisect_left(ascending, self._start)

    def addresses(self, function: str, size: int) -> list[int]:
        """Returns the address, in this boot, of every function that has this name and this size."""
        if not (namesakes := self.build.symbols.addresses(function)):
            return []
        if function not in self._by_size:
            self._by_size[function] = defaultdict(list)
            for linked in dict.fromkeys(namesakes[:MAX_NAMESAKES]):
                position = linked - self.build.base
                position = self._shuffle.shuffled(position) if self._shuffle else position
                self._by_size[function][self._size(position)].append(self._start + position)
        return self._by_size[function].get(size, [])

    def place(self, address: int) -> Place | None:
        """Returns the function, offset and size that the running kernel would print for the address."""
        position = address - self._start
        if not self.count_held([address]) or not (found := self._at_or_before(position)):
            return None
        start, symbol = found
        if not (size := self._size(start)) or (symbol.name in ENDS and position > start):
            return None
        linked = self.build.base + position - self._stretch(position).move
        return Place(symbol.name, position - start, size, linked, symbol.is_code)
