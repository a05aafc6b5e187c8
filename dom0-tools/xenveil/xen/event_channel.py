# SPDX-License-Identifier: MIT
"""Waits for one of Xen's virtual interrupts."""

import ctypes
import os

from .. import XenveilError
from .libraries import open_handle


class Virq:
    """select() takes this object, and finds it readable when Xen has raised the interrupt."""

    def __init__(self, number: int):
        self._library, self._handle = open_handle("libxenevtchn.so.1", "xenevtchn_open", None, 0)
        if self._library.xenevtchn_bind_virq(self._handle, number) < 0:
            reason = os.strerror(ctypes.get_errno())
            raise XenveilError(f"cannot listen to Xen's VIRQ {number} ({reason}); stop the program that has it")

    def fileno(self) -> int:
        return int(self._library.xenevtchn_fd(self._handle))

    def acknowledge(self) -> None:
        self._library.xenevtchn_unmask(self._handle, self._library.xenevtchn_pending(self._handle))
