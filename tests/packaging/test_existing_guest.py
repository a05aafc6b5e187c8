# SPDX-License-Identifier: MIT
"""docs/protecting.md, step by step: a guest from stock xen-tools, on a Debian dom0 with what 'make debs' packs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from debian_dom0 import APT, Chroot
from support import BUILD, TOP, release_of
from support.debian_root import add_agent, root_archive
from support.probing import assert_healthy, audit
from support.subjects import full_kernel
from xenveil_lab import Guest, Host, Machine
from xenveil_lab.common import tool
from xenveil_lab.machine import BOCHS_QUIRKS

pytestmark = [pytest.mark.xen, pytest.mark.long]

SLOW = 3600
GRUB_SETTINGS = f"""
GRUB_TIMEOUT=0
GRUB_TERMINAL=console
GRUB_CMDLINE_XEN="console=com1 com1=115200 dom0_mem=896M,max:896M bootscrub=0 noreboot"
GRUB_CMDLINE_XEN="$GRUB_CMDLINE_XEN spec-ctrl=no,eager-fpu xpti=0 smap=hvm {BOCHS_QUIRKS}"
GRUB_CMDLINE_LINUX="console=hvc0 quiet mitigations=off"
"""
CONFIG, IMAGE = "/etc/xen/work.cfg", "/srv/domains/work/disk.img"
CREATE = f"""
xen-create-image --hostname=work --pygrub --memory=512M --size=1G --swap=64M --dir=/srv --password=work \\
    --ip=192.0.2.2 --netmask=255.255.255.0 --gateway=192.0.2.1 --nameserver=192.0.2.1 --dist=bookworm \\
    --install-method=tar --install-source=/root/guest.tar --mirror=file:/none ||
    {{ tail -n 30 /var/log/xen-tools/work.log; exit 1; }}
# Debian 12's udev names the card enX0, whatever the kernel, and this xen-tools does not know that yet.
mount -o loop {IMAGE} /mnt; sed -i s/eth0/enX0/ /mnt/etc/network/interfaces; umount /mnt
"""
BRIDGE = "ip link add xenbr0 type bridge; ip address add 192.0.2.1/24 dev xenbr0; ip link set xenbr0 up"
LAYERS = ["kaslr", "fgkaslr", "diversity", "khide", "lazarus", "adelie", "integrity"]


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    full_kernel()
    subprocess.run([TOP / "scripts/build-debs", folder / "debs"], env=os.environ | {"FOR_LAB": ""}, check=True)
    dom0 = Chroot(tmp_path_factory.mktemp("dom0"), folder / "debs", GRUB_SETTINGS)
    dom0.run(f"{APT} install /mnt/xenveil*.deb")

    shutil.copy(Path(__file__).with_name("lab-agent.service"), dom0.root / "etc/systemd/system")
    shutil.copy(BUILD / "lab/agents/dom0-agent", dom0.root / "usr/local/bin/lab-agent")
    dom0.run("mkdir /lab; ln -s /bin/busybox /usr/local/bin/usleep; systemctl enable lab-agent")

    add_agent(folder / "agent")
    archive = shutil.copy(root_archive("stock-guest"), dom0.root / "root/guest.tar")
    tool("tar", "--owner=0", "--group=0", "-C", folder / "agent", "-rf", archive, ".")
    return dom0.write_disk(folder / "disk.img")


class FromFile(Guest):
    def __init__(self, host, path):
        super().__init__(host, "work")
        self.text = host.run(f"cat {path}")

    def config(self):
        return self.text


def assert_serves(guest):
    assert guest.run("systemctl is-system-running --wait || systemctl --failed", SLOW) == "running"
    assert "/dev/xvda1" in guest.run("cat /proc/swaps")
    assert " 0% packet loss" in guest.host.run("busybox ping -c 1 -W 60 192.0.2.2")


# QEMU is the quicker at making the guest, so it comes first. It has to translate a module again after every move.
@pytest.mark.parametrize(("machine", "options"), [("amd", "--append adelie.period_ms=1000"), ("intel", "")])
def test_one_command_protects_it_and_its_old_config_still_boots(disk, machine, options):
    with Host(Machine(machine, disk=disk, boots_disk=True), timeout=SLOW) as host:
        if host.attempt(f"test -e {CONFIG}").status:
            host.run(CREATE, SLOW, "xen-create-image")
        host.run(f"{BRIDGE}; [ ! -e {CONFIG}.orig ] || mv {CONFIG}.orig {CONFIG}")

        host.run(f"xenveil protect --in-place {CONFIG} {options}")
        with FromFile(host, CONFIG) as guest:
            assert_serves(guest)
            assert guest.run("uname -r") == release_of(BUILD / "kernels/full")
            active = [name for name, layer in guest.layers().items() if layer["active"]]
            assert active == [name for name in LAYERS if name not in ("khide", "integrity") or machine == "intel"]
            assert audit(guest)["failed"] == []
            assert_healthy(guest)
            guest.run("echo kept >/srv/written; sync")

        with FromFile(host, f"{CONFIG}.orig") as guest:
            assert_serves(guest)
            assert guest.run("uname -r").endswith("-amd64")
            assert guest.run("cat /srv/written; rm /srv/written; sync") == "kept"
            assert guest.run("find /lib/modules/*xenveil* -type f") == ""
