# SPDX-License-Identifier: MIT
"""Reads xenstore."""

import ctypes
import functools

from .libraries import open_handle


class Xenstore:
    def __init__(self) -> None:
        self._library, self._handle = open_handle("libxenstore.so.4", "xs_open", ctypes.c_ulong(0))
        # The results are never freed: the process is about to end.
        self._library.xs_read.restype = ctypes.c_char_p
        self._library.xs_directory.restype = ctypes.POINTER(ctypes.c_char_p)

    def read(self, path: str) -> str | None:
        value = self._library.xs_read(self._handle, 0, path.encode(), ctypes.byref(ctypes.c_uint()))
        return None if value is None else str(value.decode(errors="replace"))

    def children(self, path: str) -> list[str]:
        count = ctypes.c_uint()
        names = self._library.xs_directory(self._handle, 0, path.encode(), ctypes.byref(count))
        return [names[i].decode() for i in range(count.value)] if names else []


@functools.cache
def store() -> Xenstore:
    """Returns the one connection that the whole command shares."""
    return Xenstore()
