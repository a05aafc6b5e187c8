# SPDX-License-Identifier: MIT
"""Opens Xen's libraries. The command uses only functions that stock Xen's have too."""

import ctypes
import functools
import os
from pathlib import Path

from .. import XenveilError


def check_dom0() -> None:
    if not Path("/sys/hypervisor/properties/features").exists():
        raise XenveilError("this machine is not running Xen: run the command in a Xen host's dom0")
    if os.geteuid():
        raise XenveilError("only root may ask Xen about its guests: run the command with sudo")


def open_handle(name: str, function: str, *arguments: object) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    check_dom0()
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


def running_series() -> str | None:
    """Returns MAJOR.MINOR of the Xen that runs this machine, which is in the names of its tools and libraries."""
    try:
        return ".".join(Path("/sys/hypervisor/version", part).read_text().strip() for part in ("major", "minor"))
    except OSError:
        return None


@functools.cache
def open_control() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """libxenctrl has no stable interface, so each series of Xen comes with its own."""
    return open_handle(f"libxenctrl.so.{running_series()}", "xc_interface_open", None, None, 0)


@functools.cache
def open_foreign_memory() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    library, handle = open_handle("libxenforeignmemory.so.1", "xenforeignmemory_open", None, 0)
    library.xenforeignmemory_map.restype = ctypes.c_void_p
    return library, handle
