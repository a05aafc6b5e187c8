# SPDX-License-Identifier: MIT
"""A guest on a host whose memory runs out, and then fails."""

import errno
import re

import pytest

from support.probing import NOP, Probed, assert_healthy, read_function
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

PAGES_PER_MIB = 256
MEMORY, ALLOWANCE = 96, 64
EXPORT = 66
AUTOBALLOON = """echo 'autoballoon = "{}"' >/etc/xen/xl.conf"""


def free_now(host):
    return int(host.run("dom0-probe free-pages 0"))


def take_memory(filler, keep=0):
    filler.host.run(f"dom0-probe take-memory {filler.domid} {keep:x}")
    assert free_now(filler.host) <= keep


def dump(host):
    return host.run("xl dmesg -c >/dev/null; xl debug-keys K; xl dmesg")


def wait_until_freed(guest):
    guest.host.run(f"while xl list {guest.domid} >/dev/null 2>&1; do sleep 1; done; sleep 1")


def assert_hides_a_module(guest):
    guest.run("insmod /dummy.ko")
    assert read_function(guest, "dummy_xmit") == read_function(guest) == NOP * 64
    guest.run("rmmod dummy")
    assert_healthy(guest)


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel", machine_check=True, shared=False) as running:
        yield running


@pytest.fixture(scope="module")
def filler(host):
    """A second guest, which never runs. It takes so much memory that less than KHide's allowance stays free."""
    guest = Guest(host, "filler", memory=MEMORY)
    assert guest.create("-p").status == 0
    take_memory(guest, ALLOWANCE * PAGES_PER_MIB // 2)
    return guest


@pytest.fixture(scope="module")
def squeezed(host):
    return Probed(host, "squeezed", khide=1, memory=MEMORY, khide_memory=ALLOWANCE, on_crash="preserve")


@pytest.fixture
def guest(host, squeezed, filler):
    """The guest under test. Autoballooning makes room for it, and the filler takes what is free before it runs.

    The guest is shared between tests, and is booted again if one has destroyed it.
    """
    if not squeezed.find():
        take_memory(filler, ALLOWANCE * PAGES_PER_MIB // 2)
        host.run(AUTOBALLOON.format("on"))
        created = squeezed.create("-p")
        host.run(AUTOBALLOON.format("off"))
        assert created.status == 0, created.output
        # Any guest needs a few free pages from Xen as it boots, for its grants and event channels.
        take_memory(filler, 64)
        squeezed.xl("unpause")
        squeezed.wait_until_ready()
    take_memory(filler)
    return squeezed


def test_guest_is_refused_if_its_allowance_cannot_be_reserved(host, filler):
    take_memory(filler, ALLOWANCE * PAGES_PER_MIB // 2)
    before, domains = free_now(host), int(host.run("xl list | wc -l"))
    refused = Guest(host, "refused", khide=1, memory=MEMORY, khide_memory=ALLOWANCE)
    result = refused.create()
    assert result.status != 0
    assert re.search(f"xenveil: the host cannot reserve {ALLOWANCE} MiB.* lower khide_memory", result.output)
    host.run(f"while [ $(xl list | wc -l) -gt {domains} ]; do sleep 1; done; sleep 1")
    assert free_now(host) >= before - 8


def test_guest_seals_and_loads_modules_when_nothing_is_free(host, guest):
    assert "KHide: kernel code is execute-only" in guest.run("dmesg | grep KHide")
    assert_hides_a_module(guest)
    assert free_now(host) == 0


def test_longest_list_of_sites_needs_nothing_from_the_host(host, guest):
    before = dump(host)
    assert free_now(host) == 0
    assert guest.probe("most_sites") == b""
    assert re.search(r"KHide uses \d+ ", before)[0] in dump(host)


@pytest.mark.long
@pytest.mark.parametrize(
    "move",
    ["xl save squeezed saved; xl restore saved", "xl migrate -s '' squeezed 'xl migrate-receive'"],
    ids=["restore", "migration"],
)
def test_reserve_comes_with_the_guest(host, guest, filler, move):
    # Saving any guest needs a little free memory in Xen, so dom0 gives some up.
    host.run("xl mem-set 0 $(($(xenstore-read /local/domain/0/memory/target) / 1024 - 8)); sleep 2")
    old = guest.domid
    host.run(f"{AUTOBALLOON.format('on')}; {move}; {AUTOBALLOON.format('off')}", 1800)
    assert guest.find()
    assert guest.domid != old
    host.run("while [ $(xl list | wc -l) -gt 4 ]; do sleep 1; done; sleep 1")
    guest.run("true")
    take_memory(filler)
    assert_hides_a_module(guest)


def test_memory_error_crashes_only_the_guest_and_its_reserve_is_given_back(host, guest, filler):
    frames = re.search(r"gfn (?P<gfn>\w+):.* code mfn (?P<code>\w+), first shadow mfn (?P<shadow>\w+)", dump(host))
    for frame in "code", "shadow":
        log = host.run(f"xl dmesg -c >/dev/null; dom0-probe memory-error 0 {frames[frame]}; xl dmesg")
        assert f"d{guest.domid}: KHide: memory error in hidden gfn {frames['gfn']}" in log
        states = [each.xl("list").split()[-2] for each in (guest, filler)]
        assert ["c" in state for state in states] == [True, False]
        # After the error, neither an export nor a foreign mapping may read the bad frame again.
        assert int(host.run(f"dom0-probe khide {guest.domid} {EXPORT:x}")) == errno.EIO
        assert (host.attempt(f"dom0-probe map {guest.domid} {frames['gfn']}").status != 0) == (frame == "shadow")

    before = free_now(host)
    guest.destroy()
    wait_until_freed(guest)
    assert free_now(host) - before > (MEMORY + ALLOWANCE) * PAGES_PER_MIB
