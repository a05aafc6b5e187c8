# SPDX-License-Identifier: MIT
"""Whether a kernel and its ramdisk can get as far as the guest's root."""

import re
from pathlib import Path

from .. import XenveilError
from ..kernel.command_line import MODULES_DISK
from ..kernel.loader import LoadableKernel
from ..ramdisk import reader
from .guest_config import Findings, GuestConfig, quoted
from .kernel_parameters import KernelParameters

BANNER = re.compile(rb"Linux version ([0-9][!-~]{0,63}) ")
# A kernel that was built without an initramfs of its own contains this stock one.
EMPTY_INITRAMFS = re.compile(rb"dev/console\0.{100,120}root\0.{100,120}TRAILER!!!\0", re.S)
# Strings that are in the image only if that code is built in. The first is the prefix of the driver's parameters.
DISK_DRIVER = b"xen_blkfront.max_"
FILE_SYSTEMS = (b"EXT4-fs", b"EXT2-fs", b"XFS (", b"BTRFS %s", b"F2FS-fs", b"SQUASHFS error", b"erofs: ")
RAMDISK_NAMES = ("UUID=", "LABEL=", "/dev/disk/", "/dev/mapper/")
DISK_NAMES = ("/dev/xvd", "/dev/sd", "/dev/hd", "/dev/vd", "/dev/nvme", "PARTUUID=", "PARTLABEL=")
REMEDY = "name one from 'xenveil initrd --kernel KERNEL -o FILE', or from the guest's own update-initramfs"


class RootMount:
    def __init__(
        self, config: GuestConfig, parameters: KernelParameters, kernel: LoadableKernel | None, findings: Findings
    ):
        self._config, self._parameters, self._findings = config, parameters, findings
        self._image = kernel.payload if kernel else bytearray()
        self._root = self._last("root")

    def _last(self, name: str) -> str:
        return "".join(self._parameters.values(name)[-1:])

    def _lacks_disk_driver(self) -> bool:
        by_partition = self._root.startswith("PART") and self._config.type != "hvm"
        return (self._root.startswith("/dev/xvd") or by_partition) and DISK_DRIVER not in self._image

    def _lack(self) -> str | None:
        """Returns why the kernel cannot mount the root without a ramdisk, or None if it may."""
        if not self._root or not EMPTY_INITRAMFS.search(self._image):
            return None
        if self._root.startswith(RAMDISK_NAMES):
            return "Linux finds no device by such a name"
        if self._lacks_disk_driver():
            return "the kernel does not have xen-blkfront built in"
        wanted = {"": FILE_SYSTEMS, "ext4": FILE_SYSTEMS[:1]}.get(self._last("rootfstype"))
        if self._root.startswith(DISK_NAMES) and wanted and not any(each in self._image for each in wanted):
            return "the kernel does not have its file system built in"
        return None

    def _cannot_mount(self, lack: str, ramdisk_is: str) -> None:
        named = self._config.ramdisk or self._config.cmdline
        self._findings.error(
            f"the guest cannot mount its root {quoted(self._root)}: {lack}, and {ramdisk_is}; {REMEDY}",
            named.line if named else None,
        )

    def check_modules_disk(self) -> None:
        if not (disk := self._last(MODULES_DISK)):
            return
        if not self._config.has_disk(disk):
            self._findings.error(f"{MODULES_DISK}= names {quoted(disk)}, which the guest lacks; run 'xenveil protect'")
        obstacles = {
            "xen_platform_pci = 0": not self._config.has_platform_pci,
            "xen_emul_unplug=never": "never" in self._last("xen_emul_unplug"),
            "xen_nopv": self._parameters.values("xen_nopv"),
        }
        for words in filter(obstacles.get, obstacles if self._config.type == "hvm" else ()):
            self._findings.error(f"with {words} the guest finds no disk of Xen's, and so no modules; remove that")

    def check_without_ramdisk(self) -> None:
        if lack := self._lack():
            self._cannot_mount(lack, "there is no ramdisk")

    def check_with_ramdisk(self, path: Path, line: int | None) -> None:
        try:
            contents = reader.read(path)
        except reader.OpaqueError as reason:
            self._findings.unknown(f"what is in the ramdisk, as {reason}", line)
            return
        except XenveilError as damage:
            self._findings.error(f"the guest cannot boot from the ramdisk {quoted(str(path))}: {damage}", line)
            return

        lack, banner = self._lack(), BANNER.search(self._image)
        if banner and contents.releases and (release := banner[1].decode()) not in contents.releases:
            # The wrong modules do no harm to a kernel that has all that it needs built in.
            report = self._findings.warning if self._root and not lack else self._findings.error
            others = quoted(", ".join(sorted(contents.releases)))
            report(f"the ramdisk's drivers are for another kernel, {others}, not for {quoted(release)}; {REMEDY}", line)
        elif lack and not contents.has_init and not self._last("rdinit"):
            self._cannot_mount(lack, "the ramdisk has no /init")
        elif lack and self._lacks_disk_driver() and not contents.has_disk_driver:
            self._cannot_mount(lack, "the ramdisk does not have it either")
