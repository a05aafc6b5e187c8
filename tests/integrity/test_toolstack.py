# SPDX-License-Identifier: MIT
"""Integrity is in force and stays so through a save, or the guest does not run."""

import json

import pytest

from support import tiny_kernels
from support.probing import assert_refused, audit
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

KEYS = {"khide": 1, "integrity": 1, "memory": 96}
NO_MBEC = "integrity needs mode-based execute control", "set integrity = 0"


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel") as running:
        yield running
        running.run("rm -f whole.saved whole.conf less.cfg")


@pytest.fixture(scope="module")
def saved(host):
    """A guest that is now in dom0's whole.saved, and what status said of its integrity before."""
    with Guest(host, "whole", args="xenveil.require=integrity", **KEYS) as guest:
        layer = guest.layers()["integrity"]
        guest.xl("save", "whole.saved")
    return guest, layer


def test_status_has_xens_word(saved):
    _, layer = saved
    assert layer["constant_pages"] > 0
    assert layer == {
        "requested": True,
        "active": True,
        "source": "xen",
        "state": "sealed",
        "constant_pages": layer["constant_pages"],
        **dict.fromkeys(("refused_fetches", "refused_writes", "refused_registers"), 0),
    }


def test_restore_cannot_drop_it(host, saved):
    less = host.attempt("grep -v '^integrity' whole.cfg >less.cfg; xl restore less.cfg whole.saved")
    assert_refused(saved[0], "saved with integrity", "integrity = 1", result=less)


def test_restored_guest_has_it(host, saved):
    guest, before = saved
    host.run("xl restore whole.saved")
    guest.find()
    try:
        guest.run("true")
        assert guest.layers()["integrity"] == before
        assert audit(guest, "--expect khide,integrity")["failed"] == []
    finally:
        guest.destroy()


def test_kernel_without_it_is_refused(host, tmp_path):
    kernel = tiny_kernels.write_without_integrity(tmp_path / "older")
    assert_refused(Guest(host, "older", kernel=kernel, **KEYS), "does not support integrity", "XENVEIL_INTEGRITY=y")


@pytest.mark.parametrize(("khide", "state"), [(0, "off"), (1, "waiting")])
def test_default_follows_khide(host, khide, state):
    host.put("/lab/whole.conf", b"khide = 1\nintegrity = 1\n")
    guest = Guest(host, "follower", khide=khide)
    host.put("/lab/follower.cfg", guest.config().encode())
    host.run("XENVEIL_POLICY=/lab/whole.conf xl create -q -p /lab/follower.cfg")
    guest.find()
    layer = guest.layers()["integrity"]
    guest.destroy()
    assert (layer["requested"], layer["state"]) == (bool(khide), state)


@pytest.mark.long
def test_host_without_mbec_refuses_it_and_runs_khide(boot_host, host, saved, tmp_path):
    host.get("whole.saved", tmp_path / "whole.saved")
    files = {"/lab/whole.saved": tmp_path / "whole.saved"}
    with boot_host("intel", xen_args=["ept=no-mbec"], files=files, shared=False) as older:
        assert_refused(Guest(older, "refused", **KEYS), *NO_MBEC)
        assert_refused(Guest(older, "whole"), *NO_MBEC, result=older.attempt("xl restore whole.saved"))
        assert json.loads(older.attempt("xenveil doctor --json 2>/dev/null").output)["failed"] == ["integrity"]
        with Guest(older, "hidden", khide=1) as guest:
            assert guest.layers()["khide"]["active"]
