# SPDX-License-Identifier: MIT
"""Every way to read code gets the shadow or an error. With khide = 0 the same probe gets the code."""

import re

import pytest

from support.probing import (
    NOP,
    PAGE,
    PLAIN_FUNCTION,
    Probed,
    address_of,
    assert_healthy,
    linked_bytes,
    read_function,
    read_kernel,
    scan_text,
)

pytestmark = pytest.mark.xen

CPU_READERS = ("load", "direct_map", "alias", "cross_into", "movs", "lods", "cmps", "sse", "avx", "gather")
XEN_READERS = ("hypercall", "grant_copy", "mmio")


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel") as running:
        yield running


@pytest.fixture(scope="module", params=[0, 1], ids=["control", "khide"])
def hidden(request):
    return request.param


@pytest.fixture(scope="module")
def guest(host, hidden):
    with Probed(host, "reader", args="nox2apic", khide=hidden) as running:
        yield running
        assert_healthy(running)


@pytest.fixture(scope="module")
def targets(guest, hidden):
    """A page of the core and one of a module, each with what a read of it should give."""
    found = {}
    for name, address in guest.symbols(PLAIN_FUNCTION, "probe_fuzz").items():
        code = NOP * PAGE if hidden else read_kernel(guest, address & -PAGE, PAGE)
        assert hidden or len(set(code)) > 50
        found[name] = address & -PAGE, code
    return found


@pytest.fixture(params=[PLAIN_FUNCTION, "probe_fuzz"], ids=["core", "module"])
def target(request, targets):
    return targets[request.param]


@pytest.fixture
def page(target):
    return target[0]


@pytest.fixture
def expected(target):
    return target[1]


def test_kcore_shows_a_function(guest, hidden):
    assert read_function(guest) == (NOP * 64 if hidden else linked_bytes(PLAIN_FUNCTION))


def test_kcore_shows_every_page(guest, hidden, long):
    """Each read of hidden code costs an exit, so the quick suite reads only one page whole: the one with data in it."""
    pages, other_bytes, pages_with_code = scan_text(guest, PAGE if long else 16)
    if hidden:
        canary = address_of(guest, "khide_canary")
        assert read_kernel(guest, canary & -PAGE, PAGE).replace(NOP, b"") == b"xenveil!"
        # The canary's eight bytes start two bytes into its instruction.
        assert other_bytes == sum((canary + 2 + n) % PAGE < (PAGE if long else 16) for n in range(8))
        assert guest.counters()["data_bytes"] == len("xenveil!")
    else:
        assert pages_with_code > 0.95 * pages


def test_declared_data_reads_right(guest, hidden):
    around = NOP * 2 if hidden else b"\x48\xb8"
    assert read_kernel(guest, address_of(guest, "khide_canary"), 10) == around + b"xenveil!"


def test_core_code_that_reads_its_own_page_carries_on(guest, hidden):
    """/proc/kcore copies with copy_from_kernel_nofault(), so that function reads its own page here."""
    assert (read_function(guest, "copy_from_kernel_nofault") == NOP * 64) == hidden


def test_an_instruction_that_reads_itself_carries_on(guest, hidden):
    assert guest.probe("self") == (NOP * 7 if hidden else bytes.fromhex("488b05f9ffffff"))


@pytest.mark.parametrize("reader", CPU_READERS + XEN_READERS)
def test_reader(guest, page, expected, reader):
    got = guest.probe(reader, page)
    assert len(got) >= 2
    assert got == expected[: len(got)]


def test_read_out_of_the_page(guest, page, expected):
    assert guest.probe("cross_out_of", page) == expected[-4:]


def test_foreign_map(host, guest, page, expected):
    assert bytes.fromhex(host.run(f"dom0-probe map {guest.domid} {guest.gfn(page):x}")) == expected[:64]


def test_grant_map(host, guest, page, expected):
    reference = int.from_bytes(guest.probe("grant", page), "little")
    assert bytes.fromhex(host.run(f"dom0-probe map-grant {guest.domid} {reference:x}")) == expected[:64]


def test_port_io(host, guest, hidden, page, expected):
    host.run("xl dmesg -c")
    assert guest.probe("port", page) == b""
    logged = re.sub(r"\n\(d\d+\) ", "", host.run("xl dmesg")).split("port<")[1].split(">port")[0]
    assert re.findall("[A-Za-z0-9]", logged) == re.findall("[A-Za-z0-9]", expected[:128].decode("latin-1"))
    assert (logged == "") == hidden


def test_page_table_walk(guest, hidden):
    assert guest.probe("walk") == ("EFAULT" if hidden else b"walked!!")


def test_write(guest, hidden):
    before = guest.counters()["refused_writes"]
    assert guest.probe("write") == ("EFAULT" if hidden else bytes(8) + b"\xc3" * 56)
    assert guest.counters()["refused_writes"] == before + hidden


def test_emulated_writes_fault_where_they_reach_the_page(guest, hidden):
    """Each number is how many bytes that write leaves unwritten when the page is hidden."""
    writes = {"movs": 4, "movs down": 4, "ins": 4, "movs from MMIO": 4, "store across MMIO": 8, "stos across MMIO": 4}
    before = guest.counters()["refused_writes"]
    undone = {name: guest.probe("emulated_write", which)[0] for which, name in enumerate(writes)}
    assert undone == (writes if hidden else dict.fromkeys(writes, 0))
    assert not hidden or guest.counters()["refused_writes"] == before + len(writes)


def test_ioreq_server_gets_the_writes_to_a_page_that_it_protects(host, guest):
    gfn = int.from_bytes(guest.probe("spare_gfn"), "little")
    host.run(
        f"dom0-probe watch {guest.domid} {gfn:x} >watch.log 2>&1 & echo $! >watch.pid\n"
        "until [ -s watch.log ]; do usleep 10000; done"
    )
    stored = [guest.probe("store", value) for value in (0xA1, 0xA2)]
    log = host.run("kill $(cat watch.pid); until grep -q done watch.log; do usleep 10000; done; cat watch.log")
    host.run("rm watch.log")
    assert (stored, log.split()) == ([bytes(8)] * 2, ["watching", "a1", "a2", "done"])
    assert guest.probe("store", 0xA3) == b"\xa3" + bytes(7)


def test_giving_a_page_back_and_repopulating_it(guest, hidden):
    got = guest.probe("repopulate")
    assert got == b"\0\0" + NOP if hidden else got[:2] == b"\1\1"


def test_exchanging_a_frame_is_not_a_path(guest):
    """KHide has no hook in XENMEM_exchange, because Xen allows that call only to PV guests."""
    assert guest.probe("exchange") == "ENOTSUP"


def test_moving_a_frame(guest, hidden):
    assert guest.probe("remap") == ("EPERM" if hidden else b"\xc3" * 64)


def test_released_code_is_destroyed(guest, hidden):
    assert guest.probe("release") == (bytes(64) if hidden else b"\xc3" * 64)


def test_init_code_of_a_module(guest, hidden):
    assert guest.run("dmesg | grep 'init code reads'").endswith("90" * 8) == hidden


@pytest.mark.parametrize(
    ("feature", "named"), [("mem_access", "vm_event"), ("vm_event", "vm_event"), ("altp2m", "altp2m")]
)
def test_other_users_of_the_p2m_are_refused_by_name(host, guest, hidden, feature, named):
    error = int(host.run(f"xl dmesg -c >/dev/null; dom0-probe {feature} {guest.domid} 100 2>/dev/null"))
    assert (error != 0) == hidden
    assert bool(re.search(f"KHide rules out .*{named}", host.run("xl dmesg"))) == hidden


def test_blocked_reads_are_counted_and_logged_with_the_reader(host, guest, hidden):
    target, reader = address_of(guest, PLAIN_FUNCTION), address_of(guest, "copy_from_kernel_nofault")
    before = guest.counters()["emulated_reads"]
    host.run("sleep 1; xl dmesg -c")
    read_kernel(guest, target & -8, 800)
    reports = re.findall(r"KHide: blocked a read of hidden code, from (\w+)", host.run("xl dmesg"))
    assert len(reports) == hidden
    if hidden:
        assert 0 <= int(reports[0], 16) - reader < 0x200
        assert guest.counters()["emulated_reads"] == before + 100
