# SPDX-License-Identifier: MIT
"""The devices of a USB controller that a USB domain has through the IOMMU, in one client at a time."""

import hashlib
import json
import os

import pytest

from support import BUILD
from support.probing import assert_healthy, make_agent_root
from support.routed import PERIOD_MS, detached
from xenveil_lab import Guest, UsbController
from xenveil_lab.common import tool

pytestmark = pytest.mark.xen

STICK = os.urandom(1 << 20)
CHECKSUM = f"{hashlib.md5(STICK).hexdigest()}  -"
ADAPTER, KEYBOARD, DISK = "0403:6001", "0627:0001", "46f4:0001"
FAR_END = "sh -c 'exec <>/dev/ttyS2 >&0; stty raw -echo; while read -r word; do echo $word too; done'"
SEEN = "for each in /sys/bus/usb/devices/[0-9]*-*; do [ ! -e $each/idVendor ] || cat $each/idVendor; done"


@pytest.fixture(scope="module")
def host(boot_host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usb")
    (folder / "stick").write_bytes(STICK)
    drivers = "--driver", "ftdi_sio", "--driver", "usb-storage"
    tool(BUILD / "bin/xenveil", "initrd", "--usb", "-o", folder / "initrd", *drivers)
    files = {"/lab/initrd": folder / "initrd", "/lab/root.img": make_agent_root(folder)}
    controller = UsbController([folder / "stick"], keyboard=True, serial_adapter=True)
    with boot_host("amd", devices=[controller], files=files) as running:
        running.run(f"xenveil driver-domain usb -o all --pci {running.machine.pci[0]} --period {PERIOD_MS}")
        running.run(f"xenveil start all\n{detached('xenveil connect')}{detached(FAR_END)}", 1200)
        yield running


def client(host, name, args="xenveil.usb=on"):
    keys = {"ramdisk": "/lab/initrd", "disk": ["/lab/root.img,raw,xvda,ro"]}
    return Guest(host, name, args=f"root=/dev/xvda adelie.period_ms={PERIOD_MS} {args}", **keys)


@pytest.fixture(scope="module")
def clients(host):
    with client(host, "one") as one, client(host, "two") as two:
        yield one, two


def devices(host):
    return {each["model"]: each for each in json.loads(host.run("xenveil usb list --json"))["devices"]}


@pytest.fixture(scope="module")
def names(host):
    return {model: each["device"] for model, each in devices(host).items()}


def talk(guest):
    """Sends a line through the guest's adapter, and returns dom0's answer from the other end of the cable."""
    guest.run("until [ -c /dev/ttyUSB0 ]; do sleep 0.2; done")
    return guest.run(f"exec 3<>/dev/ttyUSB0; stty raw -echo <&3; echo {guest.name} >&3; timeout 60 head -n 1 <&3")


def wait_until_it_sees_nothing(guest):
    guest.run(f'until [ -z "$({SEEN})" ]; do sleep 0.2; done', 120)


def test_adapter_works_in_one_client_at_a_time(host, clients, names):
    one, two = clients
    assert names.keys() == {ADAPTER, KEYBOARD, DISK}
    assert (one.run(SEEN), two.run(SEEN)) == ("", "")

    host.run(f"xenveil usb attach {names[ADAPTER]} one")
    assert talk(one) == "one too"
    assert (one.run(SEEN), two.run(SEEN)) == ("0403", "")
    assert [each["client"] for each in devices(host).values() if each["client"]] == ["one"]
    assert "one has usb:" in host.attempt(f"xenveil usb attach {names[ADAPTER]} two").output

    host.run(f"xenveil usb detach {names[ADAPTER]}; xenveil usb attach {names[ADAPTER]} two")
    assert talk(two) == "two too"
    wait_until_it_sees_nothing(one)
    assert Guest(host, "usb").layers()["adelie"]["modules"]["usbip_host"]["moves"]
    host.run(f"xenveil usb detach {names[ADAPTER]}")
    assert_healthy(one)


@pytest.mark.long
def test_disk_is_served_as_a_disk_or_lent_as_a_device_but_not_both(host, clients, names):
    one, two = clients
    one.xl("block-attach", "backend=usb,vdev=xvdb,access=ro,target=/dev/disk/by-serial/1")
    assert one.run("until [ -b /dev/xvdb ]; do sleep 0.2; done; md5sum </dev/xvdb") == CHECKSUM
    assert "a client has it as a disk" in host.attempt(f"xenveil usb attach {names[DISK]} two").output

    one.xl("block-detach", "xvdb")
    host.run(f"xenveil usb attach {names[DISK]} two")
    assert two.run("until [ -b /dev/sda ]; do sleep 0.2; done; md5sum </dev/sda") == CHECKSUM
    host.run(f"xenveil usb detach {names[DISK]}")


def test_guest_that_has_not_asked_for_usb_gets_none(host, names):
    with client(host, "plain", ""):
        assert "boot it with xenveil.usb=on" in host.attempt(f"xenveil usb attach {names[KEYBOARD]} plain").output


@pytest.mark.long
def test_client_is_saved_only_without_devices_and_loses_them_with_the_usb_domain(host, clients, names):
    one, two = clients
    host.run(f"xenveil usb attach {names[ADAPTER]} one")
    assert (host.attempt("xl save one saved").status, talk(one)) == (1, "one too")
    host.run(f"xenveil usb detach {names[ADAPTER]}")
    wait_until_it_sees_nothing(one)
    host.run("xl save one saved; xl restore saved; rm saved")
    one.find()
    host.run(f"xenveil usb attach {names[ADAPTER]} one")
    assert talk(one) == "one too"

    # A client that goes away leaves neither a zombie nor a loan.
    with client(host, "brief"):
        host.run(f"xenveil usb attach {names[KEYBOARD]} brief")
    host.run("while xl list | grep -q null; do sleep 0.2; done", 120)
    host.run(f"until xenveil usb attach {names[KEYBOARD]} two; do sleep 1; done", 120)

    host.run("xl destroy usb")
    for guest in clients:
        wait_until_it_sees_nothing(guest)
        assert_healthy(guest)
