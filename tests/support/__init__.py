# SPDX-License-Identifier: MIT
"""What several suites, the demo and the benchmark share."""

import os
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
BUILD = TOP / "build"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xenveil"
BUSYBOX = BUILD / "lab/busybox/bin/busybox"
XEN_SERIES = (TOP / "xen-patches/upstream").read_text().strip()
DEBUG_XEN = BUILD / "xen-debug/boot/xen.gz"


def release_of(kernel: Path = BUILD / "guest") -> str:
    return (kernel / "release").read_text().strip()
