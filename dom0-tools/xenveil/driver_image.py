# SPDX-License-Identifier: MIT
"""What is in a driver domain: busybox, Xen's device daemon with its hotplug scripts, and the drivers."""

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
# The hotplug scripts need more of the other four than busybox has.
PROGRAMS = {"xl": "xen-utils-4.17", "bash": "bash", "flock": "util-linux", "losetup": "mount", "stat": "coreutils"}
XENSTORE_VERBS = ("exists", "list", "ls", "rm", "write")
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
    for name in "inittab", "start":
        image.file(f"/etc/{name}", pkgutil.get_data(__package__, f"image/{name}") or b"", 0o755)
    image.file("/etc/kind", kind.encode())


def _add_xen_tools(image: Initramfs) -> None:
    for name, package in PROGRAMS.items():
        image.program(f"/usr/bin/{name}", installation.find(name, package))
    image.program("/usr/bin/xenstore-read", installation.find("xenstore-read", "xenstore-utils"))
    for verb in XENSTORE_VERBS:
        image.link(f"/usr/bin/xenstore-{verb}", "xenstore-read")
    # pthread_cancel() opens it by itself.
    image.file(f"{LIBRARIES}/libgcc_s.so.1", Path("/lib/x86_64-linux-gnu/libgcc_s.so.1").read_bytes())
    image.file("/etc/xen/xl.conf", b'autoballoon = "off"\n')
    for script in sorted(installation.find("etc/xen/scripts", "xen-utils-common").iterdir()):
        if script.is_file():
            image.file(f"/etc/xen/scripts/{script.name}", script.read_bytes(), 0o755)


def _add_modules(image: Initramfs, folder: str, paths: Iterable[Path], release: str, moving: bool) -> None:
    for number, path in enumerate(paths):
        module, name = module_files.read(path), path.name.partition(".")[0]
        if [magic.partition(" ")[0] for magic in module_files.facts(module, "vermagic")] != [release]:
            raise XenveilError(f"{str(path)!r} is not for Linux {release}; name that kernel's own with --modules")
        if moving and (reasons := module_files.facts(module, "adelie_fixed")):
            raise XenveilError(f"{name} cannot move: {reasons[0]}; leave that driver out, or add --without adelie")
        image.file(f"/modules/{folder}/{number:03}-{name}.ko", module, 0o600)
        for firmware in module_files.facts(module, "firmware"):
            if ".." not in firmware and (source := FIRMWARE / firmware.lstrip("/")).is_file():
                image.file(f"/usr{source}", source.read_bytes())


def build(kind: str, modules: ModuleFiles, release: str, drivers: Sequence[str], moving: bool) -> Initramfs:
    for name in *KINDS[kind].needed, *drivers:
        if not modules.has(name):
            raise XenveilError(f"Linux {release} has no driver {name!r}; check the name, or build the kernel with it")

    image = Initramfs([root / LIBRARIES[1:] for root in installation.roots()])
    _add_system(image, kind)
    _add_xen_tools(image)
    always = modules.in_order([*XEN_DEVICES, *KINDS[kind].needed, *drivers])
    _add_modules(image, "always", always, release, moving)
    hardware = [path for path in modules.in_order(KINDS[kind].hardware) if path not in always]
    _add_modules(image, "hardware", hardware, release, moving)
    return image
