# SPDX-License-Identifier: MIT
"""The guest kernel is one that people can use: it runs Debian, with every layer on."""

import subprocess

import pytest

from support import BUILD, TOP
from support.debian_root import make_root
from support.probing import NOP, assert_healthy, read_function
from xenveil_lab import Guest
from xenveil_lab.common import tool

pytestmark = [pytest.mark.xen, pytest.mark.long]


def test_debian_boots_with_systemd(boot_host, tmp_path):
    tool(BUILD / "bin/xenveil", "initrd", "-o", tmp_path / "initrd")
    disk = make_root(tmp_path, "debian", "600M", TOP / "scripts/install-guest")
    with boot_host("intel", disk=disk, files={"/lab/initrd": tmp_path / "initrd"}) as host:
        rootless = Guest(host, "rootless", ramdisk="/lab/initrd", on_crash="restart")
        assert rootless.create().status == 0
        rootless.wait_until_gone()
        assert "has no root=; add one" in rootless.console()

        host.run("modprobe xen-netback; modprobe bridge; brctl addbr xenbr0; ifconfig xenbr0 192.0.2.1 up")
        guest = Guest(
            host,
            "debian",
            args='root=/dev/xvda rw xen-blkfront.trusted=0 "xen_blkfront.max_queues=1" a="b xen_blkfront.trusted=1"'
            " xenveil.require=kaslr,fgkaslr,diversity,khide,lazarus,flare,adelie",
            memory=256,
            ramdisk="/lab/initrd",
            disk=["/dev/lab-disk,raw,xvda,rw"],
            vif=["bridge=xenbr0"],
            kaslr="function",
            khide=1,
        )
        with guest:
            assert guest.run("systemctl is-system-running --wait || systemctl --failed") == "running"
            assert guest.run("cd /sys/module/xen_blkfront/parameters; echo $(cat trusted max_queues); cd /") == "N 1"
            guest.run("modprobe veth; ip link add left type veth peer name right")
            guest.run("ip address add 192.0.2.2/24 dev enX0; ip link set enX0 up")
            assert "1 packets received" in host.run("ping -c 1 -w 20 192.0.2.2")

            assert guest.layers()["khide"]["emulated_reads"] == 1, "only the kernel's check of its seal may read code"
            assert read_function(guest) == read_function(guest, "veth_xmit.moving") == NOP * 64
            assert_healthy(guest)

            guest.xl("shutdown -w")
            guest.wait_until_gone()
    state = subprocess.run(["/sbin/dumpe2fs", "-h", tmp_path / "debian.img"], capture_output=True, text=True).stdout
    assert "Filesystem state:         clean" in state
    assert "needs_recovery" not in state
