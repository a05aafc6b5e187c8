# SPDX-License-Identifier: MIT
"""Linux's own drivers, unchanged, move data while they move."""

import contextlib

import pytest

from support.moving import (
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
from support.probing import assert_healthy
from xenveil_lab import Kernel

pytestmark = pytest.mark.qemu


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    """boot() returns the guest, and starts a new one if the last has no drivers left."""
    kernel, guests = Kernel(), []
    with contextlib.ExitStack() as stack:

        def start():
            if not guests or "nvme" not in moves(guests[-1]):
                stack.close()
                files = kernel.folder / "vmlinuz", kernel.drivers(*DEVICE_DRIVERS), tmp_path_factory.mktemp("devices")
                guests.append(stack.enter_context(with_devices(*files, "xenveil.require=adelie", TWO_CPUS)))
                guests[-1].run(SET_UP_DEVICES)
            return guests[-1]

        yield start


@pytest.fixture
def guest(boot):
    return boot()


@pytest.mark.parametrize("period", [20, 5, 1])
@pytest.mark.parametrize("path", TRANSFERS)
def test_data_arrives_whole(guest, path, period):
    set_period(guest, period)
    checksum, before = new_data(guest, 4096), moves(guest)
    assert transfer(guest, path) == checksum
    assert all(count > before[name] for name, count in moves(guest).items())
    assert_healthy(guest)


def test_drivers_unload_under_load(guest):
    set_period(guest, 1)
    assert {"e1000", "e1000e", "nvme", "xhci_hcd", "usb_storage", "fuse", "ext4"} <= set(report(guest)["modules"])
    guest.run(
        "ping -A -q 192.0.2.2 >/dev/null 2>&1 & ping=$!; sleep 0.3\n"
        "rmmod e1000e e1000; kill $ping || true; umount /fused /mnt\n"
        "rmmod usb_storage xhci_pci xhci_hcd nvme ext4; until rmmod fuse; do usleep 100000; done"
    )
    assert set(moves(guest)) == {"usbcore", "usb_common", "nvme_core", "jbd2", "mbcache"}
    assert_healthy(guest)
