# SPDX-License-Identifier: MIT
"""Puts programs of this machine, with the libraries that they need, into an archive that Linux unpacks at boot."""

import re
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from .. import XenveilError, files
from ..elf import Elf

LINKER = "/lib64/ld-linux-x86-64.so.2"
LIBRARIES = "/usr/lib/x86_64-linux-gnu"
PT_INTERP = 3


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={}, errors="surrogateescape")
    if done.returncode:
        raise XenveilError(f"{str(command[-1])!r} does not run here ({done.stderr.strip()}); install it again")
    return done.stdout


def libraries_of(program: Path, folders: Sequence[Path]) -> dict[str, Path]:
    """The libraries that a program or library loads, by soname. The folders are searched before the system's."""
    listed = output_of(LINKER, "--library-path", ":".join(map(str, folders)), "--list", program)
    return {soname: Path(found) for soname, found in re.findall(r"^\s*([^\s/]+) => (.+) \(0x", listed, re.M)}


def _entry(number: int, name: str, mode: int, data: bytes) -> bytes:
    """Packs one file in cpio's "newc" format. It belongs to root and has no date, so that images are reproducible."""
    path = name.encode(errors="surrogateescape") + b"\0"
    fields = number, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(path), 0
    head = b"070701" + b"".join(b"%08x" % field for field in fields) + path
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


class Initramfs:
    def __init__(self, library_folders: Sequence[Path]):
        self._library_folders = library_folders
        self._entries: dict[PurePosixPath, tuple[int, bytes]] = {}

    def _put(self, name: str, mode: int, data: bytes) -> None:
        path = PurePosixPath(name).relative_to("/")
        for parent in reversed(path.parents[:-1]):
            self._entries.setdefault(parent, (stat.S_IFDIR | 0o755, b""))
        self._entries[path] = mode, data

    def folder(self, name: str) -> None:
        self._put(name, stat.S_IFDIR | 0o755, b"")

    def link(self, name: str, target: str) -> None:
        self._put(name, stat.S_IFLNK | 0o777, target.encode())

    def file(self, name: str, data: bytes, mode: int = 0o644) -> None:
        self._put(name, stat.S_IFREG | mode, data)

    def program(self, name: str, source: Path) -> None:
        data = files.read_trusted(source)
        self.file(name, data, 0o755)
        if not any(segment.type == PT_INTERP for segment in Elf(data).segments):
            return
        self.file(LINKER, files.read_trusted(Path(LINKER)), 0o755)
        for soname, found in libraries_of(source, self._library_folders).items():
            if PurePosixPath(LIBRARIES[1:], soname) not in self._entries:
                self.file(f"{LIBRARIES}/{soname}", files.read_trusted(found))

    def size(self) -> int:
        return sum(len(data) for _, data in self._entries.values())

    def pack(self) -> Iterator[bytes]:
        for number, (path, (mode, data)) in enumerate(self._entries.items(), 1):
            yield _entry(number, str(path), mode, data)
        yield _entry(0, "TRAILER!!!", 0, b"")
