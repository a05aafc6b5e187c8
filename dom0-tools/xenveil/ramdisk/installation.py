# SPDX-License-Identifier: MIT
"""Where the guest kernel and Xen's tools are: beside the command in a checkout's build/, or else installed."""

import re
import shutil
from pathlib import Path

from .. import XenveilError
from ..xen.libraries import running_series
from ..xen.releases import NEWEST

FOLDERS = ("usr/sbin", "usr/bin", "sbin", "bin", "usr/libexec/xenveil")
# In a checkout, this file is build/bin/xenveil/xenveil/ramdisk/installation.py, within the zip.
BUILD = Path(__file__).resolve().parents[4:][:1]


def _built(name: str) -> list[Path]:
    """Returns this path in the checkout's build/, if the command runs from there and the path exists.

    A folder that anybody can write to does not count: beside a copy in /tmp/bin, anybody could put programs.
    """
    builds = (build for build in BUILD if (build / "bin/.key").is_file() and not build.stat().st_mode & 0o002)
    return [build / name for build in builds if (build / name).exists()]


def roots() -> list[Path]:
    built = "xen", "usb", "lab/busybox", "lab/volume-tools", "lab/network-tools", "lab/stock-xen"
    return [*(path for name in built for path in _built(name)), Path("/")]


def _version(path: Path) -> list[int]:
    return list(map(int, re.findall("[0-9]+", path.name)))


def _program_folders(root: Path) -> list[Path]:
    """Debian's /usr/sbin/xl is only a script, so Xen's own folders come first: the running series', then the newest."""
    running = f"xen-{running_series()}"
    series = sorted(root.glob("usr/lib/xen-[0-9]*"), key=lambda path: (path.name == running, _version(path)))
    return [*(path / "bin" for path in reversed(series)), *(root / each for each in FOLDERS)]


def find(name: str, package: str) -> Path:
    folders = (folder for root in roots() for folder in _program_folders(root))
    found = next(filter(None, (shutil.which(name, path=folder) for folder in folders)), None)
    if not found:
        raise XenveilError(f"this machine has no {name}; install {package}")
    return Path(found)


def newest_kernel() -> Path:
    for kernel in *_built("guest/vmlinuz"), *_built("kernels/full/vmlinuz"), NEWEST / "vmlinuz":
        if kernel.exists():
            return kernel.resolve()
    raise XenveilError("there is no guest kernel; install xenveil-guest-kernel-RELEASE, or name one with --kernel")


def modules_of(kernel: Path, release: str) -> Path:
    beside = kernel.parent / "lib/modules" / release
    return beside if beside.is_dir() else Path("/lib/modules", release)
