# SPDX-License-Identifier: MIT
"""A Debian server on the full kernel with every layer does what it did on Debian's kernel."""

import re

import pytest

from servers import Server, server_host
from support.moving import report
from support.probing import assert_healthy, audit

pytestmark = [pytest.mark.xen, pytest.mark.long]

SLOW = 1800
FAR = "ip netns exec far"
PING = f"{FAR} ping -c 1 -W 2 192.0.2.1"


@pytest.fixture(scope="module")
def booted(boot_host, tmp_path_factory):
    with server_host(boot_host, tmp_path_factory.mktemp("server")) as host, Server(host, protected=True) as guest:
        guest.attempt("systemctl is-system-running --wait", SLOW)
        guest.run(
            "head -c 2M /dev/urandom >/srv/data\n"
            "ip netns add far; ip link add near type veth peer name far netns far\n"
            "ip address add 192.0.2.1/24 dev near; ip link set near up\n"
            "ip -n far address add 192.0.2.2/24 dev far; ip -n far link set far up"
        )
        yield guest


@pytest.fixture
def server(booted):
    yield booted
    assert_healthy(booted)


def checksum(server, path):
    return server.run(f"sha256sum <{path}")


def test_no_unit_fails_and_the_audit_passes(server):
    assert server.run("systemctl is-system-running || systemctl --failed") == "running"
    assert "xenveil.require=kaslr,fgkaslr,diversity,khide,lazarus,adelie,integrity" in server.run("cat /proc/cmdline")
    assert audit(server)["failed"] == []


def test_cloud_init_reads_its_iso(server):
    assert server.run("cat /srv/from-the-iso; echo; cat /etc/hostname").split() == ["hello", "named-by-the-iso"]


def test_apparmor_enforces_a_profile(server):
    server.run("echo yes >/srv/allowed; echo no >/srv/denied; cp /bin/cat /usr/local/bin/confined")
    assert "confined (enforce)" in server.run("cat /sys/kernel/security/apparmor/profiles")
    assert server.run("cat /srv/denied") == "no"
    output = server.run("confined /srv/allowed /srv/denied 2>&1 </dev/null | cat")
    assert output.splitlines() == ["yes", "confined: /srv/denied: Permission denied"]


def test_auditd_logs(server):
    server.run("touch /srv/watched; auditctl -w /srv/watched -p w -k watched; echo >/srv/watched")
    assert "success=yes" in server.run(
        "until grep 'SYSCALL.*key=\"watched\"' /var/log/audit/audit.log; do sleep 1; done"
    )


@pytest.mark.parametrize(
    ("drop", "undo"),
    [
        *(
            (f"{tool} -A INPUT -p icmp -m conntrack --ctstate NEW -j DROP", f"{tool} -F")
            for tool in ("iptables-nft", "iptables-legacy")
        ),
        (
            "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
            " add rule inet t c ip protocol icmp limit rate 9/second log drop'",
            "nft flush ruleset",
        ),
    ],
    ids=["iptables", "iptables-legacy", "nftables"],
)
def test_packets_are_filtered(server, drop, undo):
    server.run(drop)
    filtered = server.attempt(PING).output
    server.run(undo)
    assert (" 0 received" in filtered, " 1 received" in server.run(PING)) == (True, True)


def test_wireguard_carries_data(server):
    server.run(
        "cd /run; umask 077; wg genkey >near.key; wg genkey >far.key\n"
        "ip link add wg0 type wireguard; ip -n far link add wg0 type wireguard\n"
        "wg set wg0 private-key near.key listen-port 7 peer $(wg pubkey <far.key) allowed-ips 198.51.100.2\n"
        f"{FAR} wg set wg0 private-key far.key peer $(wg pubkey <near.key) allowed-ips 198.51.100.1"
        " endpoint 192.0.2.1:7\n"
        "ip address add 198.51.100.1/24 dev wg0; ip link set wg0 up\n"
        "ip -n far address add 198.51.100.2/24 dev wg0; ip -n far link set wg0 up\n"
        "busybox nc -l -p 9 -e cat /srv/data &\n"
        "until ss -ltn | grep -q :9; do sleep 0.1; done\n"
        f"{FAR} busybox nc 198.51.100.1 9 -e sh -c 'cat >/run/received'",
        SLOW,
    )
    assert checksum(server, "/run/received") == checksum(server, "/srv/data")
    assert int(server.run("wg show wg0 transfer").split()[-1]) > 2 << 20


@pytest.fixture(scope="module")
def volume_group(booted):
    booted.run("vgcreate data /dev/xvdb")
    return "data"


@pytest.mark.parametrize(("filesystem", "options"), [("xfs", "-K"), ("btrfs", "-K")])
def test_luks_on_lvm_carries_data_with_aes_ni(server, volume_group, filesystem, options):
    volume, opened = f"/dev/{volume_group}/{filesystem}", f"/dev/mapper/{filesystem}"
    unlock = f"cryptsetup open -d /etc/fstab {volume} {filesystem}"
    server.run(
        f"lvcreate -L 320M -n {filesystem} {volume_group}\n"
        f"cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --offset 4096 {volume} /etc/fstab\n"
        f"{unlock}; mkfs.{filesystem} -q {options} {opened}; mount {opened} /mnt; cp /srv/data /mnt; umount /mnt\n"
        f"udevadm settle; cryptsetup close {filesystem}; {unlock}; mount {opened} /mnt",
        SLOW,
    )
    try:
        assert checksum(server, "/mnt/data") == checksum(server, "/srv/data")
        in_use = re.findall(r"driver +: (xts\S+)\n.*\n.*\nrefcnt +: (?!1\n)", server.run("cat /proc/crypto"))
        assert in_use
        assert all("aesni" in driver for driver in in_use)
        assert report(server)["modules"][filesystem]["moving"]
    finally:
        server.run(f"umount /mnt; udevadm settle; cryptsetup close {filesystem}")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo pid $$", "pid 1"),
        ("/busybox mkdir /new", "Function not implemented"),
        ("for i in 1 2 3 4 5 6 7 8; do /busybox sleep 60 & done", "can't fork"),
        ("/busybox dd if=/dev/zero of=/dev/null bs=32M count=1; echo status $?", "status 137"),
    ],
    ids=["namespaces", "seccomp", "pids", "memory"],
)
def test_container_keeps_its_limits(server, script, expected):
    server.run(f"cd /srv/container; mkdir -p rootfs; cp /bin/busybox rootfs; cat >rootfs/script <<'END'\n{script}\nEND")
    assert expected in server.attempt("cd /srv/container; crun run boxed 2>&1 | cat").output


def test_bpftrace_attaches_through_btf(server):
    program = 'kfunc:do_sys_openat2 /comm == "cat"/ { printf("opened %s\\n", str(uptr(args->filename))); }'
    assert "opened /etc/fstab" in server.run(f"bpftrace -e '{program}' -c '/bin/cat /etc/fstab'", SLOW)


def test_dkms_builds_a_module_that_moves(server):
    server.run("dkms install greeter/1 || { cat /var/lib/dkms/greeter/1/build/make.log; false; }", 2 * SLOW)
    assert server.run("modprobe greeter; modprobe dummy; cat /sys/module/greeter/parameters/greeting") == "hello"
    assert report(server)["modules"]["greeter"]["moving"]
