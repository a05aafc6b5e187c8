# SPDX-License-Identifier: MIT
"""What is in a driver domain: busybox, Xen's device daemon, two hotplug scripts, and the drivers."""

import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from . import XenveilError, installation, module_files
from .initramfs import LIBRARIES, Initramfs, output_of
from .module_files import ModuleFiles


class Drivers(NamedTuple):
    needed: tuple[str, ...]
    # Those that the kernel has. A distribution's cloud kernel has few.
    hardware: tuple[str, ...]


KINDS = {
    "net": Drivers(("xen-netback", "xen-netfront", "bridge"), ("e1000", "e1000e")),
    "storage": Drivers(("xen-blkback", "xen-blkfront"), ("nvme", "ahci", "sd_mod")),
    "usb": Drivers(("xen-blkback", "xhci-pci", "usb-storage", "sd_mod"), ("ehci-pci", "uas")),
}
# What libxl opens.
XEN_DEVICES = ("xen-evtchn", "xen-privcmd")
XENSTORE_VERBS = ("ls", "rm", "write")
SCRIPTS = {"/etc": ("inittab", "start"), "/etc/xen/scripts": ("hotplug.sh", "block", "vif-bridge")}
FIRMWARE = Path("/lib/firmware")


def _add_system(image: Initramfs, kind: str) -> None:
    for folder in "dev", "proc", "sys", "tmp", "run/xen", "var/lib/xen", "var/lock", "var/log/xen":
        image.folder(f"/{folder}")
    links = {"/bin": "usr/bin", "/sbin": "usr/bin", "/usr/sbin": "bin", "/lib": "usr/lib", "/var/run": "../run"}
    for name, target in links.items():
        image.link(name, target)

    busybox = installation.find("busybox", "busybox")
    for applet in output_of(busybox, "--list").split():
        image.link(f"/usr/bin/{applet}", "busybox")
    image.program("/usr/bin/busybox", busybox)
    image.link("/init", "usr/bin/busybox")
    for folder, names in SCRIPTS.items():
        for name in names:
            image.file(f"{folder}/{name}", pkgutil.get_data(__package__, f"image/{name}") or b"", 0o755)
    image.file("/etc/kind", kind.encode())


def _add_xen_tools(image: Initramfs) -> None:
    for name, package in ("xl", "xen-utils-4.17"), ("xenstore-read", "xenstore-utils"):
        image.program(f"/usr/bin/{name}", installation.find(name, package))
    for verb in XENSTORE_VERBS:
        image.link(f"/usr/bin/xenstore-{verb}", "xenstore-read")
    # pthread_cancel() opens it by itself.
    image.file(f"{LIBRARIES}/libgcc_s.so.1", Path("/lib/x86_64-linux-gnu/libgcc_s.so.1").read_bytes())
    image.file("/etc/xen/xl.conf", b'autoballoon = "off"\n')


def _add_modules(image: Initramfs, folder: str, paths: Iterable[Path], release: str, layers: Sequence[str]) -> None:
    for number, path in enumerate(paths):
        module, name = module_files.read(path), path.name.partition(".")[0]
        if [magic.partition(" ")[0] for magic in module_files.facts(module, "vermagic")] != [release]:
            raise XenveilError(f"{str(path)!r} is not for Linux {release}; name that kernel's own with --modules")
        for layer, reason in module_files.lacks(module):
            if layer in layers:
                raise XenveilError(f"{name} {reason}; leave that driver out, or add --without {layer}")
        image.file(f"/modules/{folder}/{number:03}-{name}.ko", module, 0o600)
        for firmware in module_files.facts(module, "firmware"):
            if ".." not in firmware and (source := FIRMWARE / firmware.lstrip("/")).is_file():
                image.file(f"/usr{source}", source.read_bytes())


def build(kind: str, modules: ModuleFiles, release: str, drivers: Sequence[str], layers: Sequence[str]) -> Initramfs:
    for name in *KINDS[kind].needed, *drivers:
        if not modules.has(name):
            raise XenveilError(f"Linux {release} has no driver {name!r}; check the name, or build the kernel with it")

    image = Initramfs([root / LIBRARIES[1:] for root in installation.roots()])
    _add_system(image, kind)
    _add_xen_tools(image)
    always = modules.in_order([*XEN_DEVICES, *KINDS[kind].needed, *drivers])
    _add_modules(image, "always", always, release, layers)
    hardware = [path for path in modules.in_order(KINDS[kind].hardware) if path not in always]
    _add_modules(image, "hardware", hardware, release, layers)
    return image
