# SPDX-License-Identifier: MIT
"""Asks Xen about KHide. The tests hold these definitions against hv/khide/public/khide.h."""

import ctypes
import errno
import os
import struct
from typing import NamedTuple

from .. import XenveilError
from .libraries import open_handle

HYPERVISOR_HVM_OP = 34
HVMOP_KHIDE = 0x4B48
VERSION = 1
OP_SIZE = 128
CMD_STATUS = 1
CMD_INTEGRITY = 7
CMD_HOST = 64
CMD_EVENT = 67
CMD_HOST_INTEGRITY = 68
VIRQ = 23
EVENT_KINDS = ("read", "write", "access", "unsealed", "integrity")
EVENT_FORMAT = f"<16sQH6x{2 * len(EVENT_KINDS)}Q"
SHADOW_BYTE = 0x90
STATES = ("off", "waiting", "sealed")
HOST_SUPPORT = ("ready", "no_vmx", "no_hap", "no_exec_only", "no_altp2m", "no_mbec")
STATUS_FIELDS = (
    "state",
    "allowance",
    "memory",
    "hidden_pages",
    "data_bytes",
    "sites",
    "emulated_reads",
    "refused_writes",
    "refused_other",
    "patches",
    "readable_pages",
)
INTEGRITY_FIELDS = ("state", "constant_pages", "refused_fetches", "refused_writes", "refused_registers")


class TakenEvent(NamedTuple):
    domid: int
    uuid: str
    age_seconds: float
    # For each kind, how often it happened, and the address of the first instruction that did it.
    kinds: dict[str, tuple[int, int]]


class NoEventsError(XenveilError):
    def __init__(self) -> None:
        super().__init__(
            "the running Xen tells of no blocked reads and writes; reboot into the installed xenveil's Xen"
        )


class Hypervisor:
    def __init__(self) -> None:
        self._library, self._handle = open_handle("libxencall.so.1", "xencall_open", None, 0)
        self._library.xencall_alloc_buffer.restype = ctypes.c_void_p
        buffer = self._library.xencall_alloc_buffer(self._handle, ctypes.c_size_t(OP_SIZE))
        if not buffer:
            raise XenveilError("dom0 has no memory for a hypercall buffer: free some")
        self._buffer = ctypes.c_void_p(buffer)

    def _error_of(self, command: int, domid: int) -> int:
        request = struct.pack("<HHH", VERSION, command, domid).ljust(OP_SIZE, b"\0")
        ctypes.memmove(self._buffer, request, OP_SIZE)
        failed = self._library.xencall2(self._handle, HYPERVISOR_HVM_OP, ctypes.c_uint64(HVMOP_KHIDE), self._buffer)
        return ctypes.get_errno() if failed else 0

    def _call(self, command: int, domid: int, count: int, absent: tuple[int, ...] = ()) -> tuple[int, ...] | None:
        """Returns the first words of the answer.

        Returns None if Xen has no KHide, if the domain has just gone, or if the error is among those in absent.
        """
        if not (error := self._error_of(command, domid)):
            return struct.unpack_from(f"<{count}Q", ctypes.string_at(self._buffer, OP_SIZE), 8)
        if error in (errno.ENOSYS, errno.ESRCH, *absent):
            return None
        raise XenveilError(
            f"Xen refused to report on KHide ({os.strerror(error)}): "
            "run this in dom0, with the xenveil that came with the running Xen"
        )

    def khide_support(self) -> str:
        answer = self._call(CMD_HOST, 0, 1)
        return "stock_xen" if answer is None else HOST_SUPPORT[answer[0]]

    def integrity_support(self) -> str:
        """Until the host reboots after an upgrade, its Xen may have KHide and not know this question."""
        if answer := self._call(CMD_HOST_INTEGRITY, 0, 1, absent=(errno.EPERM,)):
            return HOST_SUPPORT[answer[0]]
        return "stock_xen" if self.khide_support() == "stock_xen" else "other_version"

    def take_event(self) -> TakenEvent | None:
        if (error := self._error_of(CMD_EVENT, 0)) == errno.ENODATA:
            return None
        if error:
            raise NoEventsError
        handle, age, domid, *words = struct.unpack_from(EVENT_FORMAT, ctypes.string_at(self._buffer, OP_SIZE), 8)
        uuid = "-".join(handle[start:end].hex() for start, end in ((0, 4), (4, 6), (6, 8), (8, 10), (10, 16)))
        kinds = {kind: (words[2 * at], words[2 * at + 1]) for at, kind in enumerate(EVENT_KINDS)}
        return TakenEvent(domid, uuid, age / 1e9, kinds)

    def khide_status(self, domid: int) -> dict[str, int]:
        answer = self._call(CMD_STATUS, domid, len(STATUS_FIELDS)) or (0,) * len(STATUS_FIELDS)
        return dict(zip(STATUS_FIELDS, answer, strict=True))

    def integrity_status(self, domid: int) -> dict[str, int]:
        answer = self._call(CMD_INTEGRITY, domid, len(INTEGRITY_FIELDS), absent=(errno.ENODEV, errno.EOPNOTSUPP))
        return dict(zip(INTEGRITY_FIELDS, answer or (0,) * len(INTEGRITY_FIELDS), strict=True))
