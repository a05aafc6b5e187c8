# SPDX-License-Identifier: MIT
"""Linux's own drivers, unchanged, move data while they move."""

import pytest

from moving import (
    DEVICE_DRIVERS,
    SET_UP_DEVICES,
    TRANSFERS,
    TWO_CPUS,
    moves,
    new_data,
    report,
    set_period,
    transfer,
    with_devices,
)
from probing import assert_healthy
from xenveil_lab import Kernel


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    kernel, scratch = Kernel(), tmp_path_factory.mktemp("devices")
    drivers = kernel.drivers(*DEVICE_DRIVERS)
    with with_devices(kernel.folder / "vmlinuz", drivers, scratch, "xenveil.require=adelie", TWO_CPUS) as running:
        running.run(SET_UP_DEVICES)
        yield running


@pytest.mark.parametrize("period", [20, 5, 1])
@pytest.mark.parametrize("path", TRANSFERS)
def test_data_arrives_whole(guest, path, period):
    set_period(guest, period)
    checksum, before = new_data(guest, 4096), moves(guest)
    assert transfer(guest, path) == checksum
    assert all(count > before[name] for name, count in moves(guest).items())
    assert_healthy(guest)


def test_drivers_unload_under_load(guest):
    assert {"e1000", "e1000e", "nvme", "xhci_hcd", "usb_storage", "fuse", "ext4"} <= set(report(guest)["modules"])
    guest.run(
        "ping -A -q 192.0.2.2 >/dev/null 2>&1 & ping=$!; sleep 0.3\n"
        "rmmod e1000e e1000; kill $ping || true; umount /fused /mnt\n"
        "rmmod usb_storage xhci_pci xhci_hcd nvme ext4; until rmmod fuse; do usleep 100000; done"
    )
    assert set(moves(guest)) == {"usbcore", "usb_common", "nvme_core", "jbd2", "mbcache"}
    assert_healthy(guest)
