# SPDX-License-Identifier: MIT
"""Where the guest kernel and Xen's tools are: beside the command in a checkout's build/, or else installed."""

import re
import shutil
from pathlib import Path

from . import XenveilError

KERNELS = Path("/usr/lib/xenveil/kernels")
# Debian's /usr/sbin/xl is a script that picks one of these.
FOLDERS = ("usr/lib/xen-4.17/bin", "usr/sbin", "usr/bin", "sbin", "bin")
# This file is build/bin/xenveil/xenveil/installation.py, within the zip.
BUILD = Path(__file__).resolve().parents[3:][:1]


def _built(name: str) -> list[Path]:
    """Not if the command is a copy in a folder such as /tmp/bin, beside which anybody could put programs."""
    builds = (build for build in BUILD if (build / "guest/release").is_file() and not build.stat().st_mode & 0o002)
    return [build / name for build in builds if (build / name).exists()]


def roots() -> list[Path]:
    return [*_built("xen"), *_built("lab/busybox"), Path("/")]


def find(name: str, package: str) -> Path:
    found = next(filter(None, (shutil.which(name, path=root / each) for root in roots() for each in FOLDERS)), None)
    if not found:
        raise XenveilError(f"this machine has no {name}; install {package}")
    return Path(found)


def newest_kernel() -> Path:
    installed = sorted(KERNELS.glob("vmlinuz-*"), key=lambda path: list(map(int, re.findall("[0-9]+", path.name))))
    for kernel in *_built("guest/vmlinuz"), *reversed(installed):
        return kernel
    raise XenveilError("there is no guest kernel; install xenveil-guest-kernel-RELEASE, or name one with --kernel")


def modules_of(kernel: Path, release: str) -> Path:
    beside = kernel.parent / "lib/modules" / release
    return beside if beside.is_dir() else Path("/lib/modules", release)
