# SPDX-License-Identifier: MIT
"""Opens Xen's stable libraries, which are the same on stock Xen."""

import ctypes
import os
from pathlib import Path

from . import XenveilError


def _check_dom0() -> None:
    if not Path("/sys/hypervisor/properties/features").exists():
        raise XenveilError("this machine is not running Xen: run the command in a Xen host's dom0")
    if os.geteuid():
        raise XenveilError("only root may ask Xen about its guests: run the command with sudo")


def open_handle(name: str, function: str, *arguments: object) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    _check_dom0()
    try:
        library = ctypes.CDLL(name, use_errno=True)
    except OSError:
        raise XenveilError(f"{name} is missing: run the command in dom0, with Xen's tools installed") from None
    opener = getattr(library, function)
    opener.restype = ctypes.c_void_p
    handle = opener(*arguments)
    if not handle:
        reason = os.strerror(ctypes.get_errno())
        raise XenveilError(f"{function}() failed ({reason}): run the command in dom0, with Xen's services started")
    return library, ctypes.c_void_p(handle)
