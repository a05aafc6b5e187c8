# SPDX-License-Identifier: MIT
"""What happens to a guest reaches Debian's own journald, the hooks and the metrics."""

import json
import re
import subprocess

import pytest

from support import BUILD
from support.debian_root import make_root
from support.probing import PLAIN_FUNCTION, address_of
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

ADDRESS = r"ffff[0-9a-f]{12}"
START_JOURNAL = """
mount /dev/lab-disk /mnt; for folder in dev proc sys; do mount -o bind /$folder /mnt/$folder; done
mkdir -p /mnt/run/systemd/journal; mount -t cgroup2 none /mnt/sys/fs/cgroup
echo 78766c62000040008000000000000001 >/mnt/etc/machine-id
setsid chroot /mnt /lib/systemd/systemd-journald >/dev/null 2>&1 </dev/null &
until [ -S /mnt/run/systemd/journal/stdout ]; do sleep 0.1; done
mkdir -p /etc/xenveil/hooks.d
"""
START_WATCHER = """
setsid sh -c '(JOURNAL_STREAM=0:0 xenveil watch --poll 2 2>&1 & echo $! >watcher.pid; wait) |
    tee -a watch.log | chroot /mnt systemd-cat -t xenveil-watch' >/dev/null 2>&1 </dev/null &
"""
HOOK = b'#!/bin/sh\necho "$XENVEIL_GUEST $XENVEIL_EVENT $XENVEIL_FUNCTION" >>/lab/hook.log\n'
CRASH = "(echo c >/proc/sysrq-trigger) >/dev/null 2>&1"


@pytest.fixture(scope="module")
def host(boot_host, tmp_path_factory):
    disk = make_root(tmp_path_factory.mktemp("journal"), "debian", "400M")
    with boot_host("intel", disk=disk, shared=False) as running:
        running.run(START_JOURNAL)
        running.put("/etc/xenveil/hooks.d/note.sh", HOOK)
        running.run(f"chmod +x /etc/xenveil/hooks.d/*; touch hook.log watch.log\n{START_WATCHER}")
        wait_for(running, "watching 0 guests")
        yield running
        assert "Traceback" not in running.run("cat watch.log")


def wait_for(host, words, path="watch.log"):
    host.run(f"until grep -q '{words}' {path}; do grep Traceback -A30 watch.log && exit 1; sleep 0.5; done", 600)


def journal(host, guest):
    """The guest's lines in the journal, each with its priority."""
    lines = host.run("chroot /mnt journalctl -t xenveil-watch -o json --output-fields=MESSAGE,PRIORITY").splitlines()
    entries = map(json.loads, lines)
    return [(int(each["PRIORITY"]), each["MESSAGE"]) for each in entries if each["MESSAGE"].startswith(guest)]


def record(host, guest):
    return json.loads(host.run(f"cat /var/lib/xenveil/events/{guest}.json"))["kinds"]


def test_read_and_crash_are_known_after_the_restart_beside_a_guest_that_floods(host):
    protected = {"kaslr": "function", "khide": 1, "on_crash": "restart"}
    with Guest(host, "work", **protected) as guest, Guest(host, "noisy", **protected) as noisy:
        # This is the control: a boot, with the kernel's check of its seal, is no event.
        assert host.run("cat hook.log; ls /var/lib/xenveil/events 2>/dev/null || true") == ""

        noise = r"printf '<0>\033[2J\033]0;work\007\n' >/dev/kmsg"
        read = f"/guest-probe read {address_of(noisy, PLAIN_FUNCTION):x} 40"
        noisy.run(f"(while {read}; do {noise}; sleep 0.05; done) >/dev/null 2>&1 &")
        wait_for(host, "noisy read", "hook.log")

        first = guest.domid
        guest.run(f"(sleep 0.2; /guest-probe read {address_of(guest, PLAIN_FUNCTION):x} 8; {CRASH}) >/dev/null 2>&1 &")
        guest.wait_for_next_boot()
        wait_for(host, "work read", "hook.log")
        wait_for(host, "work crash", "hook.log")
        metrics = host.run("xenveil metrics") + "\n"

    (_, blocked), (_, crashed) = lines = sorted(journal(host, "work"))
    assert [priority for priority, _ in lines] == [2, 3]
    assert re.fullmatch(
        rf"work \(domain {first}\): KHide blocked a read .* [-0-9]+ [:0-9]+, from copy_from_kernel_nofault", blocked
    )
    assert f"work (domain {first}): it crashed" in crashed
    assert "work read copy_from_kernel_nofault" in host.run("cat hook.log").splitlines()

    assert re.search(r'^xenveil_events_total{guest="work",kind="read"} [1-9]', metrics, re.M)
    assert 'xenveil_events_total{guest="work",kind="crash"} 1.0' in metrics
    assert 'xenveil_layer_active{guest="work",layer="khide"} 1.0' in metrics
    assert "xenveil_watcher_up 1.0" in metrics
    subprocess.run([BUILD / "lab/promtool/promtool", "check", "metrics"], input=metrics, text=True, check=True)

    kept = record(host, "work")
    assert any("Kernel panic" in line for line in kept["crash"]["entries"][0]["console"])
    assert re.search(ADDRESS, kept["read"]["entries"][0]["address"])
    assert host.run("stat -c %a /var/lib/xenveil/events /var/lib/xenveil/events/work.json").split() == ["700", "600"]
    assert not re.search(f"{ADDRESS}|\033", metrics + host.run("cat watch.log hook.log"))

    minutes = float(host.run("cut -d ' ' -f 1 /proc/uptime")) // 60 + 1
    assert len(journal(host, "noisy")) <= minutes < record(host, "noisy")["read"]["total"] / 100
    host.run("until [ $(xl list | wc -l) = 2 ]; do sleep 0.5; done", 120)


def test_refusals_and_late_moves_are_reported(host):
    assert Guest(host, "typo", kaslr="bsae").create().status
    wait_for(host, 'typo: it was refused .*unknown setting "kaslr=bsae"')

    with Guest(host, "slow") as guest:
        # A module's first period is never counted as late, so the pause must come after it.
        guest.run(
            "insmod /dummy.ko; (while usleep 2000; do cat /proc/net/dev; done) >/dev/null 2>&1 &\n"
            "while grep -qE '^dummy moves=[123] ' /proc/adelie; do sleep 0.05; done"
        )
        host.run("xl pause slow; sleep 1; xl unpause slow")
        wait_for(host, "slow .* a module moved late")


@pytest.mark.long
def test_xen_keeps_events_while_no_watcher_runs(host):
    host.run("kill $(cat watcher.pid); while [ -d /proc/$(cat watcher.pid) ]; do sleep 0.5; done")
    assert "xenveil_watcher_up 0.0" in host.run("xenveil metrics")
    with Guest(host, "unseen", kaslr="base", khide=1) as guest:
        guest.run(f"/guest-probe read {address_of(guest, PLAIN_FUNCTION):x} 8")
    host.run(f"sleep 2\n{START_WATCHER}")
    wait_for(host, "unseen read copy_from_kernel_nofault", "hook.log")
    assert "a watcher runs already" in host.attempt("xenveil watch").output
