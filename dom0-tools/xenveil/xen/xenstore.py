# SPDX-License-Identifier: MIT
"""Reads, writes and watches xenstore."""

import ctypes
import functools
import os

from .. import XenveilError
from .libraries import open_handle

MAX_SAID = 400

_free = ctypes.CDLL(None).free


class Xenstore:
    """select() takes this object, and finds it readable when one of its watches has fired."""

    def __init__(self) -> None:
        self._library, self._handle = open_handle("libxenstore.so.4", "xs_open", ctypes.c_ulong(0))
        for function in self._library.xs_watch, self._library.xs_write, self._library.xs_is_domain_introduced:
            function.restype = ctypes.c_bool
        self._library.xs_read.restype = ctypes.POINTER(ctypes.c_char)
        self._library.xs_directory.restype = self._library.xs_check_watch.restype = ctypes.POINTER(ctypes.c_char_p)

    def read(self, path: str) -> str | None:
        value = self._library.xs_read(self._handle, 0, path.encode(), ctypes.byref(ctypes.c_uint()))
        text = ctypes.string_at(value).decode(errors="replace") if value else None
        _free(value)
        return text

    def said(self, path: str) -> str | None:
        """Reads a key that a guest writes, as one short line."""
        text = self.read(path)
        return text and " ".join(text.split())[:MAX_SAID]

    def write(self, path: str, text: str) -> None:
        data = text.encode()
        if not self._library.xs_write(self._handle, 0, path.encode(), data, len(data)):
            raise XenveilError(f"xenstore refuses to write {path} ({os.strerror(ctypes.get_errno())}); see its log")

    def children(self, path: str) -> list[str]:
        count = ctypes.c_uint()
        names = self._library.xs_directory(self._handle, 0, path.encode(), ctypes.byref(count))
        found = [names[i].decode() for i in range(count.value)] if names else []
        _free(names)
        return found

    def is_introduced(self, domid: int) -> bool:
        return bool(self._library.xs_is_domain_introduced(self._handle, domid))

    def remove(self, path: str) -> None:
        self._library.xs_rm(self._handle, 0, path.encode())

    def watch(self, path: str) -> None:
        if not self._library.xs_watch(self._handle, path.encode(), b"xenveil"):
            raise XenveilError(f"xenstore refuses a watch on {path}; run the command in dom0")

    def unwatch(self, path: str) -> None:
        self._library.xs_unwatch(self._handle, path.encode(), b"xenveil")

    def fileno(self) -> int:
        return int(self._library.xs_fileno(self._handle))

    def clear_fired_watches(self) -> None:
        while fired := self._library.xs_check_watch(self._handle):
            _free(fired)


@functools.cache
def store() -> Xenstore:
    """Returns the one connection that the whole command shares."""
    return Xenstore()
