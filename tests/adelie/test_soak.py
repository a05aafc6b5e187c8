# SPDX-License-Identifier: MIT
"""Modules move on a small kernel that checks its locks, and takes only signed and compressed modules."""

import lzma
import re
from pathlib import Path

import pytest

from support.moving import (
    DEVICE_DRIVERS,
    SET_UP_DEVICES,
    TRANSFERS,
    moves,
    new_data,
    report,
    set_period,
    transfer,
    with_devices,
)
from support.probing import assert_healthy
from support.subjects import SMALL_CONFIG, side_kernel
from xenveil_lab import Kernel, PlainGuest, make_initrd

pytestmark = [pytest.mark.qemu, pytest.mark.long]

# The soak counts the moves of all modules together. QEMU translates their code again after each move, which makes them
# slow under load.
MOVES = 200_000
# Memory in use may grow by this many KiB, as the kernel's caches and the pools vary. Leaking a page at every move would
# add 800 MiB.
SLACK = 1024


@pytest.fixture(scope="module")
def kernel():
    side_kernel("checked", SMALL_CONFIG.read_text(), Path(__file__).with_name("debug.config").read_text())
    return Kernel("checked")


def test_signed_and_compressed_module_moves(kernel, tmp_path):
    (packed,) = kernel.modules("fuse")
    signed = lzma.decompress(packed.read_bytes())
    assert signed.endswith(b"~Module signature appended~\n")
    (tmp_path / "changed.ko").write_bytes(signed.replace(b"fuse_dev_read", b"fuse_dev_reed"))
    files = [packed, tmp_path / "changed.ko", Kernel().folder.parent / "probes/guest-probe"]
    with PlainGuest(kernel.folder / "vmlinuz", make_initrd(tmp_path / "initrd", files=files)) as guest:
        assert "rejected" in guest.attempt("insmod /changed.ko").output
        assert guest.run(f"/guest-probe insmod /{packed.name}") == "0"
        guest.run("for _ in 1 2 3; do : </dev/fuse; sleep 0.2; done")
        assert moves(guest)["fuse"] > 2
        assert "no symbol version" not in guest.run("dmesg")


def usage(guest):
    """KiB in use, apart from the pools' stacks. This includes Adelie's page tables, which PageTables does not count."""
    text = guest.run("cd /proc/sys/vm; sync; echo 3 >drop_caches; sleep 3; echo >stat_refresh; cat /proc/meminfo")
    found = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+)", text)}
    # Each stack takes 28 KiB: four pages, and three pages of page tables.
    return found["MemTotal"] - found["MemFree"] - 28 * report(guest)["stacks"]


@pytest.mark.parametrize("preempt", ["voluntary", "full"])
def test_soak(kernel, tmp_path, preempt):
    """Modules make brief calls only on a kernel that does not preempt."""
    drivers, args = (
        kernel.drivers(*DEVICE_DRIVERS),
        f"preempt={preempt} xenveil.require=adelie sysctl.vm.percpu_pagelist_high_fraction=9999",
    )
    with with_devices(kernel.folder / "vmlinuz", drivers, tmp_path, args, ("-smp", "2")) as guest:
        guest.run(SET_UP_DEVICES, 600)
        set_period(guest, 1)

        def load_until(goal):
            rounds = 0
            while sum(moves(guest).values()) < goal:
                checksum = new_data(guest, 2048)
                assert [transfer(guest, path) for path in TRANSFERS] == [checksum] * len(TRANSFERS)
                rounds += 1
            return rounds

        guest.run("ping -q -i 0.01 -s 1400 192.0.2.2 >/dev/null 2>&1 &")
        load_until(MOVES // 4)
        before = usage(guest)
        rounds = load_until(sum(moves(guest).values()) + MOVES)
        after = usage(guest)

        print(f"{rounds} rounds; KiB in use: {before}, then {after}; {report(guest)}")
        assert after < before + SLACK
        assert re.search(r"debug_locks: +1", guest.run("cat /proc/lockdep_stats"))
        assert_healthy(guest)
