# SPDX-License-Identifier: MIT
"""On two CPUs, a kernel with hidden code still works, and still patches itself."""

import errno
import os
import re

import pytest

from support.probing import (
    NOP,
    PAGE,
    TWO_CPUS,
    Probed,
    address_of,
    assert_healthy,
    read_function,
    run_workload,
    scan_text,
)

pytestmark = pytest.mark.xen

TRACING = "cd /sys/kernel/debug/tracing\n"


@pytest.fixture(scope="module")
def guest(boot_host):
    with (
        boot_host("intel", **TWO_CPUS) as host,
        Probed(host, "smp", args="xenveil.require=khide,fgkaslr", khide=1, kaslr="function", vcpus=2) as running,
    ):
        yield running


@pytest.fixture(scope="module", autouse=True)
def at_boot(guest):
    """The kernel's log and what 'xenveil status' says, before any test has run."""
    assert_healthy(guest)
    return guest.run("dmesg -c"), guest.layers()["khide"], guest.counters()


@pytest.fixture
def reads_no_code(guest):
    """The kernel's own business must not look like an attack, nor raise a warning."""
    before = guest.counters()
    yield before
    after = guest.counters()
    assert [after[key] - before[key] for key in ("emulated_reads", "refused_writes", "refused_other")] == [0, 0, 0]
    assert_healthy(guest)


def test_text_is_sealed_before_init(guest, at_boot):
    log, status, counters = at_boot
    assert log.index("KHide: kernel code is execute-only") < log.index("Run /init as init process")
    text = guest.symbols("_stext", "_etext")
    assert status["state"] == "sealed"
    assert status["hidden_pages"] * PAGE >= text["_etext"] - text["_stext"]
    # The kernel has read once to check the seal, and the probe module eight times to look at its init code.
    assert status["emulated_reads"] == 1 + 8
    names = {"declared_data_bytes": "data_bytes", "patch_sites": "sites", "memory_limit_bytes": "allowance"}
    assert {name: status[name] for name in names} == {name: counters[field] for name, field in names.items()}


def test_workload_runs_with_mitigations_on(guest, reads_no_code):
    mitigations = guest.run("cd /sys/devices/system/cpu/vulnerabilities; cat meltdown mds")
    assert "PTI" in mitigations
    assert "Clear CPU buffers" in mitigations
    assert guest.run("nproc") == guest.host.run("xl info nr_cpus").strip() == "2"
    run_workload(guest)


def test_both_cpus_read_only_nops(guest, long):
    assert scan_text(guest, PAGE if long else 8)[1] <= guest.counters()["data_bytes"]
    reader = address_of(guest, "copy_from_kernel_nofault") & -PAGE
    both = guest.run(f"for c in 1 2; do taskset $c /guest-probe read {reader:x} 1000 >/tmp/$c & done; wait; cat /tmp/?")
    assert bytes.fromhex(both) == NOP * 2 * PAGE


@pytest.mark.parametrize(("probe", "place"), [("warn", "probe_warn"), ("core_warn", "refcount_warn_saturate")])
def test_warn_is_survived(guest, reads_no_code, probe, place):
    assert guest.probe(probe) == b""
    log = guest.run("dmesg -c")
    assert re.search(rf"WARNING: CPU: .* {place}\+", log)
    assert re.search(r"^ run_write\+", log, re.M)
    assert "Code: hidden by KHide" in log


def test_exception_fixup_needs_no_decoding(guest, reads_no_code):
    assert guest.probe("zeropad") == b"end" + bytes(5)


def test_jump_labels_of_a_module(guest, reads_no_code):
    assert [guest.probe("jump_label", on) for on in (1, 0, 1)] == [b"\1\1\1", b"\0\0\0", b"\1\1\1"]
    assert guest.counters()["patches"] - reads_no_code["patches"] >= 9


def test_code_is_patched_while_the_other_cpu_runs_it(guest, reads_no_code):
    guest.host.run(f"xl vcpu-pin {guest.domid} 0 0; xl vcpu-pin {guest.domid} 1 1")
    trace = guest.run(
        f"{TRACING}taskset -p 1 $$ >/dev/null; echo '*_sys_getppid' >set_ftrace_filter\n"
        "taskset 2 /guest-probe loop syscall 100000000 & busy=$!\n"
        "usleep 10000; echo function >current_tracer; usleep 1000; kill $busy; echo 0 >tracing_on\n"
        "head -n 20 per_cpu/cpu1/trace; echo nop >current_tracer; echo 1 >tracing_on; echo >set_ftrace_filter"
    )
    guest.host.run(f"xl vcpu-pin {guest.domid} all all")
    assert re.search(r"guest-probe-\d+ +\[001\].*_sys_getppid <-", trace), trace


def test_static_calls_of_a_module(guest, reads_no_code):
    assert [guest.probe("static_call", which) for which in (1, 2, 0, 1)] == [b"\1\1\7", bytes(3), bytes(3), b"\1\1\7"]


def test_static_calls_of_the_core(guest, reads_no_code):
    for mode in "full", "none", "voluntary":
        assert f"({mode})" in guest.run(f"cd /sys/kernel/debug/sched; echo {mode} >preempt; cat preempt")
        run_workload(guest, 1)
    assert guest.counters()["patches"] - reads_no_code["patches"] > 1000


def test_tracepoints(guest, reads_no_code):
    switch = "events/sched/sched_process_exec/enable"
    trace = guest.run(f"{TRACING}echo >trace; echo 1 >{switch}; /guest-probe kexec; echo 0 >{switch}; cat trace")
    assert "filename=/guest-probe" in trace


def test_ftrace_of_the_core_and_a_module(guest, reads_no_code):
    guest.run(f"{TRACING}echo vfs_write probe_zeropad >set_ftrace_filter; echo function >current_tracer")
    guest.probe("zeropad")
    trace = guest.run(f"{TRACING}cat enabled_functions trace; echo nop >current_tracer; echo >set_ftrace_filter")
    assert "vfs_write <-ksys_write" in trace
    assert "probe_zeropad <-run_write" in trace


@pytest.mark.long
def test_every_function_can_be_traced_under_load(guest, reads_no_code):
    trace = guest.run(
        f"{TRACING}/guest-probe loop fork 20 & echo function_graph >current_tracer; wait $!\n"
        "echo 0 >tracing_on; head -n 50 trace; echo nop >current_tracer; echo 1 >tracing_on"
    )
    assert "() {" in trace
    assert guest.counters()["patches"] - reads_no_code["patches"] > 40000


@pytest.fixture
def kprobe(guest):
    yield guest.run(f"{TRACING}echo p:ppid __x64_sys_getppid >kprobe_events; cat events/kprobes/ppid/id")
    guest.run(f"{TRACING}echo >kprobe_events")


def test_perf_counts_an_entry_kprobe_and_samples(guest, reads_no_code, kprobe):
    hits, sampled = map(int, guest.run(f"/guest-probe perf {kprobe}").split())
    assert hits == 100
    assert sampled > 0


def test_ebpf_runs_and_its_code_is_counted_as_readable(guest, reads_no_code, kprobe):
    assert guest.run(f"/guest-probe bpf {kprobe} 0 0; /guest-probe bpf {kprobe} 1 0") == "0\n100"
    guest.run(f"/guest-probe bpf {kprobe} 1 1000000 & echo $! >/run/bpf; sleep 1")
    during = guest.counters()["readable_pages"]
    guest.run("kill $(cat /run/bpf); sleep 1")
    assert during > reads_no_code["readable_pages"]


def test_what_cannot_work_fails_plainly(guest, reads_no_code):
    middle = guest.attempt(f"{TRACING}echo p:middle vfs_write+5 >kprobe_events")
    assert os.strerror(errno.EOPNOTSUPP) in middle.output
    assert guest.run("/guest-probe kexec") == str(errno.EPERM)
    assert os.strerror(errno.EPERM) in guest.attempt("echo disk >/sys/power/state").output
    log = guest.run("dmesg")
    for feature in "a kprobe other than at a function's entry", "kexec", "hibernation":
        assert f"KHide: {feature} is not possible while code is hidden; it needs khide = 0" in log


def test_only_declared_forms_at_declared_sites(guest):
    assert [errno.errorcode.get(error) for error in guest.probe("rules", address_of(guest, "vfs_write"))] == [
        None,  # a NOP at a function's entry
        "EPERM",  # a return there
        "ENOENT",  # a NOP one byte further
        "EPERM",  # releasing the core
        "EEXIST",  # hiding it twice
        "EPERM",  # a one-time registration after the seal
        "EPERM",  # exporting code
        "EPERM",  # enabling KHide anew
    ]
    assert read_function(guest, "vfs_write") == NOP * 64


@pytest.mark.parametrize(
    "which", range(5), ids=["populate_over", "populate_over_both", "move_away", "grant_away", "grant_over"]
)
def test_refused_mapping_changes_nothing(guest, which):
    assert list(guest.probe("refused_mapping", which)) == [True, 0, errno.EPERM, 0xC3]


def test_unmapping_a_page_flushes_only_the_view(guest):
    """If the host p2m needed a flush as well as the view, the next VM entry would flush every guest's translations."""
    gfn = int.from_bytes(guest.probe("spare_gfn"), "little")
    dump = guest.host.run(
        f"xl pause {guest.domid}; dom0-probe replace {guest.domid} {gfn:x}\n"
        f"xl dmesg -c >/dev/null; xl debug-keys K; xl dmesg; xl unpause {guest.domid}"
    )
    assert re.search(r"flushes pending: view {[01].*}, host p2m {}", dump), dump
