# SPDX-License-Identifier: MIT
"""Two disks that a storage domain has through the IOMMU. Each client gets its own, whichever Linux finds first."""

import hashlib
import json
import os
import struct

import pytest

from support.routed import PERIOD_MS, Shell
from xenveil_lab import Guest, NvmeDisk

pytestmark = pytest.mark.xen

MIB = 1 << 20
# Each disk has one partition, which is its second half.
TABLE = bytes(446) + struct.pack("<4xB3xII", 0x83, 2048, 2048) + bytes(48) + b"\x55\xaa"
DISKS = {serial: TABLE + os.urandom(2 * MIB - len(TABLE)) for serial in ("red 1", "blue")}
BY_SERIAL = "/dev/disk/by-serial"


@pytest.fixture(scope="module")
def host(boot_host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    for serial, data in DISKS.items():
        (folder / serial).write_bytes(data)
    with boot_host("amd", devices=[NvmeDisk(folder / serial, serial) for serial in DISKS]) as running:
        yield running


@pytest.fixture
def start(host):
    def with_disks(*numbers):
        pci = " ".join(f"--pci {host.machine.pci[number]}" for number in numbers)
        host.run(
            f"rm -rf all; xenveil driver-domain storage -o all {pci} --period {PERIOD_MS}; xenveil start all", 1200
        )

    yield with_disks
    host.destroy_guests()


def reader(host, name, *targets):
    disks = [f"backend=storage,vdev=xvd{at},access=ro,target={each}" for at, each in zip("ab", targets, strict=False)]
    guest = Guest(host, name, args="adelie.period_ms=0", disk=disks)
    host.put(f"{name}.cfg", guest.config().encode())
    return guest, host.attempt(f"xenveil start {name}.cfg")


def sums(host, name, *targets):
    guest, result = reader(host, name, *targets)
    assert result.status == 0, result.output
    guest.find()
    guest.wait_until_ready()
    return guest.run("for disk in /dev/xvd?; do md5sum <$disk; done").split()[::2]


def md5(data):
    return hashlib.md5(data).hexdigest()


def refusal(host, target):
    result = reader(host, "refused", target)[1]
    assert result.status == 1
    return result.output


def find_in_order(storage, serials):
    """Has Linux find the disks again, one after the other."""
    found = storage.run("for each in /sys/class/nvme/*; do echo $(cat $each/address $each/serial); done").splitlines()
    addresses = {serial: address for address, serial in (line.split(" ", 1) for line in found)}
    storage.run("".join(f"echo {each} >/sys/bus/pci/drivers/nvme/unbind\n" for each in addresses.values()))
    for number, serial in enumerate(serials):
        storage.run(
            f"echo {addresses[serial]} >/sys/bus/pci/drivers/nvme/bind\n"
            f"until [ -b /dev/nvme{number}n1p1 ]; do sleep 0.2; done"
        )


def test_each_client_gets_its_own_disk_in_either_order(host, start):
    start(0, 1)
    storage, blue = Shell(host, "storage"), DISKS["blue"]
    for serials in list(DISKS), list(DISKS)[::-1]:
        find_in_order(storage, serials)
        # This is the control: Linux's own name does stand for another disk in each order.
        assert storage.run("md5sum </dev/nvme0n1").split()[0] == md5(DISKS[serials[0]])

        assert sums(host, "red", f"{BY_SERIAL}/red_1") == [md5(DISKS["red 1"])]
        assert sums(host, "blue", f"{BY_SERIAL}/blue", f"{BY_SERIAL}/blue-part1") == [md5(blue), md5(blue[MIB:])]
        host.run("xl destroy red; xl destroy blue")
    assert f"could be any disk; write target={BY_SERIAL}/SERIAL" in refusal(host, "/dev/nvme0n1")
    assert storage.layers()["adelie"]["modules"]["nvme"]["moves"]


@pytest.mark.long
def test_client_of_a_missing_disk_gets_none_and_a_single_disk_keeps_its_name(host, start):
    start(1)
    assert "no disk has the serial number red_1; there are: blue" in refusal(host, f"{BY_SERIAL}/red_1")
    assert sums(host, "blue", "/dev/nvme0n1") == [md5(DISKS["blue"])]


@pytest.mark.long
def test_device_without_a_driver_is_named(host):
    host.run(f"xenveil driver-domain storage -o other --period {PERIOD_MS}")
    keys = f'type = "hvm"; vga = "none"; vnc = 0; device_model_args = {json.dumps(["-device", "megasas"])}'
    result = host.attempt(f"echo '{keys}' >>other/storage.cfg; xenveil start other")
    assert (result.status, "no driver has taken the PCI device 1000:0060" in result.output) == (1, True)
