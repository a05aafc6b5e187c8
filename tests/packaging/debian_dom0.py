# SPDX-License-Identifier: MIT
"""A real Debian dom0: as a chroot in a user namespace, so that it needs no root, and as a disk that boots."""

import re
import struct
import subprocess

from support import TOP
from support.debian_root import root_archive
from xenveil_lab.common import tool

SERIES = (TOP / "xen-patches/upstream").read_text().strip()
MIB = 1 << 20
ROOT_SIZE = 4096 * MIB
UUID = "78766c62-0000-4000-8000-000000000001"
# This stands in for grub-probe, as a chroot is on no disk that the real one could find.
GRUB_PROBE = f"""#!/bin/sh
case "$*" in
    *--target=device*) echo /dev/sda1 ;;
    *--target=fs_uuid*) echo {UUID} ;;
    *--target=fs) echo ext2 ;;
esac
"""
ENTER = """
mount --rbind /dev "$0/dev"; mount --rbind /proc "$0/proc"; mount --bind "$1" "$0/mnt"
exec env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive chroot "$0" sh -ec "$2"
"""
APT = "apt-get -y -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0 --no-install-recommends"
INSTALL = f"{APT} install /mnt/xenveil*.deb /mnt/linux-modules*.deb"
ROLE = "/etc/xen-tools/role.d/xenveil /guest"


class Chroot:
    """Its /mnt shows the folder `debs`."""

    def __init__(self, root, debs, grub_settings):
        self.root, self.debs = root, debs
        tool("tar", "--no-same-owner", "-C", root, "-xf", root_archive("dom0"))
        (root / "usr/sbin/grub-probe").rename(root / "usr/sbin/grub-probe.real")
        (root / "usr/sbin/grub-probe").write_text(GRUB_PROBE)
        (root / "etc/default/grub").write_text(f"GRUB_DISTRIBUTOR=Debian\n{grub_settings}\n")
        self.run("chmod +x /usr/sbin/grub-probe; mkdir -p /boot/grub; update-grub")

    def attempt(self, script):
        command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER, self.root, self.debs, script]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def menu(self):
        """Returns GRUB's default entry, and the arguments of the multiboot and module lines of each top entry."""
        text = self.run("grub-script-check /boot/grub/grub.cfg; cat /boot/grub/grub.cfg")
        entries = re.findall(r"^menuentry '([^']*)'.*?^}", text, re.M | re.S)
        bodies = re.findall(r"^menuentry .*?^}", text, re.M | re.S)
        loads = [
            [line.split()[1:] for line in re.findall(r"^\s*(?:multiboot|module).*", body, re.M)] for body in bodies
        ]
        return re.findall(r'set default="(.*)"', text)[-1], dict(zip(entries, loads, strict=True))

    def write_disk(self, image):
        """Installs GRUB, and writes this root to a disk that boots through it."""
        (self.root / "etc/fstab").write_text(f"UUID={UUID} / ext4 defaults 0 0\n")
        (self.root / "etc/default/xen").write_text('XENCONSOLED_ARGS="--log=guest --log-dir=/var/log/xen/console"\n')
        # xen-tools copies the host's source of security updates into a guest, and has no network to reach it here.
        (self.root / "etc/apt/sources.list").write_text("")
        self.run(
            "mkdir -p /var/log/xen/console; systemctl mask getty.target e2scrub_reap timers.target\n"
            "mv /usr/sbin/grub-probe.real /usr/sbin/grub-probe\n"
            "cp -r /usr/lib/grub/i386-pc /boot/grub/\n"
            "grub-mkimage -O i386-pc -o /boot/grub/core.img -p '(hd0,msdos1)/boot/grub' biosdisk part_msdos ext2"
        )
        boot_code = (self.root / "boot/grub/i386-pc/boot.img").read_bytes()[:440]
        partition = struct.pack("<B3xB3xII", 0x80, 0x83, MIB // 512, ROOT_SIZE // 512)
        with image.open("wb") as disk:
            disk.write((boot_code + bytes(6) + partition).ljust(510, b"\0") + b"\x55\xaa")
            disk.write((self.root / "boot/grub/core.img").read_bytes())
            disk.truncate(MIB + ROOT_SIZE)
        options = "-q", "-F", "-t", "ext4", "-U", UUID, "-E", f"offset={MIB},nodiscard", "-d", self.root
        tool("unshare", "--map-root-user", "mke2fs", *options, image, f"{ROOT_SIZE // MIB}M")
        return image

    def make_guest(self, *variables):
        """Runs the role on /guest and writes /etc/xen/work.cfg, as xen-create-image does."""
        self.run(
            f"export {' '.join(variables)} hostname=work memory=256M vcpus=1 dhcp=1 image_dev=/srv/work.img "
            "kernel=/boot/dom0 initrd=/boot/dom0.img template=/etc/xen-tools/xenveil.tmpl\n"
            f"{ROLE}; xt-create-xen-config --output=/etc/xen --extension=.cfg --template=$template"
        )
