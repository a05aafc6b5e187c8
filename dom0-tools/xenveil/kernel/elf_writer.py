# SPDX-License-Identifier: MIT
"""Writes a loaded kernel out as an ELF file."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import elf
from ..elf import Note

PAGE = 4096


class Load(NamedTuple):
    address: int
    physical: int
    data: bytearray
    alignment: int = PAGE


def write_elf(entry: int, loads: Sequence[Load], notes: Sequence[Note]) -> Iterator[bytes | bytearray]:
    """Yields the pieces of an ELF file that has these segments and notes, and no shuffle plan.

    Its table of sections has the least that binutils accept. The table comes last, since its end marks where a
    payload's relocations start.
    """
    packed_notes = b"".join(note.pack() for note in notes)
    notes_at = elf.HEADER.size + (len(loads) + 1) * elf.SEGMENT.size
    segments = [elf.Segment(elf.PT_NOTE, 4, notes_at, 0, 0, len(packed_notes), len(packed_notes), 4)]
    body: list[bytes | bytearray] = [packed_notes]
    at = notes_at + len(packed_notes)
    for load in loads:
        padding, size = bytes(-at % PAGE), len(load.data)
        at += len(padding)
        segments.insert(-1, elf.Segment(elf.PT_LOAD, 7, at, *load[:2], size, size, load.alignment))
        body += [padding, load.data]
        at += size
    names = b"\0.shstrtab\0" + bytes(5 + -at % 8)
    body += [names, bytes(elf.SECTION.size), elf.SECTION.pack(1, elf.SHT_STRTAB, 0, 0, at, len(names), 0, 0, 1)]
    at += len(names)
    identity = elf.MAGIC + b"\x01"
    sizes = elf.HEADER.size, elf.SEGMENT.size, len(segments), elf.SECTION.size, 2
    yield elf.HEADER.pack(identity, 2, 62, 1, entry, elf.HEADER.size, at, 0, *sizes, 1)
    yield from (elf.SEGMENT.pack(*segment) for segment in segments)
    yield from body
