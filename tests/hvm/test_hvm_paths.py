# SPDX-License-Identifier: MIT
"""Our libxl replaces Debian's, so it must look for hvmloader, QEMU and the firmware in the same places."""

import re

import pytest

from support import BUILD, XEN_SERIES

pytestmark = pytest.mark.xen


def paths_in(root):
    library = (BUILD / root / f"usr/lib/x86_64-linux-gnu/libxenlight.so.{XEN_SERIES}").read_bytes()
    return set(re.findall(rb"(?<=\0)/usr/(?!lib/xenveil/)[!-~]+", library))


def test_libxl_has_debians_paths():
    debians = paths_in("lab/stock-xen")
    boot = f"/usr/lib/xen-{XEN_SERIES}/boot".encode()
    assert {boot, b"/usr/libexec/xen-qemu-system-i386", b"/usr/share/ovmf/OVMF.fd"} <= debians
    assert paths_in("xen") == debians
