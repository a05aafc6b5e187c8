# SPDX-License-Identifier: MIT
"""Reads x86-64 ELF files. pyelftools would take minutes over a kernel's million relocations."""

import mmap
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from . import XenveilError

KERNEL_MAP = 0xFFFFFFFF80000000

MAGIC = b"\x7fELF\x02\x01"
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SECTION = struct.Struct("<IIQQQQIIQ8x")
PT_LOAD, PT_NOTE = 1, 4
SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_NOTE = 2, 3, 4, 7
SHF_ALLOC = 2
R_X86_64_NONE, R_X86_64_64, R_X86_64_PC32, R_X86_64_PLT32, R_X86_64_32, R_X86_64_32S = 0, 1, 2, 4, 10, 11
NT_GNU_BUILD_ID = 3
MAX_NAME = 1024
MAX_NOTES = 64 << 10
CORRUPT = "the ELF file is truncated or corrupt; copy or install it again"


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    memory_size: int
    alignment: int


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def is_local(self) -> bool:
        return not self.info >> 4


class Note(NamedTuple):
    name: bytes
    type: int
    body: bytes = b""

    def pack(self) -> bytes:
        parts = self.name + b"\0", self.body
        return struct.pack("<III", *map(len, parts), self.type) + b"".join(p + bytes(-len(p) % 4) for p in parts)


class Elf:
    def __init__(self, data: bytes | bytearray | mmap.mmap):
        self.data = data
        if data[: len(MAGIC)] != MAGIC:
            raise XenveilError("the file is not a 64-bit ELF file; use an x86-64 one")
        (header,) = self._table(HEADER.format, 0, HEADER.size)
        self.entry, phoff, self._shoff = header[4:7]
        self._shnum, self._shstrndx = header[12:]
        self.end: int = self._shoff + SECTION.size * self._shnum
        self.segments = [Segment(*row) for row in self._table(SEGMENT.format, phoff, header[10] * SEGMENT.size)]
        self.loads = [segment for segment in self.segments if segment.type == PT_LOAD]

    def _table(self, row: str, offset: int, size: int) -> Iterator[tuple[Any, ...]]:
        if offset + size > len(self.data) or size % struct.calcsize(row):
            raise XenveilError(CORRUPT)
        return struct.iter_unpack(row, self.data[offset : offset + size])

    def _string(self, at: int) -> str:
        at = min(at, len(self.data))
        return self.data[at : max(at, self.data.find(b"\0", at, at + MAX_NAME))].decode("latin-1")

    @cached_property
    def sections(self) -> list[Section]:
        rows = list(self._table(SECTION.format, self._shoff, SECTION.size * self._shnum))
        names = rows[self._shstrndx][4] if self._shstrndx < len(rows) else len(self.data)
        return [Section(self._string(names + row[0]), *row[1:]) for row in rows]

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    @cached_property
    def _symtab(self) -> Section:
        for section in self.sections:
            if section.type == SHT_SYMTAB and section.link < len(self.sections):
                return section
        return Section("", SHT_SYMTAB, 0, 0, 0, 0, 0, 0, 0)

    @cached_property
    def symbols(self) -> list[Symbol]:
        return list(map(Symbol._make, self._table("<IBBHQQ", self._symtab.offset, self._symtab.size)))

    def symbol_name(self, symbol: Symbol) -> str:
        return self._string(self.sections[self._symtab.link].offset + symbol.name)

    def relocations(self, section: Section) -> Iterator[tuple[int, int, int, int]]:
        """Yields the offset, type, symbol number and addend of each relocation in a section."""
        return self._table("<QIIq", section.offset, section.size)

    def notes(self) -> Iterator[Note]:
        for segment in self.segments:
            data = self.data[segment.offset : segment.offset + min(segment.file_size, MAX_NOTES)]
            at = 0
            while segment.type == PT_NOTE and at + 12 <= len(data):
                name_size, size, kind = struct.unpack_from("<III", data, at)
                body = at + 12 + name_size + -name_size % 4
                name = data[at + 12 : at + 12 + name_size].removesuffix(b"\0")
                yield Note(bytes(name), kind, bytes(data[body : body + size]))
                at = body + size + -size % 4

    def build_id(self) -> str:
        return next((note.body.hex() for note in self.notes() if note[:2] == (b"GNU", NT_GNU_BUILD_ID)), "")

    def segment_at(self, address: int) -> Segment:
        for segment in self.loads:
            if 0 <= address - segment.address < segment.file_size:
                return segment
        raise XenveilError(CORRUPT)

    def offset_of(self, address: int) -> int:
        segment = self.segment_at(address)
        return segment.offset + address - segment.address
