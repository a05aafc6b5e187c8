# SPDX-License-Identifier: MIT
"""A shuffled kernel works as an unshuffled one does, and keeps its order to itself. On QEMU alone."""

import re

import pytest

from support import BUILD, images
from support.probing import PROBES, STOCK_TEXT, PlainProbed, assert_healthy, run_workload
from xenveil_lab import Kernel, PlainGuest, make_initrd

pytestmark = pytest.mark.qemu

VMLINUZ = BUILD / "guest/vmlinuz"
TRACING = "cd /sys/kernel/debug/tracing\n"
WATCHED = ("vfs_read", "vfs_write", "commit_creds", "tcp_sendmsg", "shmem_fault", "do_exit", "kfree", "sock_alloc")
AS_NOBODY = "chmod 755 /; echo nobody:x:65534:65534::/:/bin/sh >/etc/passwd; su nobody -c"


@pytest.fixture(scope="module")
def initrd(tmp_path_factory):
    files = [PROBES / "guest-probe", PROBES / "probe.ko", *Kernel().modules("dummy")]
    return make_initrd(tmp_path_factory.mktemp("initrd") / "initrd", files=files)


def backtrace(guest, probe):
    guest.run("dmesg -c")
    assert guest.probe(probe) == b""
    log = guest.run("dmesg -c")
    return re.findall(r"^(?:RIP: 0010:| )(\w[\w.]*\+0x[0-9a-f]+)/", log, re.M)


def module_order(guest):
    """Returns the dummy module's functions by address. /proc/kallsyms lists them in the order of the module's file."""
    lines = guest.run("insmod /dummy.ko; grep ' t dummy_.*dummy]' /proc/kallsyms | sort; rmmod dummy").splitlines()
    return tuple(line.split()[2] for line in lines if "_module" not in line)


def exercise(guest):
    """Exercises the kernel, and returns the results that must not depend on the order of its functions."""
    assert_healthy(guest)
    seen = {"fixups": guest.probe("fixups") + guest.probe("zeropad")}
    seen["backtraces"] = [backtrace(guest, probe) for probe in ("warn", "core_warn")]

    # A kprobe is placed by name, and listed by address.
    symbols = guest.symbols(*WATCHED)
    for name in WATCHED:
        listed = guest.run(f"{TRACING}echo p:one {name} >kprobe_events; cat ../kprobes/list; echo >kprobe_events")
        assert listed.split()[:3:2] == [f"{symbols[name]:x}", f"{name}+0x0"]
    guest.run("grep -v ] /proc/kallsyms >/run/listing; cut -c 1-16 /run/listing | sort -c")
    seen["ftrace sites"] = guest.run(f"{TRACING}grep -v __ftrace_invalid available_filter_functions | sort | md5sum")

    guest.run(f"{TRACING}echo ksys_write vfs_write probe_zeropad >set_ftrace_filter; echo function >current_tracer")
    guest.probe("zeropad")
    trace = guest.run(f"{TRACING}cat trace; echo nop >current_tracer")
    assert "vfs_write <-ksys_write" in trace
    assert "probe_zeropad <-run_write" in trace

    event = "events/sched/sched_process_exec/enable"
    assert "filename=/guest-probe" in guest.run(
        f"{TRACING}echo 1 >{event}; /guest-probe kexec; echo 0 >{event}; cat trace"
    )
    seen["jump labels"] = [guest.probe("jump_label", on) for on in (1, 0)]
    seen["static calls"] = [guest.probe("static_call", which) for which in (1, 2, 0)]
    for mode in "full", "voluntary":
        guest.run(f"echo {mode} >/sys/kernel/debug/sched/preempt")
        run_workload(guest, 1)
    assert_healthy(guest)
    return seen


def seen_by_nobody(guest):
    guest.run("insmod /dummy.ko")
    seen = guest.run(
        f"{AS_NOBODY} 'id -u; md5sum /proc/kallsyms /sys/kernel/notes; head -n 3 /proc/kallsyms;"
        " grep dummy /proc/modules; dmesg; head -c 1 /dev/kmsg; true'; rmmod dummy"
    )
    assert seen.startswith("65534\n")
    assert seen.count("0" * 16 + " ") == 3
    assert "klogctl: Operation not permitted" in seen
    return seen


def order_of(guest):
    symbols = guest.symbols("_stext", *WATCHED)
    return symbols["_stext"], tuple(symbols[name] - symbols["_stext"] for name in WATCHED)


@pytest.fixture(scope="module")
def control(initrd):
    """The results of an unshuffled boot, with the kernel as it was linked."""
    with PlainProbed(VMLINUZ, initrd, "nokaslr") as guest:
        assert module_order(guest) == module_order(guest)
        found = {"order": order_of(guest), "nobody": seen_by_nobody(guest), "works": exercise(guest)}
    assert found["works"]["fixups"] == b"\1" * 6 + b"end" + bytes(5)
    assert all(trace[-1].startswith("entry_SYSCALL_64") and len(trace) > 5 for trace in found["works"]["backtraces"])
    return found


def watch(guest):
    """What the tests compare between boots. Only root's listing of kallsyms is by address."""
    return {
        "order": order_of(guest),
        "log": guest.run("dmesg"),
        "modules": (module_order(guest), module_order(guest)),
        "nobody": seen_by_nobody(guest),
        "works": exercise(guest),
        "root": guest.run("cut -c 18- /run/listing | md5sum"),
    }


@pytest.fixture(scope="module")
def shuffled(initrd, tmp_path_factory, long):
    """The results of one shuffled boot for each seed, counting from 1."""
    found = []
    for seed in range(1, 21 if long else 3):
        image = images.randomize(VMLINUZ, tmp_path_factory.getbasetemp() / "shuffled", "--seed", f"{seed:x}")
        with PlainProbed(image, initrd, "xenveil.require=kaslr,fgkaslr", memory=128) as guest:
            found.append(watch(guest))
    return found


def test_every_order_works(control, shuffled):
    assert len({boot["order"][1] for boot in (control, *shuffled)}) == len(shuffled) + 1
    for boot in shuffled:
        first, second = boot["modules"]
        assert (first != second, sorted(first)) == (True, sorted(second))
        assert boot["works"] == control["works"]


def test_not_even_the_boot_messages_hold_an_address_of_the_code(shuffled):
    for boot in shuffled:
        text = boot["order"][0]
        assert text != STOCK_TEXT
        addresses = [int(word, 16) for word in re.findall(r"ffffffff[0-9a-f]{8}", boot["log"])]
        assert [address for address in addresses if 0 <= address - text < 64 << 20] == []


def test_root_sees_the_order_and_others_do_not(control, shuffled):
    assert [boot["nobody"] for boot in shuffled] == [control["nobody"]] * len(shuffled)
    assert len({boot["root"] for boot in shuffled}) == len(shuffled)


def test_bzimage_is_shuffled_and_picks_its_own_base(initrd, control, shuffled, tmp_path):
    image = images.randomize(VMLINUZ, tmp_path / "kernel", "--seed", "1", "--format", "bzimage")
    with PlainProbed(image, initrd, "xenveil.require=kaslr,fgkaslr") as guest:
        assert exercise(guest) == control["works"]
        assert order_of(guest)[1] == shuffled[0]["order"][1]


@pytest.mark.parametrize("name", ["debian-6.1", "debian-6.12"])
def test_base_mode_of_a_distribution_kernel(initrd, tmp_path, name):
    with PlainGuest(images.randomize(Kernel(name).folder / "vmlinuz", tmp_path / "kernel"), initrd) as guest:
        assert guest.symbols("_stext")["_stext"] != STOCK_TEXT
        run_workload(guest, 1)
