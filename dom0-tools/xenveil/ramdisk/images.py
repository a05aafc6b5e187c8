# SPDX-License-Identifier: MIT
"""Fills the ramdisks: a driver domain's whole system, and the initrds that mount a guest's root."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import files
from ..xen.libraries import running_series
from . import installation, reader
from .guest_kernel import GuestKernel
from .initramfs import LIBRARIES, Initramfs, output_of


class Drivers(NamedTuple):
    needed: tuple[str, ...]
    # Drivers for real devices are added only if the kernel has them. A distribution's cloud kernel has few.
    hardware: tuple[str, ...]


class Recipe(NamedTuple):
    """What a driver domain's image is made from, apart from its kernel."""

    kind: str
    drivers: Sequence[str] = ()
    routes: bool = False
    wifi: bytes | None = None

    @classmethod
    def of(cls, contents: reader.Contents) -> "Recipe | None":
        kind, found = contents.recipe.get("etc/kind", b"").decode("latin-1").strip(), contents.recipe
        return cls(kind, contents.drivers, "etc/router" in found, found.get("etc/wifi.conf")) if kind in KINDS else None


KINDS = {
    "net": Drivers(("xen-netback", "xen-netfront"), ("e1000", "e1000e")),
    "firewall": Drivers(("xen-netback", "xen-netfront"), ()),
    "storage": Drivers(("xen-blkback", "xen-blkfront"), ("nvme", "ahci", "sd_mod")),
    "usb": Drivers(("xen-blkback", "xhci-pci", "usb-storage", "sd_mod"), ("ehci-pci", "uas")),
}
# These drivers provide the devices in /dev/xen that libxl opens.
XEN_DEVICES = ("xen-evtchn", "xen-privcmd")
ROUTING = ("nf_tables", "nft_ct", "nft_chain_nat", "nft_nat", "nft_masq")
# A client's rules can use these if the kernel has them.
RULE_EXTRAS = ("nft_reject_inet", "nft_limit", "nft_quota", "nft_connlimit", "nft_log", "nf_log_syslog")
USB_SERVER, USB_CLIENT = ("usbip-host", "xen-gntdev"), ("vhci-hcd", "xen-gntalloc", "xen-evtchn")
# With this user, dhcpcd reads the network's packets without privileges and under seccomp.
DHCPCD_USER = b"dhcpcd:x:100:100::/var/empty:/bin/false\n"
VOLUME_TOOLS = {"lvm": "lvm2", "dmsetup": "dmsetup", "cryptsetup": "cryptsetup-bin", "blkid": "util-linux"}
LVM_SETTINGS = b"""\
devices { obtain_device_list_from_udev = 0 }
activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }
"""
# An unpacked package may have its libraries in /lib, which only an installed system links to /usr/lib.
USR = ("usr", "")
XENSTORE_VERBS = ("list", "ls", "rm", "watch", "write")
SCRIPTS = {"/etc": ("inittab", "start"), "/etc/xen/scripts": ("hotplug.sh", "disks.sh", "block", "vif-bridge")}


def _script(name: str) -> bytes:
    return pkgutil.get_data(__package__, f"image/{name}") or b""


def _with_busybox(*folders: str) -> Initramfs:
    image = Initramfs([root / usr / LIBRARIES.removeprefix("/usr/") for root in installation.roots() for usr in USR])
    for folder in "dev", "proc", "sys", *folders:
        image.folder(f"/{folder}")
    for name, target in {"/bin": "usr/bin", "/sbin": "usr/bin", "/usr/sbin": "bin", "/lib": "usr/lib"}.items():
        image.link(name, target)
    busybox = installation.find("busybox", "busybox")
    for applet in output_of(busybox, "--list").split():
        image.link(f"/usr/bin/{applet}", "busybox")
    image.program("/usr/bin/busybox", busybox)
    image.file("/usr/bin/load-module", _script("load-module"), 0o755)
    return image


def _add_libgcc(image: Initramfs) -> None:
    """pthread_cancel() and pthread_exit() load libgcc_s at run time, so the dynamic linker does not list it."""
    image.file(f"{LIBRARIES}/libgcc_s.so.1", files.read_trusted(Path("/lib/x86_64-linux-gnu/libgcc_s.so.1")))


def _add_xen_tools(image: Initramfs) -> None:
    for name, package in ("xl", f"xen-utils-{running_series() or 'VERSION'}"), ("xenstore-read", "xenstore-utils"):
        image.program(f"/usr/bin/{name}", installation.find(name, package))
    for verb in XENSTORE_VERBS:
        image.link(f"/usr/bin/xenstore-{verb}", "xenstore-read")
    _add_libgcc(image)
    image.file("/etc/xen/xl.conf", b'autoballoon = "off"\n')


def _add_router(image: Initramfs) -> None:
    for name, package in ("nft", "nftables"), ("dhcpcd", "dhcpcd-base"):
        image.program(f"/usr/bin/{name}", installation.find(name, package))
    for name in "router", "uplink-changed", "router.nft", "dhcpcd.conf":
        image.file(f"/etc/{name}", _script(name), 0o755)
    image.file("/etc/xen/scripts/vif-bridge", _script("vif-routed"), 0o755)
    image.file("/etc/passwd", DHCPCD_USER)
    # nft looks the names of ports and protocols up in these.
    for name in "/etc/services", "/etc/protocols":
        image.file(name, files.read_trusted(Path(name)))
    for folder in "/run/router", "/var/empty", "/var/lib/dhcpcd":
        image.folder(folder)


def _add_wifi(image: Initramfs, config: bytes) -> None:
    for name in "wpa_supplicant", "wpa_cli":
        image.program(f"/usr/bin/{name}", installation.find(name, "wpasupplicant"))
    image.file("/etc/wifi.conf", config, 0o600)


def _add_usb_link(image: Initramfs) -> None:
    image.program("/usr/bin/xenveil-usb", installation.find("xenveil-usb", "the Debian package xenveil"))


def of_driver_domain(recipe: Recipe, kernel: GuestKernel) -> Initramfs:
    kind, lends_usb = recipe.kind, recipe.kind == "usb" and kernel.has(USB_SERVER[0])
    role = ROUTING if recipe.routes else ("bridge",) if kind == "net" else USB_SERVER if lends_usb else ()
    always = kernel.drivers([*KINDS[kind].needed, *role, *recipe.drivers], XEN_DEVICES + RULE_EXTRAS * recipe.routes)
    hardware = [path for path in kernel.drivers((), KINDS[kind].hardware) if path not in always]

    image = _with_busybox("tmp", "run/xen", "var/lib/xen", "var/lock", "var/log/xen")
    image.link("/var/run", "../run")
    image.link("/init", "usr/bin/busybox")
    for folder, names in SCRIPTS.items():
        for name in names:
            image.file(f"{folder}/{name}", _script(name), 0o755)
    image.file("/etc/kind", f"{kind}\n".encode())
    _add_xen_tools(image)
    if recipe.routes:
        _add_router(image)
    if recipe.wifi:
        _add_wifi(image, recipe.wifi)
    if lends_usb:
        image.file("/etc/usb-server", _script("usb-server"), 0o755)
        _add_usb_link(image)
    kernel.add_drivers(image, "/modules/always", always)
    kernel.add_drivers(image, "/modules/hardware", hardware)
    return image


def of_guest(kernel: GuestKernel, drivers: Sequence[str], takes_usb: bool = False) -> Initramfs:
    image = _with_busybox("root")
    if takes_usb:
        _add_usb_link(image)
        drivers = [*USB_CLIENT, *drivers]
    image.file("/init", _script("mount-root"), 0o755)
    # ext4 asks for crc32c only when it mounts, so modules.dep does not list that module.
    kernel.add_drivers(image, "/modules", kernel.drivers(["xen-blkfront", "ext4", *drivers], ["crc32c_generic"]))
    return image


def for_modules_disk(kernel: GuestKernel) -> Initramfs:
    """The initrd that comes with a kernel. Its only drivers are those that reach the disk with all the others."""
    image = _with_busybox("root", "disk", "probe", "run/cryptsetup", "run/lock")
    image.file("/init", _script("mount-root"), 0o755)
    for name in "modules-disk.sh", "volumes.sh":
        image.file(f"/{name}", _script(name))
    for name, package in VOLUME_TOOLS.items():
        image.program(f"/usr/bin/{name}", installation.find(name, package))
    _add_libgcc(image)
    _add_usb_link(image)
    image.file("/etc/lvm/lvm.conf", LVM_SETTINGS)
    # busybox tries these in turn, and Linux loads the driver of each.
    image.file("/etc/filesystems", b"ext4\nxfs\nbtrfs\n")
    kernel.add_drivers(image, "/modules", kernel.drivers(["xen-blkfront", "erofs"], ["crc32c_generic"]))
    return image
