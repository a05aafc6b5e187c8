# SPDX-License-Identifier: MIT
"""Every way into and out of the kernel works through LAZARUS's stubs, which hold nothing of the layout."""

import struct

import pytest

from support.probing import PAGE, assert_healthy, linked_address, run_selftests
from support.surveying import STOCK_PTI
from support.user_view import WIDTHS, outcomes
from xenveil.paging.ranges import is_randomized_range

pytestmark = pytest.mark.qemu

BASE = 0xFFFFFFFFFF800000
DATA = BASE + 16 * PAGE


def offset_of(label):
    return linked_address(label) - linked_address("lazarus_stubs")


@pytest.fixture(scope="module")
def guest(boot):
    with boot("") as running:
        yield running


@pytest.fixture(scope="module")
def control(boot):
    with boot(STOCK_PTI) as running:
        yield running


def test_linuxs_selftests_end_as_under_stock_pti(guest, control):
    """QEMU's CPU is AMD's, where 32-bit programs enter by SYSCALL. test_layouts.py has Intel's SYSENTER."""
    results = run_selftests(guest)
    assert results == run_selftests(control)
    assert_healthy(guest)
    assert_healthy(control)
    assert [results[name] for name in ("sigaltstack_32", "syscall_nt_32", "syscall_nt_64")] == [0, 0, 0]


@pytest.mark.parametrize(("loop", "stub"), [("syscall", "lazarus_exit_sysretq"), ("fault", "lazarus_exit_iret")])
def test_nmi_in_an_exit_stub(boot, loop, stub):
    """The NMI arrives after the stub's write to CR3, so the stub leaves on the kernel's page tables."""
    with boot("", options=("-smp", "2")) as guest:
        guest.run(
            f"taskset -p 1 $PPID; (while taskset 2 /guest-probe loop {loop} 2000; do :; done; echo died >/run/died)"
            " >/dev/null 2>&1 &"
        )
        after_cr3 = (offset_of(stub) + 3) << 32 | offset_of(stub) + 16
        assert [struct.unpack("<III", guest.probe("nmis", after_cr3))[2] for _ in range(10)] == [1] * 10
        assert guest.run("sleep 0.3; ls /run/died 2>/dev/null || true") == ""
        assert_healthy(guest)


def entry_state(guest):
    survey = guest.survey()
    frames = (survey.tables.translate(survey.user_root, BASE + page * 4096) for page in range(16))
    return survey.entry_addresses()["the IDT's gates"], guest.read([frame for frame in frames if frame is not None])


def test_idt_and_stubs_are_the_same_in_every_boot(boot, guest, control):
    gates, code = entry_state(guest)
    assert gates == {BASE + 32 * vector for vector in range(256)}
    assert len(code) == offset_of("lazarus_gates") // 4096
    with boot("mitigations=off pti=off") as other:
        assert entry_state(other) == (gates, code)
    assert all(map(is_randomized_range, entry_state(control)[0]))


def test_ordinary_user_learns_nothing_at_any_byte_of_the_entry_pages(guest, control):
    """Each byte answers just as an unmapped address does, in another boot with another layout and no stubs."""
    for bits in WIDTHS:
        unmapped = outcomes(control, BASE, 16, bits)
        for start, size in (BASE, offset_of("lazarus_stubs_end")), (DATA, PAGE):
            assert outcomes(guest, start, size, bits) == unmapped
    assert_healthy(guest)


def test_single_step_in_a_stub_is_noticed(guest):
    """Linux overlooks only the steps after SYSENTER, which test_layouts.py covers."""
    after_push = BASE + 15 * 32 + 1
    assert int.from_bytes(guest.probe("step"), "little") == after_push
    assert_healthy(guest)
