# SPDX-License-Identifier: MIT
"""The host's policy binds every start, reboot and restore."""

import json

import pytest

from support.probing import assert_refused
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

PATH = "/etc/xenveil/policy.conf"
POLICY = '# Ours\nkaslr = "base"\nrequire = "kaslr"\nexempt = "legacy-*,win*"\n'


@pytest.fixture(scope="module")
def shared_host(boot_host):
    with boot_host("amd") as running:
        running.run("mkdir -p /etc/xenveil")
        yield running


@pytest.fixture
def host(shared_host):
    shared_host.put(PATH, POLICY.encode())
    yield shared_host
    shared_host.run(f"rm -f {PATH} *.saved")
    shared_host.destroy_guests()


def mode(guest):
    """The mode of the guest's layout record, or None."""
    record = guest.host.attempt(f"cat /var/lib/xen/userdata-d.{guest.domid}.*.xenveil-layout")
    return None if record.status else json.loads(record.output)["mode"]


def is_randomized(guest):
    return guest.symbols("_stext")["_stext"] != 0xFFFFFFFF81000000 or "1000000-" not in guest.run(
        "grep 'Kernel code' /proc/iomem"
    )


def reboot(guest):
    guest.run("(sleep 1; reboot -f) >/dev/null 2>&1 &")


def test_guest_without_keys_follows_the_policy_of_each_boot(host):
    host.put(PATH, b"\xef\xbb\xbf" + POLICY.replace("\n", "\r\n").encode())
    with Guest(host, "work") as guest:
        assert (mode(guest), is_randomized(guest)) == ("base", True)
        assert guest.layers()["kaslr"]["requested"]

        # A restore keeps what the guest booted with, and a reboot takes what the policy says by then.
        guest.xl("save", "work.saved")
        host.put(PATH, b'require = "fgkaslr"')
        assert_refused(guest, f"{PATH}:1: this host requires fgkaslr", result=host.attempt("xl restore work.saved"))
        host.put(PATH, b'kaslr = "function"')
        host.run("xl restore work.saved")
        guest.find()
        assert mode(guest) == "base"
        reboot(guest)
        guest.wait_for_next_boot()
        assert mode(guest) == "function"


def test_guest_from_before_the_policy_neither_arrives_nor_reboots_against_it(host):
    host.run(f"rm {PATH}")
    with Guest(host, "work", kaslr="off") as guest:
        assert (mode(guest), is_randomized(guest)) == (None, False)
        host.run("xl save work work.saved; xl restore work.saved")
        guest.find()
        assert host.run("head -c 9999 work.saved | grep -ac xenveil.kaslr || true") == "0\n", "stock Xen must take it"
        host.put(PATH, b"require = kaslr")
        reboot(guest)
        host.run("until grep -q 'this host requires kaslr' /var/log/xen/xl-work.log; do sleep 1; done", 120)
    host.put(PATH, POLICY.encode())
    restored = host.attempt("xl restore work.saved")
    assert_refused(guest, "saved without kaslr", result=restored)
    assert "kaslr=base from a host's policy.conf" in restored.output


def test_key_overrides_a_default_and_not_the_minimum(host):
    guest = Guest(host, "work", kaslr="off")
    assert_refused(guest, f"{PATH}:3: this host requires kaslr")
    host.put(PATH, b'kaslr = "base"')
    assert (guest.create("-p").status, mode(guest)) == (0, None)
    guest = Guest(host, "other", kaslr="off", device_model_args=["xenveil.kaslr=function"])
    assert (guest.create("-p").status, mode(guest)) == (0, "function")


def test_only_an_exempt_pv_guest_starts(host):
    assert_refused(Guest(host, "old", type="pv"), "kaslr does not work for PV guests")
    with Guest(host, "legacy-1", type="pv") as guest:
        assert guest.run("cat /sys/hypervisor/guest_type") == "PV"


def test_broken_policy_refuses_every_guest(host):
    host.put(PATH, POLICY.encode() + b"khdie = 1\n")
    for guest in Guest(host, "legacy-1"), Guest(host, "work", kaslr="base"):
        assert_refused(guest, f'{PATH}:5: there is no key "khdie"')
