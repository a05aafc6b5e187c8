# SPDX-License-Identifier: MIT
"""Xen's four drivers, ext4 and fuse, moving in two guests that have every other layer on too."""

import re

import pytest

from support import rings
from support.moving import ask, moves, new_data, report, set_period, transfer
from support.probing import NOP, PROBES, assert_healthy, audit, read_function
from xenveil import LAYERS
from xenveil_lab import Kernel

pytestmark = [pytest.mark.xen, pytest.mark.long]

HIDDEN_WORD = f"{int.from_bytes(NOP * 8):x}"
PEERS = {"front": "192.0.2.1", "back": "192.0.2.2"}
FUNCTIONS = {
    "front": ("blkif_interrupt", "xennet_start_xmit", "ext4_lookup", "fuse_dev_read"),
    "back": ("xen_blkif_schedule", "xenvif_kthread_guest_rx"),
}


@pytest.fixture(scope="module")
def guests(boot_host, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("rings")
    drivers = (Kernel().drivers(*names) for names in (rings.BACK_DRIVERS, rings.FRONT_DRIVERS))
    files = rings.files(scratch, *drivers, [PROBES / "mover.ko"])
    keys = {"kaslr": "function", "khide": 1, "integrity": 1}
    with (
        boot_host("intel", kernels=(), files=files) as host,
        rings.pair(host, scratch.name, f"xenveil.require={','.join(LAYERS)}", **keys) as both,
    ):
        yield both


@pytest.mark.parametrize("period", [20, 5, 1])
def test_data_arrives_whole(guests, period):
    front, back = guests
    for guest in guests:
        set_period(guest, period)
    before = [moves(guest) for guest in guests]

    checksum = new_data(back, 512)
    assert rings.send(back, front, "192.0.2.1", "tee /data | md5sum") == checksum
    assert transfer(front, "ext4") == transfer(front, "fuse") == checksum
    assert rings.send(front, back, "192.0.2.2", "md5sum") == checksum
    for guest, counts in zip(guests, before, strict=True):
        assert all(count > counts[name] for name, count in moves(guest).items())
        assert_healthy(guest)
        set_period(guest, 20)


def test_move_is_no_business_of_xen(guests):
    """Moving the modules changes none of KHide's counters, even while the backends' threads sleep inside them."""
    for guest in guests:
        before, counts = guest.layers()["khide"], moves(guest)
        guest.run(f"ping -q -c 30 -i 0.01 {PEERS[guest.name]}")
        assert all(count >= counts[name] + 10 for name, count in moves(guest).items())
        assert guest.layers()["khide"] == before
        assert {module["generations"] for module in report(guest)["modules"].values()} == {1}


def test_code_reads_as_nops_through_every_alias(guests):
    for guest in guests:
        assert {read_function(guest, f"{name}.moving") for name in FUNCTIONS[guest.name]} == {NOP * 64}
    front = guests[0]
    front.run("insmod /mover.ko")
    assert [ask(front, "leak") for _ in range(3)] == [f"{HIDDEN_WORD} {HIDDEN_WORD}"] * 3
    assert [ask(front, "label", on) for on in (1, 0)] == ["1", "0"]
    assert (ask(front, "warn"), ask(front, "fixups")) == ("survived", "7 -14 -14 100 1")


def test_status_shows_each_module_and_no_address(guests):
    back = guests[1]
    layer = back.layers()["adelie"]
    assert (layer["active"], layer["requested"], set(layer["modules"])) == (True, True, {"xen_blkback", "xen_netback"})
    fields = {"moving", "moves", "late_moves", "period_us", "generations", "oldest_us"}
    assert layer["modules"]["xen_netback"].keys() == fields
    text = back.host.run("xenveil status back")
    assert re.search(r"xen_netback: \d+ moves", text)
    # The kernel's release ends in as many hexadecimal digits.
    assert not re.search("[0-9a-f]{12}", text.replace(back.run("uname -r"), ""))


def test_audit_sees_the_moves_and_their_end(guests):
    back = guests[1]
    passed = audit(back)
    assert (passed["failed"], passed["layers"]["adelie"]["result"]) == ([], "pass")
    set_period(back, 0)
    back.host.run(f"xenstore-write /local/domain/{back.domid}/data/xenveil/adelie on")
    assert audit(back)["failed"] == ["adelie"]
