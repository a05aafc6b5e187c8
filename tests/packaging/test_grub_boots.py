# SPDX-License-Identifier: MIT
"""A Debian dom0 with the packages boots through its own GRUB menu into our Xen, and then into the stock one."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from debian_dom0 import INSTALL, UUID, Chroot
from xenveil_lab import BUILD
from xenveil_lab.common import tool

pytestmark = pytest.mark.long

MIB = 1 << 20
ROOT_SIZE = 3072 * MIB
# The machine is the lab's amd host, and so are the ways around QEMU's faults.
QEMU = (
    "qemu-system-x86_64 -accel tcg,thread=single -cpu EPYC,-rdtscp,-monitor,-xsavec -m 2048 -display none "
    "-monitor none -nic none -no-reboot -drive file=disk.img,format=raw,cache=unsafe"
)
GRUB_SETTINGS = """
GRUB_TIMEOUT=1
GRUB_TERMINAL=console
GRUB_CMDLINE_XEN="console=com1 com1=115200 dom0_mem=1G,max:1G bootscrub=0 spec-ctrl=no,eager-fpu xpti=0 smap=hvm"
GRUB_CMDLINE_LINUX="console=hvc0 mitigations=off"
"""
FILES = {
    "etc/fstab": "/dev/sda1 / ext4 defaults 0 0\n",
    "etc/default/xen": 'XENCONSOLED_ARGS="--log=guest --log-dir=/var/log/xen/console"\n',
    "etc/systemd/system/steps.service": "[Unit]\nAfter=xen.service\n[Service]\nExecStart=/root/dom0-steps\n"
    "[Install]\nWantedBy=multi-user.target\n",
    "root/plain.cfg": 'name = "plain"; type = "pvh"; memory = 256; kernel = "/vmlinuz"\n',
    "root/virt.xml": """<domain type='xen' xmlns:xen='http://libvirt.org/schemas/domain/xen/1.0'>
        <name>virt</name><memory unit='MiB'>256</memory>
        <os><type>xenpvh</type><kernel>/root/vmlinuz</kernel></os>
        <xen:commandline><xen:arg value='xenveil.kaslr=function'/></xen:commandline></domain>""",
}


def prepare(dom0):
    for name, text in FILES.items():
        (dom0.root / name).write_text(text)
    for path in Path(__file__).with_name("dom0-steps"), BUILD / "guest/vmlinuz":
        shutil.copy(path, dom0.root / "root")
    (dom0.root / "guest").mkdir()
    tool("tar", "--no-same-owner", "-C", dom0.root / "guest", "-xf", BUILD / "lab/debian-root/root.tar")
    dom0.run(
        f"{INSTALL}; mkdir -p /guest/dev /var/log/xen/console; systemctl enable steps; systemctl mask getty.target"
    )
    # xen-create-image gives every Debian 12 guest pygrub.
    dom0.make_guest("pygrub=1")
    # libvirt's QEMU driver stops the daemon unless its user exists.
    dom0.run("echo libvirt-qemu:x:900:900::/:/bin/false >>/etc/passwd; echo libvirt-qemu:x:900: >>/etc/group")
    # Its Xen driver stops it unless some CPU model fits, and QEMU's has no VME.
    dom0.run("sed -i /vme/d /usr/share/libvirt/cpu_map/x86_486.xml")
    dom0.run(
        "sed -i '/^vif/d' /etc/xen/work.cfg; rm -r /guest; mv /usr/sbin/grub-probe.real /usr/sbin/grub-probe\n"
        "cp -r /usr/lib/grub/i386-pc /boot/grub/\n"
        "grub-mkimage -O i386-pc -o /boot/grub/core.img -p '(hd0,msdos1)/boot/grub' biosdisk part_msdos ext2"
    )


def write_disk(root, image):
    boot_code = (root / "boot/grub/i386-pc/boot.img").read_bytes()[:440]
    partition = struct.pack("<B3xB3xII", 0x80, 0x83, MIB // 512, ROOT_SIZE // 512)
    with image.open("wb") as disk:
        disk.write((boot_code + bytes(6) + partition).ljust(510, b"\0") + b"\x55\xaa")
        disk.write((root / "boot/grub/core.img").read_bytes())
        disk.truncate(MIB + ROOT_SIZE)
    options = "-q", "-F", "-t", "ext4", "-U", UUID, "-E", f"offset={MIB},nodiscard", "-d", root
    tool("unshare", "--map-root-user", "mke2fs", *options, image, f"{ROOT_SIZE // MIB}M")


@pytest.fixture(scope="module")
def step(debs, tmp_path_factory):
    """step(NAME) is the output of that step, which must have ended with the given status."""
    folder = tmp_path_factory.mktemp("machine")
    dom0 = Chroot(tmp_path_factory.mktemp("dom0"), debs, GRUB_SETTINGS)
    prepare(dom0)
    write_disk(dom0.root, folder / "disk.img")
    for boot in "first", "second":
        subprocess.run([*QEMU.split(), "-serial", f"file:{boot}.log"], cwd=folder, check=True, timeout=1800)

    def result(name, status=0):
        output = tool("debugfs", "-R", f"cat /results/{name}", f"disk.img?offset={MIB}", cwd=folder)
        text, _, ending = output.decode(errors="replace").rpartition("\nstatus ")
        assert ending == f"{status}\n", f"{text}\nThe consoles are in {folder}."
        return text

    return result


def test_default_entry_is_our_xen_with_debians_kernel(step):
    release, _, info = step("ours").partition("\n")
    assert release.endswith("-amd64")
    assert "-xenveil" in info
    assert "altp2m=1" in info
    assert {warning["name"] for warning in json.loads(step("doctor"))["warnings"]} <= {"security_updates"}


def test_guest_from_xen_tools_boots_and_passes_the_audit(step):
    step("work")
    assert "lazarus" in step("audit")


def test_unmodified_libvirt_starts_a_protected_guest(step):
    assert "fgkaslr    on" in step("libvirt")
    assert "libvirtd holds" not in step("libvirt")
    assert "libvirtd holds an earlier libxl" in step("stale")


def test_stock_entry_runs_plain_guests_and_refuses_protected_ones(step):
    assert "xenveil" not in step("stock")
    step("plain")
    for layer in "kaslr", "khide":
        assert "the running Xen is not xenveil's" in step(layer, 6)


def test_purge_leaves_stock_xen_on_which_a_protected_guest_stops(step):
    step("purge")
    step("plain-after-purge")
    assert "kaslr is required but not in force" in step("work-after-purge")
