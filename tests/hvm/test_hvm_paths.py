# SPDX-License-Identifier: MIT
"""Our libxl takes the place of Debian's, so it must look for hvmloader, QEMU and the firmware where that does."""

import re

from xenveil_lab import BUILD


def paths_in(root):
    library = (BUILD / root / "usr/lib/x86_64-linux-gnu/libxenlight.so.4.17").read_bytes()
    return set(re.findall(rb"(?<=\0)/usr/[!-~]+", library))


def test_libxl_has_debians_paths():
    debians = paths_in("lab/stock-xen")
    assert {b"/usr/lib/xen-4.17/boot", b"/usr/libexec/xen-qemu-system-i386", b"/usr/share/ovmf/OVMF.fd"} <= debians
    assert paths_in("xen") == debians
