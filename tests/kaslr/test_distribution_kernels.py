# SPDX-License-Identifier: MIT
"""Debian's own kernels get a new layout at every boot, and work as before."""

import re

import pytest

from support.probing import STOCK_TEXT, layout_of, make_disk
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

KERNELS = ("debian-6.1", "debian-6.12")
DISK = ["/lab/disk.img,raw,xvda,rw"]


@pytest.fixture(scope="module", params=["amd", pytest.param("intel", marks=pytest.mark.long)])
def host(request, boot_host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    (folder / "root").mkdir()
    files = {"/lab/disk.img": make_disk(folder / "disk.img", folder / "root")}
    with boot_host(request.param, kernels=KERNELS, files=files) as running:
        yield running


def assert_random(layout):
    """A random layout has none of the fixed addresses, except by a chance of one in many thousands."""
    assert layout.text != STOCK_TEXT
    assert layout.physical != 0x1000000
    assert layout.direct_map != 0xFFFF888000000000
    assert layout.vmalloc != 0xFFFFC90000000000
    assert layout.vmemmap != 0xFFFFEA0000000000


@pytest.mark.parametrize("kernel", [KERNELS[0], pytest.param(KERNELS[1], marks=pytest.mark.long)])
def test_base_mode_boots_to_a_new_layout_each_time(host, kernel, long):
    reboots = 2 if long else 1
    with Guest(host, kernel, kernel, kaslr="base", memory=256, disk=DISK) as guest:
        layouts = [layout_of(guest)]
        assert guest.run("cat /sys/hypervisor/guest_type") == "PVH"
        guest.run(f"mount /dev/xvda /mnt; echo {kernel} >/mnt/name")

        for _ in range(reboots):
            guest.xl("reboot")
            guest.wait_for_next_boot()
            layouts.append(layout_of(guest))
            assert guest.run("mount /dev/xvda /mnt; cat /mnt/name") == kernel

        record = host.run(f"cat /var/lib/xen/userdata-d.{guest.domid}.*.xenveil-layout")
        assert f'"virtual_offset": {layouts[-1].text - STOCK_TEXT},' in record
        assert f'"physical_address": {layouts[-1].physical},' in record

        guest.xl("shutdown -w")
        guest.wait_until_gone()
        assert re.search(
            r"guest-stopping.*reboot: [^\n]*(Power down|System halted)|guest-stopping\s*$", guest.console(), re.S
        )

    assert host.run("mount -o loop,ro,noload disk.img /mnt; cat /mnt/name; umount /mnt") == f"{kernel}\n"
    for layout in layouts:
        assert_random(layout)
    assert len({(layout.text, layout.physical) for layout in layouts}) == len(layouts)
    assert len({layout.direct_map for layout in layouts}) == len(layouts)
    if long:
        assert len({layout.text for layout in layouts}) > 1
        assert len({layout.module for layout in layouts}) > 1
