# SPDX-License-Identifier: MIT
import shutil

import pytest

from xenveil.host import Host
from xenveil_lab import BUILD

LIBRARIES = "usr/lib/x86_64-linux-gnu"


@pytest.fixture
def make_host(tmp_path):
    """A dom0 as its files describe it, with a real toolstack. What Xen would answer is given."""

    def make(khide="ready", stock=False, files=None):
        root, xen = tmp_path / "root", BUILD / ("lab/stock-xen" if stock else "xen")
        contents = {
            "sys/hypervisor/type": "xen",
            "sys/hypervisor/version/major": "4",
            "sys/hypervisor/version/minor": "17",
            "sys/hypervisor/properties/features": "000228f0",
            "sys/hypervisor/properties/capabilities": "xen-3.0-x86_64 hvm-3.0-x86_64",
            "proc/cpuinfo": "vendor_id\t: GenuineIntel",
        }
        for name, text in (contents | (files or {})).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
        for source, target in {
            "usr/lib/xen-4.17/bin/xl" if stock else "usr/sbin/xl": "usr/lib/xen-4.17/bin/xl",
            f"{LIBRARIES}/libxenlight.so.4.17": f"{LIBRARIES}/libxenlight.so.4.17",
        }.items():
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(xen / source, root / target)
        host = Host(root)
        host.khide_support = khide
        return host

    return make
