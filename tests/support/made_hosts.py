# SPDX-License-Identifier: MIT
"""A fixture for what a command concludes from the files of a dom0."""

import shutil

import pytest

from support import XEN_SERIES
from xenveil.xen.host import Host

LIBRARIES = "usr/lib/x86_64-linux-gnu"


@pytest.fixture
def make_host(tmp_path):
    """Makes a dom0 out of files.

    khide is what its Xen would answer, and so is integrity if that differs. toolstack is the root of a real xl and
    libxl.
    """

    def make(khide="ready", stock=False, files=None, toolstack=None, integrity=None):
        major, minor = XEN_SERIES.split(".")
        root = tmp_path / "root"
        xl, libxl = f"usr/lib/xen-{XEN_SERIES}/bin/xl", f"{LIBRARIES}/libxenlight.so.{XEN_SERIES}"
        contents = {
            "sys/hypervisor/type": "xen",
            "sys/hypervisor/version/major": major,
            "sys/hypervisor/version/minor": minor,
            "sys/hypervisor/properties/features": "000228f0",
            "sys/hypervisor/properties/capabilities": "xen-3.0-x86_64 hvm-3.0-x86_64",
            "proc/cpuinfo": "vendor_id\t: GenuineIntel",
            **dict.fromkeys((xl, libxl), "stock" if stock else "xenveil.%s=%s"),
        }
        for name, text in (contents | (files or {})).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
        if toolstack:
            shutil.copy(toolstack / (xl if (toolstack / xl).exists() else "usr/sbin/xl"), root / xl)
            shutil.copy(toolstack / libxl, root / libxl)
        host = Host(root)
        host.khide_support, host.integrity_support = khide, integrity or khide
        return host

    return make
