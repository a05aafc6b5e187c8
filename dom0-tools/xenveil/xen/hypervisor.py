# SPDX-License-Identifier: MIT
"""Asks Xen about KHide. The tests hold these definitions against hv/khide/public/khide.h."""

import ctypes
import errno
import os
import struct

from .. import XenveilError
from .libraries import open_handle

HYPERVISOR_HVM_OP = 34
HVMOP_KHIDE = 0x4B48
VERSION = 1
OP_SIZE = 128
CMD_STATUS = 1
CMD_HOST = 64
SHADOW_BYTE = 0x90
STATES = ("off", "waiting", "sealed")
HOST_SUPPORT = ("ready", "no_vmx", "no_hap", "no_exec_only", "no_altp2m")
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


class Hypervisor:
    def __init__(self) -> None:
        self._library, self._handle = open_handle("libxencall.so.1", "xencall_open", None, 0)
        self._library.xencall_alloc_buffer.restype = ctypes.c_void_p
        buffer = self._library.xencall_alloc_buffer(self._handle, ctypes.c_size_t(OP_SIZE))
        if not buffer:
            raise XenveilError("dom0 has no memory for a hypercall buffer: free some")
        self._buffer = ctypes.c_void_p(buffer)

    def _call(self, command: int, domid: int, count: int) -> tuple[int, ...] | None:
        """Returns the first words of the answer, or None if Xen has no KHide or the domain has just gone."""
        request = struct.pack("<HHH", VERSION, command, domid).ljust(OP_SIZE, b"\0")
        ctypes.memmove(self._buffer, request, OP_SIZE)
        if not self._library.xencall2(self._handle, HYPERVISOR_HVM_OP, ctypes.c_uint64(HVMOP_KHIDE), self._buffer):
            return struct.unpack_from(f"<{count}Q", ctypes.string_at(self._buffer, OP_SIZE), 8)
        error = ctypes.get_errno()
        if error in (errno.ENOSYS, errno.ESRCH):
            return None
        raise XenveilError(
            f"Xen refused to report on KHide ({os.strerror(error)}): "
            "run this in dom0, with the xenveil that came with the running Xen"
        )

    def khide_support(self) -> str:
        answer = self._call(CMD_HOST, 0, 1)
        return "stock_xen" if answer is None else HOST_SUPPORT[answer[0]]

    def khide_status(self, domid: int) -> dict[str, int]:
        answer = self._call(CMD_STATUS, domid, len(STATUS_FIELDS)) or (0,) * len(STATUS_FIELDS)
        return dict(zip(STATUS_FIELDS, answer, strict=True))
