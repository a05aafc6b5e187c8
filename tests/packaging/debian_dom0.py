# SPDX-License-Identifier: MIT
"""A real Debian dom0 as a chroot, in a user namespace so that it needs no root. Its /mnt shows the folder `debs`."""

import re
import subprocess

from support import BUILD, TOP
from xenveil_lab.build import built
from xenveil_lab.common import tool

SERIES = (TOP / "xen-patches/upstream").read_text().strip()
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
    def __init__(self, root, debs, grub_settings):
        self.root, self.debs = root, debs
        tool("tar", "--no-same-owner", "-C", root, "-xf", built(BUILD / "lab/dom0-root/root.tar"))
        (root / "dev").mkdir(exist_ok=True)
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

    def make_guest(self, *variables):
        """Runs the role on /guest and writes /etc/xen/work.cfg, as xen-create-image does."""
        self.run(
            f"export {' '.join(variables)} hostname=work memory=256M vcpus=1 dhcp=1 image_dev=/srv/work.img "
            "kernel=/boot/dom0 initrd=/boot/dom0.img template=/etc/xen-tools/xenveil.tmpl\n"
            f"{ROLE}; xt-create-xen-config --output=/etc/xen --extension=.cfg --template=$template"
        )
