# SPDX-License-Identifier: MIT
"""A guest's registers and memory, as Xen shows them to dom0. Every bit of them is untrusted."""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .. import UntestableError, XenveilError
from .libraries import open_control, open_foreign_memory

PAGE = 4096
BATCH = 512
MAX_VCPUS = 128

# These describe struct hvm_hw_cpu. The tests hold them against Xen's header.
CPU_RECORD = 2
CPU_SIZE = 1032
CPU_FIELDS = {
    "cr0": 656,
    "cr3": 672,
    "cr4": 680,
    "tr_base": 856,
    "idtr_base": 872,
    "gdtr_base": 880,
    "sysenter_esp": 928,
    "sysenter_eip": 936,
    "msr_lstar": 960,
    "msr_cstar": 976,
    "msr_efer": 992,
}


@dataclass(frozen=True)
class Cpu:
    cr0: int
    cr3: int
    cr4: int
    tr_base: int
    idtr_base: int
    gdtr_base: int
    sysenter_esp: int
    sysenter_eip: int
    msr_lstar: int
    msr_cstar: int
    msr_efer: int


class GuestState:
    def __init__(self, domid: int) -> None:
        self._domid = domid
        self._control, self._xc = open_control()
        self._foreign, self._memory = open_foreign_memory()

    def _failure(self, action: str) -> XenveilError:
        reason = os.strerror(ctypes.get_errno())
        return XenveilError(f"Xen refused to {action} domain {self._domid} ({reason}): check that it still runs")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Xen counts pauses, so a guest that the operator has paused stays so."""
        if self._control.xc_domain_pause(self._xc, self._domid):
            raise self._failure("pause")
        try:
            yield
        finally:
            self._control.xc_domain_unpause(self._xc, self._domid)

    def cpus(self) -> list[Cpu]:
        """Returns the registers of each virtual CPU that is online."""
        found, record = [], ctypes.create_string_buffer(CPU_SIZE)
        for vcpu in range(MAX_VCPUS):
            if not self._control.xc_domain_hvm_getcontext_partial(
                self._xc, self._domid, CPU_RECORD, vcpu, record, CPU_SIZE
            ):
                found.append(Cpu(**{name: struct.unpack_from("<Q", record, at)[0] for name, at in CPU_FIELDS.items()}))
            elif ctypes.get_errno() == errno.EINVAL and not vcpu:
                raise UntestableError('a PV guest has no page tables of its own; use type = "pvh"')
            elif ctypes.get_errno() == errno.ENOENT:
                break
            elif ctypes.get_errno() not in (errno.ENODATA, errno.EINVAL):
                raise self._failure("show the registers of")
        return found

    def is_populated(self) -> bool:
        """Whether Xen has memory for every frame that the guest has not ballooned out."""
        total, cache, entries = (ctypes.c_uint64() for _ in range(3))
        if self._control.xc_domain_get_pod_target(self._xc, self._domid, *map(ctypes.byref, (total, cache, entries))):
            raise self._failure("count the memory of")
        return entries.value <= cache.value

    def read(self, frames: Sequence[int]) -> Iterator[bytes | None]:
        """Yields each frame's contents, or None for a frame that is not the guest's RAM."""
        for first in range(0, len(frames), BATCH):
            batch = frames[first : first + BATCH]
            count, errors = ctypes.c_size_t(len(batch)), (ctypes.c_int * len(batch))()
            address = self._foreign.xenforeignmemory_map(
                self._memory, self._domid, mmap.PROT_READ, count, (ctypes.c_uint64 * len(batch))(*batch), errors
            )
            if not address:
                raise self._failure("map the memory of")
            pages = [None if error else ctypes.string_at(address + i * PAGE, PAGE) for i, error in enumerate(errors)]
            self._foreign.xenforeignmemory_unmap(self._memory, ctypes.c_void_p(address), count)
            yield from pages
