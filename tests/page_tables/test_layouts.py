# SPDX-License-Identifier: MIT
"""What user mode can probe, compared from boot to boot, on a CPU with PCID and under KHide and function shuffling."""

import itertools
import json
from pathlib import Path

import pytest

from support import visible_map
from support.probing import NOP, SELFTESTS, Probed, assert_healthy, audit, layout_of, run_selftests, run_workload
from support.surveying import BOTH, FLARE_ALONE, STOCK_PTI
from xenveil_lab import Kernel, LabError

pytestmark = [pytest.mark.xen, pytest.mark.long]

SETTINGS = {"khide": 1, "kaslr": "function", "memory": 160, "vcpus": 1, "maxvcpus": 2}
CR4_PCID = 1 << 17
BALLOON = "/sys/devices/system/xen_memory/xen_memory0/info/current_kb"
MODULE_CODE = 0xFFFFFFFFD0000000
MODULE_STEPS = ("insmod /dummy.ko; insmod /fuse.ko", "rmmod dummy fuse probe")


@pytest.fixture(scope="module")
def host(boot_host):
    files = {"/lab/visible_map.py": Path(visible_map.__file__)}
    with boot_host("intel", files=files, extras=[*Kernel().modules("fuse"), *SELFTESTS]) as running:
        yield running


def maps_of(guest, pti, pcid):
    """Returns what user mode can probe with the probe module loaded, then with two more modules, and then with none."""
    found = []
    for step in "true", *MODULE_STEPS:
        # Init code is freed by a worker.
        guest.run(f"{step}; sleep 0.1")
        answer = json.loads(guest.host.run(f"python3 visible_map.py {guest.domid} {'pti' if pti else 'plain'}"))
        assert bool(answer["cr4"] & CR4_PCID) == pcid
        found.append(answer["map"])
    return found


def boots(host, args, count):
    """Boots the guest `count` times, and yields it with whether it uses PCID, which every second boot does."""
    for number in range(count):
        pcid = number % 2 == 0
        with Probed(host, "probed", args=args if pcid else f"{args} nopcid", **SETTINGS) as guest:
            yield guest, pcid


def leaked(report, sense=None):
    leaks = report["page_tables"]["ranges"].items()
    return {name: leak["leaked_bits_by"][sense] if sense else leak["leaked_bits"] for name, leak in leaks}


def assert_lives_on(guest):
    """Puts the guest through ballooning, vCPU hotplug and an NMI. The selftests cover signals and 32-bit programs."""
    for megabytes in 128, 160:
        guest.xl("mem-set", str(megabytes))
        guest.run(f"until [ $(( ($(cat {BALLOON}) + 512) / 1024 )) = {megabytes} ]; do sleep 0.1; done")
    guest.xl("vcpu-set --ignore-host", "2")
    guest.run("until echo 1 >/sys/devices/system/cpu/cpu1/online; do sleep 0.1; done 2>/dev/null")
    guest.run("taskset 2 /guest-probe loop fault 20; echo 0 >/sys/devices/system/cpu/cpu1/online")
    guest.run("echo 1 >/sys/devices/system/cpu/cpu1/online; taskset 2 /guest-probe loop fork 2")
    guest.xl("vcpu-set --ignore-host", "1")
    guest.run("until [ $(nproc) = 1 ]; do sleep 0.1; done")

    guest.run("/guest-probe loop syscall 100000000 >/dev/null & echo $! >/run/busy")
    guest.xl("trigger", "nmi")
    guest.run("until dmesg | grep -q 'Dazed and confused'; do sleep 0.01; done; kill $(cat /run/busy)")

    run_workload(guest, 2)
    assert guest.probe("stack") == b"\0\1\0"
    assert set(guest.run("dmesg | grep -o 'W+X mappings: [a-zA-Z]*'").splitlines()) == {"W+X mappings: passed"}
    assert_healthy(guest)


@pytest.fixture(scope="module")
def control(host):
    """Boots with stock PTI, and returns how the selftests end on this emulator, the layout, and the visible map."""
    with Probed(host, "control", args=STOCK_PTI, **SETTINGS) as guest:
        return run_selftests(guest), layout_of(guest), maps_of(guest, True, True)[0]


def test_stock_pti_shows_the_image_and_the_direct_map(control):
    selftests, layout, seen = control
    print(selftests)
    assert [selftests[name] for name in ("sigreturn_32", "sigreturn_64", "single_step_syscall_32")] == [0, 0, 0]
    assert layout.text <= seen["image"][0][0] < layout.text + (32 << 20)
    assert layout.direct_map <= seen["regions"][0][0] < layout.direct_map + (1 << 30)


def test_lazarus_shows_the_same_in_every_boot(host, control, long):
    layouts, maps = set(), []
    for guest, pcid in boots(host, "", 8 if long else 2):
        layouts.add(layout_of(guest))
        report = audit(guest, "--expect kaslr,fgkaslr,khide,lazarus")
        assert (report["failed"], set(leaked(report).values())) == ([], {0})
        if len(layouts) <= (2 if long else 1):
            assert_lives_on(guest)
            # The selftests run last, because on Bochs they make any kernel warn of a single step, Debian's too.
            assert run_selftests(guest) == control[0]
        maps += maps_of(guest, True, pcid)

    assert len(layouts) * 3 == len(maps)
    assert maps == [maps[0]] * len(maps)
    assert {name for name, runs in maps[0].items() if runs} <= {"fixed", "global fixed"}


def test_flare_shows_the_same_pages_in_every_boot(host, control, long):
    maps = []
    for guest, pcid in boots(host, FLARE_ALONE, 8 if long else 2):
        report = audit(guest, "--expect kaslr,fgkaslr,khide,flare")
        print(leaked(report))
        assert (report["failed"], leaked(report, "presence")["image"]) == ([], 0)
        assert [leaked(report)[name] for name in ("modules", "direct_map", "vmemmap")] == [0, 0, 0]
        assert leaked(report)["image"] < 4.1
        if not maps:
            assert guest.probe("peek", MODULE_CODE) == NOP * 8
            assert_lives_on(guest)
            # The selftests run last, because on Bochs they make any kernel warn of a single step, Debian's too.
            assert not long or run_selftests(guest) == control[0]
        maps += maps_of(guest, False, pcid)

    for seen, moving_modules in zip(maps, itertools.cycle((0, 2, 0))):
        assert visible_map.merged(run[:2] for run in seen["image"]) == [list(visible_map.RANGES["image"])]
        # Whether a page is writable cannot be probed.
        runs = visible_map.merged(run[:6] for run in seen["modules"])
        assert visible_map.merged([*run[:3], *run[4:]] for run in runs) == [
            [0xFFFFFFFFC0000000, 0xFFFFFFFFFF000000, 4096, False, True]
        ]
        # Data is NX, and so is the home of each module that moves.
        *homes, data = (run[:2] for run in runs if run[3])
        assert (len(homes), data) == (moving_modules, [0xFFFFFFFFDF800000, 0xFFFFFFFFFF000000])


def test_jump_into_a_hidden_dummy_oopses(host):
    with (
        Probed(host, "jump", args=BOTH, **SETTINGS) as guest,
        pytest.raises(LabError, match="(?s)Oops: int3.*probe_jump.*Kernel panic"),
    ):
        guest.probe("jump", MODULE_CODE)
