# SPDX-License-Identifier: MIT
"""Files that get named as a guest's kernel, and are none."""

import shutil
import subprocess

from support import BUILD, images
from xenveil_lab import make_initrd

GRUB = BUILD / "lab/grub/usr/lib/grub-xen"

# For each file, the words of its refusal that say what it is, and what to name instead.
WORDS = {
    "pvh-grub": ("is GRUB", "guest's own kernel"),
    "pv-grub": ("is GRUB", "pygrub"),
    "unified": ("unified kernel image", "-j .linux"),
    "efi": ("EFI program", "name the kernel"),
    "ramdisk": ("is a ramdisk", "ramdisk="),
    "unpacked": ("unpacked copy", "name the bzImage"),
}


def write(folder):
    shutil.copy(GRUB / "grub-i386-xen_pvh.bin", folder / "pvh-grub")
    shutil.copy(GRUB / "grub-x86_64-xen.bin", folder / "pv-grub")
    make_initrd(folder / "ramdisk")
    images.write_unpacked(BUILD / "guest/vmlinuz", folder / "unpacked")
    for name, section in ("unified", ".linux"), ("efi", ".text"):
        options = f"-I binary -B i386:x86-64 -O pei-x86-64 --subsystem efi-app --rename-section .data={section}"
        subprocess.run(["objcopy", *options.split(), __file__, folder / name], check=True)
