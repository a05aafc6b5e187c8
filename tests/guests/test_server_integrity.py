# SPDX-License-Identifier: MIT
"""Debian with systemd, on the full kernel, does its work without breaking a rule of integrity."""

import re

import pytest

from servers import Server, server_host
from support.integrity import TRACING, balloon, counters, migrate, plug_and_unplug_a_cpu, refusals
from support.moving import report
from support.probing import assert_healthy

pytestmark = [pytest.mark.xen, pytest.mark.long]

SLOW = 1800
# The host must have room for the guest twice, while it migrates.
MEMORY = 448


@pytest.fixture(scope="module")
def booted(boot_host, tmp_path_factory):
    with server_host(boot_host, tmp_path_factory.mktemp("server")) as host:
        guest = Server(host, protected=True, args="cloud-init=disabled")
        guest.text = re.sub(r"memory = \d+", f"memory = {MEMORY}\nmaxvcpus = 2", guest.text)
        with guest:
            guest.attempt("systemctl is-system-running --wait", SLOW)
            yield guest


@pytest.fixture
def server(booted):
    yield booted
    assert counters(booted)["state"] == 2
    assert refusals(booted) == {}
    assert_healthy(booted)


def test_systemd_runs_its_filters_and_no_code_stays_readable(server):
    assert server.run("systemctl is-system-running || systemctl --failed") == "running"
    assert re.search(r"Seccomp:\s+2", server.run("cat /proc/$(pidof systemd-journald)/status"))
    khide = server.layers()["khide"]
    assert (khide["guest_reported"]["readable_executable_pages"], khide["emulated_reads"]) == (0, 1)


def test_jits_of_processes_work(server):
    """grep compiles a Perl expression with the JIT of PCRE2."""
    assert server.run("/guest-probe jit; echo; seq 1000 | grep -cP '^(\\d)\\1+$'").split() == ["42", "18"]


def test_bpftrace_reads_the_kernel_through_trampolines_and_kprobes(server):
    """The file has no owner for signals, so the second program reads through a NULL pointer."""
    kfunc = 'kfunc:do_sys_openat2 /comm == "cat"/ { printf("opened %s\\n", str(uptr(args->filename))); }'
    fixup = 'kfunc:vfs_read /comm == "cat"/ { printf("got %d\\n", args->file->f_owner->uid.val); }'
    kprobe = 'kprobe:vfs_write /comm == "cat"/ { printf("wrote\\n"); }'
    output = server.run(f"bpftrace -e '{kfunc} {fixup} {kprobe}' -c '/bin/cat /etc/fstab' | cat", SLOW)
    assert {"opened /etc/fstab", "got 0", "wrote"} <= set(output.splitlines())


def test_ftrace_works(server):
    """Tracing stops first, because each write of cat would add a line for it to read."""
    trace = server.run(
        f"{TRACING}echo vfs_write >set_ftrace_filter; echo function >current_tracer; echo >/dev/null\n"
        "echo 0 >tracing_on; cat trace; echo nop >current_tracer",
        SLOW,
    )
    assert "vfs_write <-ksys_write" in trace


def test_modules_move(server):
    server.run("modprobe dummy; modprobe nf_tables; sleep 1", SLOW)
    assert all(report(server)["modules"][name]["moves"] > 1 for name in ("dummy", "nf_tables"))


def test_cpus_and_memory_come_and_go(server):
    plug_and_unplug_a_cpu(server)
    balloon(server, MEMORY - 64, MEMORY)


def test_it_migrates(server):
    migrate(server)
    assert server.run("systemd-run --wait -q -P -p SystemCallFilter=@system-service echo filtered", SLOW) == "filtered"
