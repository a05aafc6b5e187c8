# SPDX-License-Identifier: MIT
"""A guest stays protected through all that xl can do to it while it runs."""

import re

import pytest

from support.hidden import SETTINGS, assert_protected
from support.integrity import balloon
from support.moving import moves
from support.probing import Probed, free_pages
from xenveil_lab import Guest

pytestmark = pytest.mark.xen


def migrate(guest, options=""):
    return guest.host.attempt(f"xl migrate -s '' {options} {guest.name} 'xl migrate-receive' 2>&1", 1800)


def migrate_under_load(guest, times):
    """The load writes memory, patches code, and hides and releases a module, while Xen copies."""
    guest.run(
        "rm -f /run/stop /run/stopped; event=/sys/kernel/debug/tracing/events/sched/sched_process_exec/enable\n"
        "(while [ ! -e /run/stop ]; do"
        " /guest-probe loop file 2 && echo 1 >$event && insmod /dummy.ko && sleep 0.1 &&"
        " echo 0 >$event && rmmod dummy || echo failed >>/run/load; done; touch /run/stopped) >/dev/null 2>>/run/load &"
    )
    for _ in range(times):
        old = guest.domid
        result = migrate(guest)
        assert result.status == 0, result.output
        guest.find()
        assert guest.domid != old
        assert_protected(guest)
    assert guest.run("touch /run/stop; until [ -e /run/stopped ]; do sleep 0.1; done; cat /run/load") == ""


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel") as running:
        yield running


@pytest.fixture(scope="module")
def life(host):
    return Probed(host, "life", on_crash="restart", **SETTINGS)


@pytest.fixture
def guest(life):
    """The guest is shared between tests, and is booted again if one has destroyed it."""
    if not life.find():
        assert life.create().status == 0
        life.wait_until_ready()
    return life


def unpopulated_pages(guest):
    dump = guest.host.run("xl dmesg -c >/dev/null; xl debug-keys q; xl dmesg")
    return int(re.search(rf"(?s)information for domain {guest.domid}:.*?PoD entries=(\d+)", dump)[1])


@pytest.fixture
def fresh_guest(life, request):
    life.destroy()
    return request.getfixturevalue("guest")


def test_populate_on_demand(fresh_guest):
    guest = fresh_guest
    before = unpopulated_pages(guest)
    guest.run("dd if=/dev/urandom of=/tmp/fill bs=1M count=8; rm /tmp/fill")
    assert unpopulated_pages(guest) < before
    assert_protected(guest)


@pytest.mark.long
def test_ballooning(guest):
    balloon(guest, 84, 124, 96)
    assert_protected(guest)


@pytest.mark.long
def test_vcpu_hotplug(guest):
    guest.xl("vcpu-set --ignore-host", "2")
    guest.run("until echo 1 >/sys/devices/system/cpu/cpu1/online; do sleep 0.1; done 2>/dev/null")
    assert guest.run("nproc; taskset 2 /guest-probe loop fork 2 >/dev/null") == "2"
    assert_protected(guest)
    guest.xl("vcpu-set --ignore-host", "1")
    guest.run("until [ $(nproc) = 1 ]; do sleep 0.1; done")


@pytest.mark.long
def test_pause(guest):
    guest.xl("pause")
    assert guest.layers()["khide"]["active"]
    guest.xl("unpause")
    assert_protected(guest)


@pytest.mark.long
def test_source_runs_on_when_the_target_refuses(host, guest):
    host.run("(cat life.cfg; echo khide_memory = 1) >tight.cfg")
    old = guest.domid
    result = migrate(guest, "-C tight.cfg")
    assert result.status != 0
    assert "exceeds khide_memory" in result.output
    assert guest.find()
    assert guest.domid == old
    assert_protected(guest)
    # As on stock Xen, xl no longer restarts a guest that has been suspended once. Later tests need it to.
    guest.destroy()


def test_live_migration_under_load(guest):
    migrate_under_load(guest, 1)

    # Each load of the module has ended a rest. If the suspend had lost such a wake-up, nothing would move again.
    guest.run("insmod /dummy.ko; sleep 0.2")
    before = moves(guest)["dummy"]
    guest.run("cat /sys/class/net/dummy0/statistics/tx_packets; sleep 0.2")
    assert moves(guest)["dummy"] > before
    guest.run("rmmod dummy")


@pytest.mark.long
def test_reboot(guest):
    guest.xl("reboot")
    guest.wait_for_next_boot()
    assert_protected(guest)


@pytest.mark.long
def test_crash(guest):
    guest.run("(sleep 0.5; echo c >/proc/sysrq-trigger) &")
    guest.wait_for_next_boot()
    assert_protected(guest)


def test_soft_reset_is_refused(guest):
    refused = guest.host.attempt(f"dom0-probe soft-reset {guest.domid}; xl dmesg | tail -n 20")
    guest.destroy()
    assert "KHide rules out soft reset" in refused.output


def test_xen_gets_all_its_memory_back(host, life, long):
    # A host that has not run a guest yet still has a few pages to give back.
    if not life.domid:
        with Guest(host, "first", **SETTINGS):
            pass
    before = free_pages(host)
    for _ in range(20 if long else 1):
        with Guest(host, "brief", args="xenveil.require=khide", **SETTINGS):
            assert int(host.run("dom0-probe free-pages 0")) < before
    assert free_pages(host) == before


@pytest.mark.long
def test_migrations_leave_no_code_behind(host, guest):
    # A host that has not migrated a guest yet still has a few pages to give back.
    migrate_under_load(guest, 1)
    before = free_pages(host)
    with Probed(host, "moving", **SETTINGS) as moving:
        migrate_under_load(moving, 5)
    assert free_pages(host) == before
