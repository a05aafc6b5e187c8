# SPDX-License-Identifier: MIT
"""The history of layout records that libxl keeps for each guest. docs/kaslr.md has the format."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from .. import XenveilError, files
from .domains import Domain
from .layouts import LayoutRecord, check_version, field
from .releases import KERNELS

FOLDER = Path("/var/lib/xenveil/layouts")
HISTORY_VERSION = 1
MAX_HISTORY = 16 << 20
MAX_FILE_NAME = 200


class Boot(NamedTuple):
    """One boot keeps its layout through every restore and migration, each of which gives it a new domain."""

    name: str
    domids: tuple[int, ...]
    time: int
    kernel: Path | None
    layout: LayoutRecord

    def kernel_files(self) -> list[Path]:
        """The files that may be this boot's kernel. An upgrade replaces a driver domain's copy, but not the package."""
        packaged = KERNELS / f"vmlinuz-{self.layout.release}" if self.layout.release else None
        # A path from a save file could name a pipe or a device.
        return [path for path in (self.kernel, packaged) if path and path.is_file()]


def host_boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def file_stem(name: str) -> str:
    """Encodes a guest's name as libxl does."""
    return re.sub(rb"[^\w-]", lambda match: b"%%%02X" % match[0][0], os.fsencode(name)).decode()[:MAX_FILE_NAME]


def _decode(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text))


def _read(path: Path) -> Iterator[Boot]:
    for number, line in enumerate(files.read(path, MAX_HISTORY, "the history", "remove it").splitlines(), 1):
        try:
            entry = json.loads(line)
            check_version(entry, HISTORY_VERSION)
            name, kernel = (_decode(field(entry, key, str)) for key in ("name", "kernel"))
            domid, started = (field(entry, key, int) for key in ("domid", "time"))
            yield Boot(
                name, (domid,), started, Path(kernel) if kernel else None, LayoutRecord.parse(entry.get("layout"))
            )
        except (ValueError, RecursionError):
            print(f"xenveil: skipping line {number} of {path}, which is corrupt", file=sys.stderr)


def merge(entries: list[Boot]) -> list[Boot]:
    """Joins the entries that have the same layout into one boot."""
    boots: dict[LayoutRecord, Boot] = {}
    for entry in entries:
        first = boots.pop(entry.layout, None)
        domids = (first.domids if first else ()) + entry.domids
        kernel = entry.kernel or (first.kernel if first else None)
        boots[entry.layout] = Boot(entry.name, domids, (first or entry).time, kernel, entry.layout)
    return list(boots.values())


def _check_access(folder: Path) -> None:
    if folder.exists() and not os.access(folder, os.R_OK | os.X_OK):
        raise XenveilError(f"only root may read the layout records in {folder}; run the command with sudo")


def by_name(folder: Path, name: str) -> list[Boot]:
    """Returns the boots of the guest of that name, oldest first."""
    _check_access(folder)
    path = folder / f"{file_stem(name)}.jsonl"
    return merge([boot for boot in _read(path) if boot.name == name]) if path.exists() else []


def by_id(folder: Path, domid: int) -> list[Boot]:
    """Returns only the newest boot that had this domain id, since ids start again when the host reboots."""
    _check_access(folder)
    found = []
    for path in folder.glob("*.jsonl"):
        # A save file decides what its guest's history holds, and must not block those of other guests.
        try:
            found += [boot for boot in _read(path) if domid in boot.domids]
        except XenveilError as error:
            print(f"xenveil: skipping {path}: {error}", file=sys.stderr)
    return sorted(found, key=lambda boot: boot.time)[-1:]


def current_boot(domain: Domain) -> Boot | None:
    """Returns the entry that the history should have for a running guest, or None if the guest has no layout."""
    layout = domain.layout()
    return Boot(domain.name, (domain.id,), domain.layout_time(), domain.kernel(), layout) if layout else None
