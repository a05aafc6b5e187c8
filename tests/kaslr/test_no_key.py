# SPDX-License-Identifier: MIT
"""A guest that asks for nothing boots as it does on stock Xen: the control for KASLR."""

import pytest

from support.probing import STOCK_TEXT, layout_of
from xenveil_lab import Guest

pytestmark = [pytest.mark.xen, pytest.mark.long]

KERNELS = ("debian-6.1", "debian-6.12")


def plain_boot(host, kernel):
    with Guest(host, kernel, kernel, memory=256) as guest:
        return layout_of(guest), guest.run("cat /proc/iomem /proc/cmdline /sys/firmware/memmap/*/*")


@pytest.mark.parametrize("vendor", ["amd", "intel"])
def test_without_a_key_debian_boots_as_on_stock_xen(boot_host, vendor):
    seen = []
    for stock in True, False:
        with boot_host(vendor, kernels=KERNELS, stock=stock) as host:
            seen.append([plain_boot(host, kernel) for kernel in KERNELS])
    assert seen[0] == seen[1]
    for layout, _ in seen[0]:
        assert (layout.text, layout.physical, layout.direct_map) == (STOCK_TEXT, 0x1000000, 0xFFFF888000000000)
