# SPDX-License-Identifier: MIT
"""HVM driver domains, made in dom0, whose own drivers serve a client. QEMU's devices stand where passed ones would."""

import hashlib
import json
import os

import pytest

from xenveil_lab import Guest

pytestmark = [pytest.mark.xen, pytest.mark.long]

DATA = os.urandom(1 << 20)
DRIVE = "-drive if=none,id=disk,format=raw,file=/lab/disk"
KINDS = {
    "storage": ("nvme", "/dev/nvme0n1", f"{DRIVE} -device nvme,drive=disk,serial=1"),
    "usb": ("usb_storage", "/dev/sda", f"{DRIVE} -device qemu-xhci -device usb-storage,drive=disk"),
}
# Modules move only once a second, because QEMU translates their code again after every move.
PERIOD_MS = 1000


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("amd", hvm=True) as running:
        yield running


def make(host, kind, arguments):
    keys = f'type = "hvm"; vga = "none"; vnc = 0; device_model_args = {json.dumps(arguments.split())}'
    host.run(f"""
        rm -rf {kind}; xenveil driver-domain {kind} -o {kind} --without khide --period {PERIOD_MS}
        echo '{keys}; cmdline += " swiotlb=4096,force"' >>{kind}/{kind}.cfg
    """)


def reader(host, name, kind):
    guest = Guest(
        host, name, args="adelie.period_ms=0", disk=[f"backend={kind},vdev=xvda,access=ro,target={KINDS[kind][1]}"]
    )
    host.put(f"/lab/{kind}/{name}.cfg", guest.config().encode())
    return guest


@pytest.mark.parametrize("kind", KINDS)
def test_two_clients_read_one_disk_through_a_moving_driver(host, kind):
    driver, _, arguments = KINDS[kind]
    host.put("/lab/disk", DATA)
    make(host, kind, arguments)
    clients = [reader(host, name, kind) for name in ("one", "two")]
    host.run(f"xenveil start {kind}")
    for client in clients:
        client.find()
        client.wait_until_ready()
        assert client.run("md5sum </dev/xvda") == f"{hashlib.md5(DATA).hexdigest()}  -"
    server = Guest(host, kind)
    assert server.layers()["adelie"]["modules"][driver]["moves"]
    assert "Call Trace" not in server.console()
    host.run(f"xenveil stop {kind}")


def test_device_without_a_driver_is_named(host):
    make(host, "storage", "-device ahci")
    result = host.attempt("xenveil start storage")
    assert (result.status, "no driver has taken the PCI device 8086:2922" in result.output) == (1, True)
