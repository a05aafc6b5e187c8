# SPDX-License-Identifier: MIT
"""Looks up files and lines in a vmlinux with debug information, through binutils' addr2line."""

import mmap
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from .. import XenveilError
from ..elf import Elf

SYSTEM_DEBUG = Path("/usr/lib/debug")
TIMEOUT = 300


def _describes(path: Path, build_id: str) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            vmlinux = Elf(data)
            return vmlinux.build_id() == build_id and vmlinux.section(".debug_line") is not None
    except (OSError, ValueError, XenveilError):
        return False


def find(named: Path | None, kernel: Path, build_id: str) -> Path:
    """Returns the named vmlinux, or one from the system's debug folder.

    It never picks a file that a guest's owner may have brought, as binutils is not made for hostile files.
    """
    places = (
        named,
        SYSTEM_DEBUG / "boot" / kernel.name.replace("vmlinuz", "vmlinux"),
        SYSTEM_DEBUG / ".build-id" / build_id[:2] / f"{build_id[2:]}.debug",
    )
    for path in filter(None, places):
        if _describes(path, build_id):
            return path
    where = repr(str(named)) if named else SYSTEM_DEBUG
    raise XenveilError(f"{where} has no debug information for build {build_id}; name its vmlinux with --vmlinux")


def look_up(vmlinux: Path, addresses: Iterable[int], start_kernel: int | None) -> dict[int, tuple[str, int]]:
    """Returns each address's file and line.

    Files are named from the top of the source tree, whose place at build time is learnt from the file of
    start_kernel().
    """
    wanted = [start_kernel or 0, *addresses]
    try:
        done = subprocess.run(
            ["addr2line", f"--exe={vmlinux}"],
            input="".join(f"{address:#x}\n" for address in wanted).encode(),
            capture_output=True,
            check=True,
            timeout=TIMEOUT,
        )
    except (FileNotFoundError, subprocess.SubprocessError):
        raise XenveilError(f"addr2line is missing, or cannot read {str(vmlinux)!r}; install binutils") from None
    answers = (re.match(r"(.+):([1-9]\d{0,8})\b", line) for line in done.stdout.decode(errors="replace").split("\n"))
    found = {a: (os.path.normpath(m[1]), int(m[2])) for a, m in zip(wanted, answers, strict=False) if m}
    tree = found.get(wanted[0], ("", 0))[0].rpartition("init/main.c")[0]
    return {address: (file.removeprefix(tree), line) for address, (file, line) in found.items()}
