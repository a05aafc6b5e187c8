# SPDX-License-Identifier: GPL-2.0-only
"""A linked kernel, its units (the functions that can be shuffled), and every reference to or from a unit.

References come from the objects that were linked, and ld's map says where their sections went. The relocations in
vmlinux would not do: they cannot tell the end of one unit from the start of the next.
"""

import re
import struct
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from xenveil import elf
from xenveil.elf import KERNEL_MAP, Elf, Section

REGION = ".text.shuffled"
UNIT_ALIGN = 16
# Code that asks for this much alignment, as zstd's loops do, does so only for speed.
CACHE_LINE = 64
# sorttable has reordered these, so the objects no longer say where their rows are.
SORTED_SECTIONS = ("__ex_table", ".orc_unwind_ip", "__mcount_loc")
IS_RELATIVE = {
    elf.R_X86_64_PC32: True,
    elf.R_X86_64_PLT32: True,
    elf.R_X86_64_32: False,
    elf.R_X86_64_32S: False,
    elf.R_X86_64_64: False,
}
INPUT_SECTION = re.compile(r"^ (\S+)\s+0x([0-9a-f]+) +0x([0-9a-f]+) (\S+\.o)$", re.M)


class PlanError(Exception):
    """The kernel has something that a shuffle would break."""


class Input(NamedTuple):
    """A section of an object, where the linker put it."""

    address: int
    size: int
    file: str
    name: str


class Ref(NamedTuple):
    position: int
    unit: int
    relative: bool


def read_map(path: Path) -> list[Input]:
    placed = path.read_text().partition("\nLinker script and memory map\n")[2]
    return [Input(int(at, 16), int(size, 16), file, name) for name, at, size, file in INPUT_SECTION.findall(placed)]


class Link:
    def __init__(self, vmlinux: Path, link_map: Path):
        self.elf = Elf(vmlinux.read_bytes())
        self.symbols = {self.elf.symbol_name(s): s.value for s in self.elf.symbols if not s.is_local}
        region = self.elf.section(REGION)
        if not region:
            raise PlanError(f"{vmlinux} has no {REGION} section")
        self.start, self.end = region.address, region.address + region.size

        inputs = read_map(link_map)
        self.units = sorted(each for each in inputs if each.size and self.start <= each.address < self.end)
        self.bounds = [unit.address for unit in self.units] + [self.end]
        self.fixed = len(self.units)
        if self.bounds[0] != self.start or any(bound % UNIT_ALIGN for bound in self.bounds):
            raise PlanError(f"{link_map} does not describe {REGION}: link again")
        for unit, following in zip(self.units, self.bounds[1:], strict=True):
            if not 0 <= following - unit.address - unit.size < UNIT_ALIGN:
                raise PlanError(f"{link_map} does not say what follows {unit.name} of {unit.file}")

        self.refs: list[Ref] = []
        # orc_ends counts, by address, ORC's rows that mark the end of a section. fixup_units has the unit of each
        # address in the exception table.
        self.orc_ends: Counter[int] = Counter()
        self.fixup_units: dict[int, int] = {}
        by_file = defaultdict(list)
        for each in inputs:
            by_file[each.file].append(each)
        for file, sections in by_file.items():
            self._read_object(link_map.parent / file, sections)

    def unit_at(self, address: int) -> int:
        return bisect_right(self.bounds, address) - 1 if self.start <= address < self.end else self.fixed

    def position(self, address: int) -> int:
        segment = self.elf.segment_at(address)
        return segment.physical + address - segment.address - self.elf.loads[0].physical

    def _read_object(self, path: Path, inputs: list[Input]) -> None:
        obj = Elf(path.read_bytes())
        by_name = {each.name: each for each in inputs}
        repeated = {a for a, b in pairwise(sorted(each.name for each in inputs)) if a == b}
        placed: dict[int, Input] = {}
        for index, section in enumerate(obj.sections):
            if section.flags & elf.SHF_ALLOC and section.name in by_name:
                if section.name in repeated:
                    raise PlanError(f"{path} has several sections named {section.name}")
                placed[index] = by_name[section.name]
        units = {i: self.unit_at(each.address) for i, each in placed.items() if self._is_unit(each)}
        for index in units:
            if obj.sections[index].alignment > CACHE_LINE:
                raise PlanError(f"{placed[index].name} of {path} must be aligned to more than {CACHE_LINE} bytes")

        targets = [self._resolve(obj, symbol, placed, units) for symbol in obj.symbols]
        for section in obj.sections:
            if section.type == elf.SHT_RELA and section.info in placed:
                source = placed[section.info]
                if source.name in SORTED_SECTIONS:
                    self._note_sorted(obj, section, source, targets, placed)
                else:
                    self._add_refs(obj, section, source, units.get(section.info, self.fixed), targets)

    def _is_unit(self, section: Input) -> bool:
        return self.start <= section.address <= self.end and bool(re.match(r"\.text\.\w", section.name))

    def _resolve(
        self, obj: Elf, symbol: elf.Symbol, placed: dict[int, Input], units: dict[int, int]
    ) -> tuple[int, int | None]:
        """Returns a symbol's address and its unit. The unit is None if the symbol is in an empty function."""
        home = placed.get(symbol.section)
        if home and symbol.section in units and symbol.value >= home.size:
            name = obj.symbol_name(symbol)
            if name and not name.startswith(".L"):
                raise PlanError(f"{name} is at the very end of {home.name} of {home.file}, so kallsyms would lose it")
        if not symbol.is_local:
            address = self.symbols.get(obj.symbol_name(symbol), 0)
            return address, self.unit_at(address)
        if home and symbol.section in units:
            return home.address + symbol.value, units[symbol.section] if home.size else None
        return (home.address if home else 0) + symbol.value, self.fixed

    def _note_sorted(
        self, obj: Elf, rela: Section, source: Input, targets: list[tuple[int, int | None]], placed: dict[int, Input]
    ) -> None:
        for _, _, symbol, addend in obj.relocations(rela):
            address, unit = targets[symbol]
            if source.name == "__ex_table" and unit is not None:
                if self.fixup_units.setdefault(address + addend, unit) != unit:
                    raise PlanError(f"the exception table of {source.file} points at the end of a function")
            elif source.name == ".orc_unwind_ip":
                home = placed.get(obj.symbols[symbol].section)
                if home and home.size and address + addend == home.address + home.size:
                    self.orc_ends[address + addend] += 1

    def _add_refs(
        self, obj: Elf, rela: Section, source: Input, own: int, targets: list[tuple[int, int | None]]
    ) -> None:
        fixed, data = self.fixed, self.elf.data
        for offset, kind, symbol, addend in obj.relocations(rela):
            address, unit = targets[symbol]
            relative = IS_RELATIVE.get(kind)
            if unit == own == fixed or kind == elf.R_X86_64_NONE:
                continue
            where = f"{source.name}+{offset:#x} of {source.file}"
            if relative is None:
                raise PlanError(f"the relocation at {where} has type {kind}, which the loader cannot repair")
            if unit is None:
                raise PlanError(f"{where} refers to an empty function")
            if unit == (own if relative else fixed):
                continue

            field = source.address + offset
            expected = address + addend - (field if relative else 0)
            if unit != fixed:
                if struct.unpack_from("<I", data, self.elf.offset_of(field))[0] != expected & 0xFFFFFFFF:
                    raise PlanError(f"{where} does not hold what its relocation says")
                # The loader changes only the low 32 bits of a value, so a move must never carry into the rest.
                if kind == elf.R_X86_64_64 and not 0 < expected - KERNEL_MAP < 1 << 30:
                    raise PlanError(f"{where} holds a 64-bit value that is derived from a function's address")
            self.refs.append(Ref(self.position(field), unit, relative))
