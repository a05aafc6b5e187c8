# SPDX-License-Identifier: GPL-2.0-only
"""A relocatable ELF file as objects that refer to each other, so that it can be changed and written again."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from xenveil import XenveilError
from xenveil.elf import CORRUPT, HEADER, SHF_ALLOC, SHT_RELA, SHT_SYMTAB, Elf

ET_REL = 1
SHT_PROGBITS, SHT_STRTAB, SHT_NOBITS = 1, 3, 8
SHF_EXECINSTR, SHF_INFO_LINK = 4, 0x40
SHN_LORESERVE = 0xFF00
STT_FUNC, STT_SECTION = 2, 3
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")


@dataclass(eq=False)
class Section:
    name: str
    type: int = SHT_PROGBITS
    flags: int = 0
    data: bytearray = field(default_factory=bytearray, repr=False)
    alignment: int = 1
    entry_size: int = 0
    info: int = 0
    link: Section | None = None
    relocations: list[Relocation] = field(default_factory=list, repr=False)
    # The size of a section without contents, such as .bss.
    size: int = 0

    @property
    def is_loaded(self) -> bool:
        return bool(self.flags & SHF_ALLOC)

    @property
    def is_code(self) -> bool:
        return bool(self.flags & SHF_EXECINSTR)


@dataclass(eq=False)
class Symbol:
    name: str
    info: int
    other: int
    section: Section | None
    # For a symbol without a section, this index says whether it is undefined, absolute or common.
    special: int
    value: int
    size: int

    @property
    def type(self) -> int:
        return self.info & 15

    @property
    def is_local(self) -> bool:
        return not self.info >> 4


@dataclass(eq=False)
class Relocation:
    offset: int
    type: int
    symbol: Symbol
    addend: int


class _Strings(bytearray):
    def add(self, text: str) -> int:
        if not self:
            self.append(0)
        if not text:
            return 0
        self.extend(text.encode("latin-1") + b"\0")
        return len(self) - len(text) - 1


class Relocatable:
    def __init__(self, data: bytes):
        elf = Elf(data)
        self._header = HEADER.unpack_from(data)
        if self._header[1] != ET_REL:
            raise XenveilError("the file is no kernel module; name a .ko file")
        try:
            self._read(elf, data)
        except (KeyError, IndexError):
            raise XenveilError(CORRUPT) from None

    def _read(self, elf: Elf, data: bytes) -> None:
        sections = {}
        for index, each in enumerate(elf.sections):
            if index and each.type not in (SHT_RELA, SHT_SYMTAB, SHT_STRTAB):
                entry_size = SECTION_HEADER.unpack_from(data, self._header[6] + index * SECTION_HEADER.size)[-1]
                sections[index] = section = Section(each.name, each.type, each.flags, size=each.size)
                section.alignment, section.entry_size = each.alignment, entry_size
                if each.type != SHT_NOBITS:
                    section.data = bytearray(data[each.offset : each.offset + each.size])
        self.sections = list(sections.values())
        self.symbols = [
            Symbol(elf.symbol_name(each), each.info, each.other, sections.get(each.section), each.section, *each[4:])
            for each in elf.symbols
        ]
        for index, each in enumerate(elf.sections):
            if each.type == SHT_RELA:
                sections[each.info].relocations += (
                    Relocation(offset, kind, self.symbols[symbol], addend)
                    for offset, kind, symbol, addend in elf.relocations(each)
                )
            elif index in sections:
                sections[index].link = sections.get(each.link)

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def remove(self, section: Section) -> None:
        self.sections.remove(section)
        self.symbols = [symbol for symbol in self.symbols if symbol.section is not section]

    def pack(self) -> bytes:
        ordered = sorted(self.symbols, key=lambda symbol: not symbol.is_local)
        names = Section(".strtab", SHT_STRTAB, data=(strings := _Strings()))
        table = Section(".symtab", SHT_SYMTAB, alignment=8, entry_size=SYMBOL.size, link=names)
        table.info = sum(symbol.is_local for symbol in ordered)

        sections = [Section("", 0, alignment=0)]
        numbers = {symbol: number for number, symbol in enumerate(ordered)}
        for section in self.sections:
            sections.append(section)
            if section.relocations:
                rows = (RELOCATION.pack(r.offset, r.type, numbers[r.symbol], r.addend) for r in section.relocations)
                rela = Section(f".rela{section.name}", SHT_RELA, SHF_INFO_LINK, bytearray().join(rows), 8)
                rela.entry_size, rela.info, rela.link = RELOCATION.size, len(sections) - 1, table
                sections.append(rela)
        sections += table, names, Section(".shstrtab", SHT_STRTAB, data=(section_names := _Strings()))
        if len(sections) >= SHN_LORESERVE:
            raise XenveilError(f"the module has {len(sections)} sections; Linux loads at most {SHN_LORESERVE - 1}")

        indexes: dict[Section | None, int] = {section: index for index, section in enumerate(sections)}
        for each in ordered:
            where = indexes[each.section] if each.section else each.special
            table.data += SYMBOL.pack(strings.add(each.name), each.info, each.other, where, each.value, each.size)

        body, headers = bytearray(HEADER.size), bytearray(SECTION_HEADER.size)
        for section, name in [(section, section_names.add(section.name)) for section in sections[1:]]:
            body += bytes(-len(body) % max(section.alignment, 1))
            size = section.size if section.type == SHT_NOBITS else len(section.data)
            place = 0, len(body), size, indexes.get(section.link, 0), section.info
            headers += SECTION_HEADER.pack(
                name, section.type, section.flags, *place, section.alignment, section.entry_size
            )
            body += section.data
        body += bytes(-len(body) % 8)
        HEADER.pack_into(body, 0, *self._header[:6], len(body), *self._header[7:12], len(sections), len(sections) - 1)
        return bytes(body + headers)
