# SPDX-License-Identifier: MIT
"""Walks a ramdisk as Linux unpacks it: cpio archives, each compressed or not, one after another. It is untrusted."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from .. import XenveilError
from ..kernel import compression
from ..kernel.streams import Reader

MAX_SIZE = 1 << 30
MAX_FILES = 500_000
MAX_STREAMS = 1000
MAX_PATH = 4096
MAX_MODULE = 64 << 20
HEADER = re.compile(rb"07070[12][0-9a-fA-F]{104}")
HEADER_SIZE = 110
MODULE = re.compile(r"(?:(?:usr/)?lib/modules/([^/]+)/)?.*\.ko(\.gz|\.xz|\.zst)?", re.S)
# Linux mounts a ramdisk in ext2, minix, squashfs, cramfs or romfs, and does not unpack it. Each has a magic number at a
# known offset.
FILE_SYSTEMS = ((0x438, b"\x53\xef"), (0x410, b"\x7f\x13"), (0, b"hsqs"), (0, b"\x45\x3d\xcd\x28"), (0, b"-rom1fs-"))
NESTED_IMAGES = (".img", ".squashfs", ".sfs", ".erofs")
RECIPE_FILES = ("etc/kind", "etc/router", "etc/wifi.conf")
AGAIN = "copy it again, or write a new one"


class OpaqueError(XenveilError):
    """The ramdisk may be fine, but this reader cannot tell what is in it."""


class _JunkError(Exception):
    """No archive starts here."""


@dataclass
class Contents:
    has_init: bool = False
    # Whether the ramdisk has xen-blkfront, or a nested image that may contain it.
    has_disk_driver: bool = False
    # The releases of Linux that the ramdisk's modules were built for.
    releases: set[str] = field(default_factory=set)
    # In an image from 'xenveil driver-domain', the drivers that it always loads, and those of RECIPE_FILES that it has.
    recipe: dict[str, bytes] = field(default_factory=dict)
    drivers: list[str] = field(default_factory=list)


class _Walk:
    def __init__(self) -> None:
        self.contents = Contents()
        self.archives = self._files = self._size = 0

    def _counted(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._size += len(piece)
            if self._size > MAX_SIZE:
                raise OpaqueError(f"it unpacks to over the limit of {MAX_SIZE >> 20:,} MiB")
            yield piece

    def _file(self, name: str, size: int, source: Reader) -> None:
        self.contents.has_init |= name == "init"
        if name in RECIPE_FILES and size <= MAX_MODULE:
            self.contents.recipe[name] = source.take(size)
            return
        self.contents.drivers += re.findall(r"^modules/always/[0-9]+-([\w-]+)\.ko$", name)
        module = MODULE.fullmatch(name)
        is_disk_driver = module is not None and "xen-blkfront." in name.replace("_", "-")
        self.contents.has_disk_driver |= is_disk_driver or name.endswith(NESTED_IMAGES)
        if module and module[1]:
            self.contents.releases.add(module[1])
        # Outside lib/modules only a module's own vermagic names its release. A module directly in / does not count, as
        # it is there to be loaded by hand.
        elif module and not module[2] and "/" in name and size <= MAX_MODULE:
            if magic := re.search(rb"vermagic=([!-~]{1,64}) ", source.take(size)):
                self.contents.releases.add(magic[1].decode())
            return
        source.skip(size)

    def _archive(self, source: Reader) -> None:
        start = source.peek(6)
        if not start.startswith((b"070701"[: len(start)], b"070702")):
            raise _JunkError
        name = ""
        while name != "TRAILER!!!":
            self._files += 1
            if self._files > MAX_FILES:
                raise OpaqueError(f"it has over the limit of {MAX_FILES:,} files")
            header = source.take(HEADER_SIZE)
            if not HEADER.fullmatch(header) or (name_size := int(header[94:102], 16)) > MAX_PATH:
                raise ValueError
            size, path = int(header[54:62], 16), source.take(name_size + -(HEADER_SIZE + name_size) % 4)
            name = path.partition(b"\0")[0].decode("latin-1").removeprefix("./").lstrip("/")
            self._file(name, size, source)
            source.skip(-size % 4)
        self.archives += 1

    def _stop_at_file_system(self, source: Reader) -> None:
        start = source.peek(0x440)
        is_archive = self.archives or start.startswith(b"07070") or compression.identify(start)
        if not is_archive and any(start.startswith(magic, at) for at, magic in FILE_SYSTEMS):
            raise OpaqueError("it is the image of a file system")

    def run(self, source: Reader) -> None:
        streams = 0
        self._stop_at_file_system(source)
        while source.skip_zeros():
            start = source.peek(16)
            if packed := compression.identify(start):
                if (streams := streams + 1) > MAX_STREAMS:
                    raise OpaqueError(f"it has over the limit of {MAX_STREAMS:,} compressed parts")
                unpacked = Reader(self._counted(packed.stream(source)))
                self._stop_at_file_system(unpacked)
                while unpacked.skip_zeros():
                    self._archive(unpacked)
            elif any(each.magic.startswith(start) for each in compression.COMPRESSIONS):
                raise EOFError
            else:
                self._archive(source)


def read(path: Path) -> Contents:
    """Says what is in a ramdisk. Error messages call the ramdisk "it", for the caller to put its name in front."""
    size = path.stat().st_size
    if not size:
        raise XenveilError(f"it is empty; {AGAIN}")
    if size > MAX_SIZE:
        raise OpaqueError(f"it is over the limit of {MAX_SIZE >> 20:,} MiB")
    walk = _Walk()
    try:
        with path.open("rb") as file:
            walk.run(Reader(iter(partial(file.read, compression.STEP), b"")))
    except EOFError:
        raise XenveilError(f"it is cut short; {AGAIN}") from None
    except _JunkError:
        # Junk behind an archive is no error: Linux keeps what it has unpacked, and a bootconfig is appended just so.
        if not walk.archives:
            raise XenveilError("it is no cpio archive in the newc format; name an initramfs (initrd.img)") from None
    except compression.DAMAGE:
        raise XenveilError(f"it is corrupt; {AGAIN}") from None
    return walk.contents
