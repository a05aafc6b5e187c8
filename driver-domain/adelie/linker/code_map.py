# SPDX-License-Identifier: GPL-2.0-only
"""Which code of a module moves, and what each relocation in it is for."""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from constants import DEFINED
from relocatable import STT_FUNC, Relocatable, Relocation, Section, Symbol
from xenveil.elf import R_X86_64_32S, R_X86_64_NONE, R_X86_64_PC32, R_X86_64_PLT32

FIXED_TEXT = DEFINED["FIXED_TEXT"]
STUBS = DEFINED["STUBS_SECTION"]
PARAVIRT_SLOTS = DEFINED["PARAVIRT_SECTION"]
TRAMPOLINES = ".static_call.text"
REPLACEMENTS = ".altinstr_replacement"
# This section holds tests of CPU features, which the kernel patches out before a module runs.
DEAD_CODE = ".altinstr_aux"
# A branch to one of these is a placeholder, which the kernel replaces when it loads the module.
PLACEHOLDERS = ("__x86_return_thunk", "BUG_func")
INDIRECT_THUNK = "__x86_indirect_thunk_"
ALTERNATIVE_SIZE = 14

# The tables that point into code, with the size of a row. They need no wrappers, since the kernel only looks home
# addresses up in them.
CODE_TABLES = {
    ".altinstructions": ALTERNATIVE_SIZE,
    ".call_sites": 4,
    ".orc_unwind_ip": 4,
    ".retpoline_sites": 4,
    ".return_sites": 4,
    ".smp_locks": 4,
    ".static_call_sites": 8,
    "__bug_table": 0,
    "__ex_table": 12,
    "__jump_table": 16,
    "__mcount_loc": 8,
    "__patchable_function_entries": 8,
}


class Place(NamedTuple):
    section: Section
    offset: int

    def plus(self, distance: int) -> "Place":
        return Place(self.section, self.offset + distance)


class Use(Enum):
    CALL = auto()
    JUMP = auto()
    PARAVIRT_CALL = auto()
    RELATIVE_OPERAND = auto()
    OWN_ADDRESS = auto()
    ADDRESS = auto()


class Reference(NamedTuple):
    """A relocation, at its site. The target is None if the symbol is outside the module."""

    site: Place
    relocation: Relocation
    use: Use
    target: Place | None


def place_of(relocation: Relocation, bias: int = 0) -> Place | None:
    symbol = relocation.symbol
    return Place(symbol.section, symbol.value + relocation.addend + bias) if symbol.section else None


def _reference(section: Section, relocation: Relocation) -> Reference:
    site = Place(section, relocation.offset)
    before = section.data[max(site.offset - 4, 0) : site.offset]
    if not section.is_code or relocation.type not in (R_X86_64_PC32, R_X86_64_PLT32):
        target = place_of(relocation)
        own = relocation.type == R_X86_64_32S and target == site.plus(-4) and before[1:2] == b"\x8d"
        return Reference(site, relocation, Use.OWN_ADDRESS if own else Use.ADDRESS, target)

    # The bytes before the field tell a branch from a memory operand, whose ModRM byte never equals these opcodes.
    if before.endswith(b"\xe8"):
        use = Use.CALL
    elif before.endswith(b"\xe9") or (before[-2:-1] == b"\x0f" and before[-1] >> 4 == 8):
        use = Use.JUMP
    elif before.endswith(b"\xff\x15"):
        use = Use.PARAVIRT_CALL
    else:
        use = Use.RELATIVE_OPERAND
    return Reference(site, relocation, use, place_of(relocation, 4))


def rows_of(table: Section | None) -> dict[int, list[Relocation]]:
    """Returns the relocations in each row of the table, by the row's offset."""
    rows = defaultdict(list)
    for relocation in sorted(table.relocations if table else (), key=lambda each: each.offset):
        assert table
        rows[relocation.offset - relocation.offset % CODE_TABLES[table.name]].append(relocation)
    return rows


class CodeMap:
    def __init__(self, module: Relocatable):
        self.module = module
        self.functions: dict[Place, Symbol] = {}
        for symbol in module.symbols:
            if symbol.type == STT_FUNC and symbol.section and not symbol.name.startswith("__pfx_"):
                self.functions.setdefault(Place(symbol.section, symbol.value), symbol)

        # An alternative's replacement runs where the original was.
        self._origins: dict[Place, Place] = {}
        table = module.section(".altinstructions")
        for offset, row in rows_of(table).items():
            origin, replacement = map(place_of, row[:2])
            assert table and origin and replacement
            for distance in range(table.data[offset + ALTERNATIVE_SIZE - 1]):
                self._origins[replacement.plus(distance)] = origin

    def moves(self, place: Place | None) -> bool:
        if not place:
            return False
        section = self._origins.get(place, place).section
        return section.is_code and not section.name.startswith((".init", FIXED_TEXT, TRAMPOLINES))

    def references(self) -> Iterator[Reference]:
        for section in self.module.sections:
            if section.is_loaded and section.name not in (*CODE_TABLES, DEAD_CODE):
                found = (_reference(section, each) for each in section.relocations if each.type != R_X86_64_NONE)
                yield from (each for each in found if not each.target or each.target.section.name != DEAD_CODE)

    def name_of(self, place: Place) -> str:
        """Returns the name of the function or object that holds the place, or else that of its section."""
        place = self._origins.get(place, place)
        for symbol in self.module.symbols:
            if symbol.section is place.section and 0 <= place.offset - symbol.value < symbol.size:
                return symbol.name
        return place.section.name

    def target_name(self, reference: Reference) -> str:
        return reference.relocation.symbol.name or (self.name_of(reference.target) if reference.target else "")
