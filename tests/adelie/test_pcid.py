# SPDX-License-Identifier: MIT
"""Moves under PTI on a CPU with PCID, which QEMU lacks. A round flushes one way with INVPCID, and another without.

Bochs empties its TLB whenever the PCID changes, so an entry left under another PCID would not show here.
"""

import pytest

from support.moving import ask, numbers, set_period
from support.probing import PROBES, assert_healthy
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

# There are more processes than Linux has PCIDs, so each PCID is in use and is taken over again and again.
CALLERS = 8
CALLS = 20


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel", extras=[PROBES / "mover.ko", PROBES / "unmoved.ko"]) as running:
        yield running


@pytest.fixture(scope="module", params=[1, 0], ids=["invpcid", "no invpcid"])
def guest(host, request):
    with Guest(host, "switcher", args="pti=on", cpuid=f"host,invpcid={request.param}") as running:
        flags = running.run("grep -m 1 ^flags /proc/cpuinfo").split()
        assert {"pti", "pcid"} <= set(flags)
        assert ("invpcid" in flags) == request.param
        yield running


@pytest.mark.parametrize(("module", "moving"), [("mover", True), ("unmoved", False)])
def test_many_processes_call_a_module_and_its_old_address_goes(guest, module, moving):
    set_period(guest, 1)
    guest.run(f"insmod /{module}.ko")
    first = numbers(guest, "where")[0]
    answers = guest.run(
        f"for caller in $(seq {CALLERS}); do for call in $(seq {CALLS}); do\n"
        "exec 3<>/sys/kernel/debug/mover; echo where 0 >&3; read -r code rest <&3 || true; echo $code; usleep 1000\n"
        "done >/run/calls.$caller & done; wait; cat /run/calls.*"
    ).split()
    assert len(answers) == CALLERS * CALLS
    assert len(set(answers)) >= CALLS / 2 if moving else set(answers) == {f"{first:x}"}
    assert bool(ask(guest, "mapping", first)) != moving
    guest.run("rmmod mover")
    assert_healthy(guest)
