# SPDX-License-Identifier: MIT
"""A saved guest comes back with its code hidden and as it was last patched, or it does not come back."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.hidden import SETTINGS, assert_protected
from support.probing import Probed, assert_refused
from support.save_files import SaveFile, write_at
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

KEPT = ("state", "hidden_pages", "declared_data_bytes", "patch_sites", "guest_reported")


@dataclass
class Saved:
    guest: Probed
    # What 'xenveil status' said of the guest just before it was saved.
    layers: dict
    # A copy of dom0's /lab/life.saved.
    path: Path


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel") as running:
        yield running
        running.run("rm -f *.saved")


@pytest.fixture(scope="module")
def saved(host, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "life.saved"
    with Probed(host, "life", **SETTINGS) as guest:
        guest.probe("jump_label", 1)
        layers = guest.layers()
        host.run("touch life.saved; chmod 644 life.saved")
        guest.xl("save", "life.saved")
    host.get("life.saved", path)
    return Saved(guest, layers, path)


@pytest.fixture
def guest(saved):
    """The saved guest, which is not running. It is destroyed afterwards if the test restores it."""
    yield saved.guest
    saved.guest.destroy()


def test_file_is_for_root_alone(host, saved):
    assert host.run("stat -c %a life.saved") == "600\n"


def test_restore_cannot_drop_khide(host, guest):
    without = host.attempt("grep -v khide life.cfg >bare.cfg; xl restore bare.cfg life.saved")
    assert_refused(guest, "saved with its code hidden", "khide = 1", result=without)


def test_restore_cannot_add_integrity(host, guest):
    more = host.attempt("(cat life.cfg; echo integrity = 1) >more.cfg; xl restore more.cfg life.saved")
    assert_refused(guest, "saved without integrity", "integrity = 0", result=more)


def test_later_default_of_integrity_waits_for_a_boot(host, guest):
    host.run("echo integrity = 1 >later.conf; XENVEIL_POLICY=later.conf xl restore life.saved")
    guest.find()
    layers = guest.layers()
    assert layers["khide"]["active"]
    assert layers["integrity"] == {"requested": False, "active": False, "source": "xen", "state": "off"}


def test_restored_guest_is_as_it_was(host, guest, saved):
    host.run("xl restore life.saved")
    guest.find()
    before, after = saved.layers, guest.layers()
    assert (after["kaslr"], after["fgkaslr"]) == (before["kaslr"], before["fgkaslr"])
    assert [after["khide"][key] for key in KEPT] == [before["khide"][key] for key in KEPT]
    # The label is on already, so nothing is patched now: the code came back as it was last patched.
    assert guest.probe("jump_label", 1) == b"\1\1\1"
    assert_protected(guest)


def test_save_file_with_a_changed_byte_is_refused(host, guest, saved, long):
    file, draw = SaveFile("life.saved", saved.path.read_bytes()), random.Random(1)
    record = file.record
    # The first change makes the record's length 4 GiB, the second makes its version 1, and the third hits the code.
    changes = [(record[7], 0xFF), (record[8], 3), (draw.choice(record), 1)]
    if long:
        places = [*record[:24], *record[-8:], *draw.sample(record, 8)]
        changes += [(offset, draw.randrange(1, 256)) for offset in places]
    for offset, bits in changes:
        host.run(file.flip(offset, bits))
        result = host.attempt("xl restore life.saved")
        host.run(file.flip(offset, 0))
        assert_refused(guest, result=result)
        assert re.search("is corrupt|probably corrupt|cut short|Unrecognised record", result.output), result.output


@pytest.mark.parametrize("version", [2, 1])
def test_save_file_that_is_cut_short_is_refused(host, guest, saved, version, long):
    file = SaveFile("cut.saved", saved.path.read_bytes())
    host.run("cp life.saved cut.saved")
    if version == 1:
        host.run(f"{file.to_version_1()}; xl restore cut.saved")
        guest.find()
        assert_protected(guest)
        guest.destroy()
        # Version 1 has no checksum, so a forged layout could end the JSON object of its line in the history early.
        layout = file.record[20]
        result = host.attempt(f"{write_at(file.name, layout, b'0}')}; xl restore cut.saved")
        assert_refused(guest, "is corrupt", result=result)
    cuts = random.Random(version).sample(file.record, 20 if long else 1)
    if long:
        cuts += [file.record.start, file.record.start + 4, file.record.stop - 1]
    for size in sorted(cuts, reverse=True):
        result = host.attempt(f"truncate -s {size} cut.saved; xl restore cut.saved")
        assert_refused(guest, "cut short", "restore from a complete copy", result=result)


@pytest.mark.parametrize(
    ("vendor", "stock", "cause"),
    [
        ("amd", False, "khide needs Intel VT-x with EPT"),
        pytest.param("intel", True, "Unrecognised record 0x78760001", marks=pytest.mark.long),
    ],
)
def test_host_that_cannot_enforce_it_refuses_the_saved_guest(boot_host, saved, vendor, stock, cause):
    with boot_host(vendor, stock=stock, kernels=(), files={"/lab/life.saved": saved.path}, shared=False) as host:
        assert_refused(Guest(host, "life"), cause, result=host.attempt("xl restore life.saved"))
