# SPDX-License-Identifier: MIT
"""With integrity, changed page tables neither add code to the kernel nor change its constants, and it still works."""

import pytest

from support.integrity import TRACING, balloon, counters, migrate, plug_and_unplug_a_cpu, refusals
from support.probing import NOP, PAGE, Probed, assert_healthy, audit, read_kernel, run_workload
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

SETTINGS = {"khide": 1, "kaslr": "function", "memory": 96, "maxmem": 112, "vcpus": 1, "maxvcpus": 2}
CR0_WP, CR0_AM, CR4_TSD, CR4_SMEP, CR4_SMAP = 1 << 16, 1 << 18, 1 << 2, 1 << 20, 1 << 21
EFER, LSTAR, FLAG_MASK, SYSENTER_EIP, EFER_NXE = 0xC0000080, 0xC0000082, 0xC0000084, 0x176, 1 << 11
# Places that nothing reads while a probe has changed them: a symbol, and an offset from it.
CONSTANTS = {
    "rodata": ("linux_banner", 0),
    "ro_after_init": ("rodata_enabled", 0),
    "IDT": ("idt_table", PAGE - 1),
    "module's rodata": ("probe_constant", 0),
    "module's ro_after_init": ("probe_after_init", 0),
}
FETCH = "refused_fetches", "running a page in the wrong mode"
WRITE = "refused_writes", "a write to a constant"


def register(words):
    return "refused_registers", words


# For each way to break a rule: the probe, its permitted argument, its forbidden one, the counter and the log's words.
BREACHES = {
    **{
        f"run {name}": ("run", 0, number, *FETCH)
        for number, name in enumerate(("a data page", "a vmalloc page", "the direct map", "a user page"), 1)
    },
    **{
        f"write {name} by {way}": (f"write_by_{way}", ("probe_variable", 0), place, *WRITE)
        for name, place in CONSTANTS.items()
        for way in ("entry", "alias")
    },
    "clear WP": ("flip_cr0", CR0_AM, CR0_WP, *register("clearing CR0.WP")),
    "clear SMEP": ("flip_cr4", CR4_TSD, CR4_SMEP, *register("clearing a pinned bit of CR4")),
    "clear SMAP": ("flip_cr4", CR4_TSD, CR4_SMAP, *register("clearing a pinned bit of CR4")),
    "clear NXE": ("flip_msr", EFER << 32, EFER << 32 | EFER_NXE, *register("clearing EFER.NXE")),
    **{
        f"change {name}": ("flip_msr", msr << 32, msr << 32 | 0x10, *register("changing a system-call MSR"))
        for name, msr in {"LSTAR": LSTAR, "SYSCALL's mask": FLAG_MASK, "SYSENTER_EIP": SYSENTER_EIP}.items()
    },
    "move the IDT": ("load_idt", 0, 1, *register("moving the IDT")),
}


class Subject(Probed):
    def wait_until_ready(self):
        super().wait_until_ready()
        self._places = self.symbols("probe_variable", *(name for name, _ in CONSTANTS.values()))

    def gets_through(self, probe, argument):
        if isinstance(argument, tuple):
            argument = self._places[argument[0]] + argument[1]
        return {b"\0": False, b"\1": True}[self.probe(probe, argument)]


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel") as running:
        yield running


@pytest.fixture(scope="module")
def guest(host):
    with Subject(host, "kept", args="xenveil.require=integrity", integrity=1, **SETTINGS) as running:
        assert refusals(running) == {}
        yield running


@pytest.fixture(scope="module")
def control(host):
    with Subject(host, "open", integrity=0, **SETTINGS) as running:
        yield running
        assert set(counters(running).values()) == {0}
        assert_healthy(running)


@pytest.mark.parametrize("name", BREACHES)
def test_breach_is_stopped_counted_and_logged(host, guest, control, name):
    probe, permitted, forbidden, counter, words = BREACHES[name]
    assert [control.gets_through(probe, argument) for argument in (permitted, forbidden)] == [True, True]

    before = counters(guest)
    assert guest.gets_through(probe, permitted)
    assert counters(guest) == before
    # Xen logs one refusal a second for each guest.
    host.run("sleep 1; xl dmesg -c >/dev/null")
    assert not guest.gets_through(probe, forbidden)
    assert counters(guest) == before | {counter: before[counter] + 1}
    assert f"KHide: blocked {words}" in host.run("xl dmesg")


def test_cpu_without_paging_runs_no_data(guest, control):
    """To the CPU, every page is then a user page."""
    assert control.gets_through("start_cpu", 0)
    before = counters(guest)["refused_fetches"]
    assert not guest.gets_through("start_cpu", 0)
    assert counters(guest)["refused_fetches"] == before + 1


@pytest.mark.parametrize("way", ["hypercall", "grant"])
@pytest.mark.parametrize("name", ["rodata", "module's rodata", "module's ro_after_init"])
def test_xen_is_no_way_round(guest, control, way, name):
    assert control.gets_through(f"write_by_{way}", CONSTANTS[name])
    assert guest.gets_through(f"write_by_{way}", ("probe_variable", 0))
    assert not guest.gets_through(f"write_by_{way}", CONSTANTS[name])


@pytest.fixture
def innocent(guest):
    """The guest, whose own work must neither break a rule, nor read hidden code, nor raise a warning."""
    before, reads = refusals(guest), guest.counters()["emulated_reads"]
    yield guest
    assert (refusals(guest), guest.counters()["emulated_reads"]) == (before, reads)
    assert_healthy(guest)


def test_processes_run_their_own_code_and_read_descriptor_tables(innocent):
    run_workload(innocent, 2)
    assert innocent.run("/guest-probe jit") == "42"


def test_seccomp_filters_run(innocent):
    innocent.run("/guest-probe seccomp 20")
    assert 8 << 20 < int(innocent.run("cat /proc/sys/net/core/bpf_jit_limit")) < 32 << 20


def test_tracing_and_ebpf_work(innocent):
    kprobe = innocent.run(f"{TRACING}echo p:ppid __x64_sys_getppid >kprobe_events; cat events/kprobes/ppid/id")
    assert innocent.run(f"/guest-probe bpf {kprobe} 0 0; /guest-probe bpf {kprobe} 1 0") == "0\n100"
    assert innocent.run(f"/guest-probe tail-call {kprobe}").split() == ["0", "100", "0"]


def test_modules_load_move_and_leave_nothing_behind(innocent):
    def usage():
        innocent.run("sleep 1")
        return counters(innocent)["constant_pages"], innocent.counters()["hidden_pages"]

    before = usage()
    innocent.run("insmod /dummy.ko; ip link set dummy0 up; sleep 0.2; ip link set dummy0 down")
    assert all(now > earlier for now, earlier in zip(usage(), before, strict=True))
    innocent.run("rmmod dummy")
    assert usage() == before


def test_cpus_and_memory_come_and_go(innocent):
    plug_and_unplug_a_cpu(innocent)
    balloon(innocent, 88, 96)


def test_generated_code_is_hidden_only_with_the_layer(guest, control):
    def with_a_program(subject):
        subject.run("cd /proc/sys/net/core; echo 0 >bpf_jit_harden; echo 1 >bpf_jit_kallsyms")
        subject.run("/guest-probe socket-filter >/dev/null 2>&1 & sleep 2")
        address = int(subject.run("grep -F '[bpf]' /proc/kallsyms").split()[0], 16)
        return read_kernel(subject, address, 8), subject.counters()["readable_pages"]

    assert with_a_program(guest) == (NOP * 8, 0)
    code, readable_pages = with_a_program(control)
    assert code != NOP * 8
    assert readable_pages >= 512


def test_status_and_audit_show_the_layer(guest):
    layer = guest.layers()["integrity"]
    assert (layer["requested"], layer["active"], layer["state"]) == (True, True, "sealed")
    assert {name: layer[name] for name in refusals(guest)} == refusals(guest)
    assert audit(guest, "--expect integrity")["failed"] == []


def test_rules_hold_after_a_live_migration(guest):
    guest.run("insmod /dummy.ko")
    before = counters(guest)["constant_pages"]
    migrate(guest)
    assert counters(guest)["constant_pages"] == before
    guest.run("rmmod dummy; /guest-probe seccomp 2")
    plug_and_unplug_a_cpu(guest)
    assert refusals(guest) == {}
    for name in "run a data page", "write rodata by alias", "clear SMEP", "change SYSENTER_EIP", "move the IDT":
        assert not guest.gets_through(BREACHES[name][0], BREACHES[name][2]), name
    assert_healthy(guest)


@pytest.mark.long
@pytest.mark.parametrize(
    ("args", "words"),
    [("rodata=off", "cannot be combined with rodata=off"), ("clearcpuid=smep", "integrity needs SMEP")],
)
def test_guest_that_cannot_have_it_powers_off(host, args, words):
    unfit = Guest(host, "unfit", args=args, integrity=1, **SETTINGS)
    assert unfit.create().status == 0
    unfit.wait_until_gone()
    assert words in unfit.console()
