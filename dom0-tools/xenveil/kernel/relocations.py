# SPDX-License-Identifier: MIT
"""The three lists of relocations that follow the ELF file in a payload."""

from array import array
from collections.abc import Iterable

from .. import XenveilError, elf
from ..elf import KERNEL_MAP, Elf
from . import loader

MAX_ELF_RELOCATIONS = 2_000_000
MAX_ELF_SYMBOLS = 500_000
# A section of code with at least this many bytes is sure to have a relocation.
SURELY_RELOCATED = 1024


def pack(lists: Iterable[Iterable[int]]) -> bytes:
    return b"".join(array("I", [0, *sorted(entries)]).tobytes() for entries in lists)


def from_sections(vmlinux: Elf) -> bytes:
    """Makes the lists from the sections that --emit-relocs left in a vmlinux. The result is empty if it has none."""
    sections = vmlinux.sections
    tables = [
        (rela, sections[rela.info])
        for rela in sections
        if rela.type == elf.SHT_RELA and rela.info < len(sections) and sections[rela.info].flags & elf.SHF_ALLOC
    ]
    if not tables:
        return b""
    symbols = sum(section.size for section in sections if section.type == elf.SHT_SYMTAB)
    if sum(rela.size for rela, _ in tables) > 24 * MAX_ELF_RELOCATIONS or symbols > 24 * MAX_ELF_SYMBOLS:
        raise XenveilError("the vmlinux has over 2 million relocations or 500,000 symbols; use its bzImage")

    # Per-CPU variables are numbered from zero, and stay so. All else in the kernel's window moves.
    moves = [symbol.value >= KERNEL_MAP for symbol in vmlinux.symbols]
    is_per_cpu = [0 < symbol.section < 0xFF00 and symbol.value < KERNEL_MAP for symbol in vmlinux.symbols]
    wide, inverse, narrow = lists = list[int](), list[int](), list[int]()
    for rela, section in tables:
        if section.type == elf.SHT_NOTE or not rela.size:
            continue
        segment = vmlinux.segment_at(section.address)
        to_entry = KERNEL_MAP + segment.physical - segment.address
        for offset, kind, symbol, _ in vmlinux.relocations(rela):
            if symbol >= len(moves):
                raise loader.error("BAD_RELOCATIONS")
            if kind in (elf.R_X86_64_PC32, elf.R_X86_64_PLT32) and is_per_cpu[symbol]:
                inverse.append((offset + to_entry) & 0xFFFFFFFF)
            elif kind in (elf.R_X86_64_64, elf.R_X86_64_32, elf.R_X86_64_32S) and moves[symbol]:
                (wide if kind == elf.R_X86_64_64 else narrow).append((offset + to_entry) & 0xFFFFFFFF)
    return pack(lists)


def check_complete(kernel: loader.LoadableKernel) -> None:
    """Refuses lists that are cut short.

    A file outside a bzImage does not say how long its lists are, but the last list must reach the kernel's last code.
    """
    vmlinux, entries = Elf(kernel.payload), kernel.relocations()[-1]
    for name in ".init.text", ".exit.text":
        section = vmlinux.section(name)
        if entries and section and section.size >= SURELY_RELOCATED and entries[-1] < section.address & 0xFFFFFFFF:
            raise loader.error("BAD_RELOCATIONS")
