# SPDX-License-Identifier: MIT
"""A guest's last words, from the page that its console shares with dom0.

Reading the page consumes nothing that 'xl console' or the log would get, and the mapping outlives the guest.
"""

import ctypes
import mmap
import struct

from .domains import Domain
from .libraries import open_control, open_foreign_memory
from .xenstore import store

# These offsets and sizes are those of struct xencons_interface. The tests hold them against Xen's header.
OUT, OUT_SIZE, OUT_PRODUCED = 1024, 2048, 3084
HVM_PARAM_CONSOLE_PFN = 17
ONE_PAGE = ctypes.c_size_t(1)


def lines_of(page: bytes) -> list[str]:
    """Returns the lines in a console's page, every byte of which is untrusted.

    Once the ring has gone round, its oldest line lacks its start and is left out.
    """
    (produced,) = struct.unpack_from("<I", page, OUT_PRODUCED)
    ring, at = page[OUT : OUT + OUT_SIZE], produced % OUT_SIZE
    text = ring[:at] if produced < OUT_SIZE else (ring[at:] + ring[:at]).partition(b"\n")[2]
    return [line.strip() for line in text.decode(errors="replace").split("\n") if line.strip()]


def _frame(guest: Domain) -> int:
    """Xen knows the frame earlier than xenstore does, except for a PV guest."""
    library, handle = open_control()
    frame = ctypes.c_uint64()
    if not library.xc_hvm_param_get(handle, guest.id, HVM_PARAM_CONSOLE_PFN, ctypes.byref(frame)):
        return frame.value
    said = store().read(f"/local/domain/{guest.id}/console/ring-ref") or ""
    return int(said) if said.isdecimal() else 0


class ConsoleRing:
    """A mapping of the console's page. Xen cannot free a dead domain until the mapping is closed."""

    def __init__(self, guest: Domain):
        library, handle = open_foreign_memory()
        self._address: int | None = None
        if frame := _frame(guest):
            frames = (ctypes.c_uint64 * 1)(frame)
            self._address = library.xenforeignmemory_map(handle, guest.id, mmap.PROT_READ, ONE_PAGE, frames, None)

    def lines(self) -> list[str]:
        return lines_of(ctypes.string_at(self._address, mmap.PAGESIZE)) if self._address else []

    def close(self) -> None:
        if self._address:
            library, handle = open_foreign_memory()
            library.xenforeignmemory_unmap(handle, ctypes.c_void_p(self._address), ONE_PAGE)
            self._address = None
