# SPDX-License-Identifier: MIT
"""What a guest's CPUs and page tables show at one moment."""

import struct
from collections.abc import Sequence
from functools import cached_property

from .. import UntestableError
from ..xen.guest_state import PAGE, Cpu
from . import aliases, leaks, ranges
from .leaks import Leak
from .page_tables import ENTRIES, PMD, PRESENT, PUD, TOP, PageTables, Reader, frame_of, index_at, size_at
from .shapes import ABSENT

EFER_LONG_MODE = 1 << 10
CR0_WP = 1 << 16
CR4_FIVE_LEVELS = 1 << 12
CR4_SMEP = 1 << 20


def _roots(read: Reader, cr3: int) -> tuple[int, int | None]:
    """Returns the frames of the kernel's root table and of user mode's, which is None without PTI.

    PTI puts user mode's root right behind the kernel's. Such a pair shares its entry for the CPU entry area, and
    differs in its entry for the image.
    """
    kernel, user = frame_of(cr3) & ~1, frame_of(cr3) | 1
    first, second = (struct.unpack(f"<{ENTRIES}Q", page or bytes(8 * ENTRIES)) for page in read([kernel, user]))
    area, image = index_at(ranges.REGIONS_END, TOP), index_at(ranges.IMAGE_START, TOP)
    shared = first[area] & second[area] & PRESENT and frame_of(first[area]) == frame_of(second[area])
    return (kernel, user) if shared and frame_of(first[image]) != frame_of(second[image]) else (frame_of(cr3), None)


class Survey:
    """Only the constructor reads the guest's memory, so the guest need be paused only while that runs."""

    def __init__(self, cpus: Sequence[Cpu], read: Reader) -> None:
        self.has_wp_and_smep = all(cpu.cr0 & CR0_WP and cpu.cr4 & CR4_SMEP for cpu in cpus)
        self._cpus = [cpu for cpu in cpus if cpu.msr_efer & EFER_LONG_MODE]
        if not self._cpus:
            raise UntestableError("it runs no 64-bit kernel; wait until it has booted")
        if self._cpus[0].cr4 & CR4_FIVE_LEVELS:
            raise UntestableError("it has five levels of page tables; boot it with no5lvl")
        self.root, self.user_root = _roots(read, self._cpus[0].cr3)
        self.tables = PageTables(read, [self.root] if self.user_root is None else [self.root, self.user_root])
        self._idts = [self._idt(read, base) for base in {cpu.idtr_base for cpu in self._cpus}]

    def _idt(self, read: Reader, base: int) -> bytes:
        """Reads an IDT, which is as long as a page but need not be aligned.

        The result is short if a part is unmapped.
        """
        frames = (self.tables.translate(self.root, address) for address in range(base - base % PAGE, base + PAGE, PAGE))
        pages = read([frame for frame in frames if frame is not None])
        return b"".join(filter(None, pages))[base % PAGE :][:PAGE]

    @cached_property
    def kernel(self) -> ranges.KernelMappings:
        return ranges.KernelMappings.find(self.tables, self.root)

    @cached_property
    def leaks(self) -> dict[str, Leak]:
        return leaks.measure(self.tables, self.root, self.user_root, self.kernel.ranges)

    def aliases(self, vmalloc: int) -> set[tuple[int, int]]:
        return aliases.find(self.tables, self.root, vmalloc)

    def entry_addresses(self) -> dict[str, set[int]]:
        """Returns the addresses that the CPU jumps to or reads when it leaves user mode, grouped by what holds them."""
        if any(len(idt) < PAGE for idt in self._idts):
            raise UntestableError("one of its CPUs has no IDT that can be read; audit again once they have all started")
        gates = (gate for idt in self._idts for gate in struct.iter_unpack("<HxxxBHIxxxx", idt))
        return {
            "the IDT's gates": {low | middle << 16 | high << 32 for low, kind, middle, high in gates if kind & 0x80},
            "the system-call MSRs": {
                each
                for cpu in self._cpus
                for each in (cpu.msr_lstar, cpu.msr_cstar, cpu.sysenter_eip, cpu.sysenter_esp)
            },
            "the descriptor tables": {
                each for cpu in self._cpus for each in (cpu.idtr_base, cpu.gdtr_base, cpu.tr_base)
            },
        }

    def shows_pages(self) -> bool:
        """Whether user mode can find anything at all in the randomized ranges."""
        spans = (ranges.IMAGE_START, ranges.MODULES_END, PMD), (ranges.REGIONS_START, ranges.REGIONS_END, PUD)
        return any(
            "".join(shapes.rows(start, end, level))[: (end - start) // size_at(level)].strip(ABSENT)
            for shapes in leaks.views(self.tables, self.root, self.user_root, "presence")
            for start, end, level in spans
        )

    def has_dummies(self) -> bool:
        """Whether every 2 MiB of the image's range and of the modules' range has a page, as with FLARE."""
        real = self.kernel.ranges["image"].real
        slots = range(ranges.IMAGE_START, ranges.MODULES_END, ranges.SLOT)
        entries = [any(self.tables.pages(self.root, slot)) for slot in slots]
        # The dummies repeat the holes that PTI makes in the image.
        period = [entries[real[0] + (slot - real[0]) % len(real)] for slot in range(ENTRIES)]
        return entries[:ENTRIES] == period and all(entries[ENTRIES:])
