# SPDX-License-Identifier: MIT
"""Finds the files on this machine that a driver may ask for."""

import re
from collections.abc import Iterator
from pathlib import Path

from . import module_files

FOLDER = Path("/lib/firmware")
# iwlwifi names only the newest version of a firmware's interface that it knows, and then tries each older one.
VERSIONED = re.compile(r"(.*iwlwifi-.*)-([0-9]+)\.ucode")


def _matches(pattern: str) -> dict[str, Path]:
    """Returns the files by the names that Linux asks for. Debian's own updates/ comes first, as it does for Linux."""
    found: dict[str, Path] = {}
    for folder in FOLDER / "updates", FOLDER:
        for suffix in "", *module_files.COMPRESSED_SUFFIXES:
            for path in sorted(filter(Path.is_file, folder.glob(pattern + suffix))):
                found.setdefault(str(path.relative_to(folder)).removesuffix(suffix), path)
    return found


def files_for(name: str) -> Iterator[tuple[str, Path]]:
    """The name is one that a module lists, and may have a *."""
    if ".." in name or "**" in name or not (name := name.strip("/")):
        return
    if not (wanted := VERSIONED.fullmatch(name)):
        yield from _matches(name).items()
        return
    there = _matches(f"{wanted[1]}-*.ucode")
    usable = (f"{wanted[1]}-{version}.ucode" for version in range(int(wanted[2]), -1, -1))
    if newest := next((each for each in usable if each in there), None):
        yield newest, there[newest]
        yield from _matches(f"{wanted[1]}.pnvm").items()
