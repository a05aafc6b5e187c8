# SPDX-License-Identifier: MIT
"""xenveil driver-domain: writes a driver domain's kernel, ramdisk and xl config."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import XenveilError, outputs, print_error, printable
from ..config import xl_devices
from ..config.guest_config import Findings, Text
from ..config.kernel_parameters import MAX_PERIOD_MS
from ..config.protection import ON_CRASH, Protection, protection_on
from ..config.xl_syntax import string
from ..ramdisk import images, installation, reader, wifi
from ..ramdisk.guest_kernel import GuestKernel
from ..ramdisk.initramfs import Initramfs
from ..xen.domains import Domain
from ..xen.host import Host
from ..xen.releases import NEWEST
from . import options

DEFAULT_MEMORY_MB, LEAST_MEMORY_MB = 256, 128
PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,4}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7*])(?:$|[,@])", re.I)
# The guests that are named in this folder are started in no order, and saved when the host stops.
XENDOMAINS_FOLDER = Path("/etc/xen/auto")
# For each kind of domain, the xl key that gives it a device from dom0, and an example of that key's value.
DEVICE_KEYS = {"net": ("vif", "bridge=xenbr0"), "storage": ("disk", "vdev=xvda,target=/dev/vg/guests")}


class DriverDomain(NamedTuple):
    """The domain that the command line asks for."""

    kind: str
    name: str
    kernel: Path | None = None
    modules: Path | None = None
    drivers: Sequence[str] = ()
    pci: Sequence[str] = ()
    vif: Sequence[str] = ()
    disk: Sequence[str] = ()
    memory_mb: int | None = None
    period_ms: int | None = None
    without: Sequence[str] = ()
    dhcp: bool = False
    wifi: Path | None = None

    @property
    def is_hvm(self) -> bool:
        return bool(self.pci) or self.kind == "usb"

    @property
    def layers(self) -> list[str]:
        return Protection(self.without).layers


def _check(domain: DriverDomain) -> None:
    if domain.period_ms and "adelie" not in domain.layers:
        raise XenveilError("--period has no meaning without adelie; drop one of them")
    if domain.memory_mb and domain.memory_mb < LEAST_MEMORY_MB:
        raise XenveilError(f"the image runs from memory; give --memory {LEAST_MEMORY_MB} or more")
    if (domain.dhcp or domain.wifi) and domain.kind != "net":
        raise XenveilError("--dhcp and --wifi are for the kind net; drop them")
    if domain.pci and domain.kind == "firewall":
        raise XenveilError("a firewall is to stay away from hardware; give --pci to 'driver-domain net --dhcp'")
    if domain.name == "Domain-0":
        raise XenveilError("Domain-0 is dom0's name; choose another --name")
    for spec in domain.pci:
        if not PCI_ADDRESS.match(spec):
            raise XenveilError(f"{spec!r} is no PCI address; write it as lspci does, such as 03:00.0")
    findings = Findings()
    for spec in domain.vif:
        xl_devices.check_vif(Text(spec, None), findings)
    if findings:
        raise XenveilError(findings[0].message)


def _cmdline(domain: DriverDomain) -> Iterator[str]:
    yield "console=hvc0 quiet"
    yield from Protection(domain.without).parameters()
    if domain.period_ms:
        yield f"adelie.period_ms={domain.period_ms}"


def _memory_mb(domain: DriverDomain, image: Initramfs) -> int:
    """During the boot the image is in memory twice. Firmware can make it large."""
    if domain.kind == "firewall":
        return domain.memory_mb or LEAST_MEMORY_MB
    return domain.memory_mb or max(DEFAULT_MEMORY_MB, LEAST_MEMORY_MB + (image.size() >> 25) * 64 + 64)


def _config(domain: DriverDomain, stem: Path, memory_mb: int) -> Iterator[str]:
    protection, hvm = Protection(domain.without), domain.is_hvm
    yield f"# From 'xenveil driver-domain {domain.kind}'. Its clients' devices have backend={domain.name}."
    if domain.drivers:
        yield f"# Its image also has these, from --driver: {string(' '.join(domain.drivers))}"
    yield f"name = {string(domain.name)}"
    yield f"type = {string('hvm' if hvm else 'pvh')}"
    yield "driver_domain = 1"
    yield f"memory = {memory_mb}"
    yield f"kernel = {string(f'{stem}.vmlinuz')}"
    yield f"ramdisk = {string(f'{stem}.initrd')}"
    yield f"cmdline = {string(' '.join(_cmdline(domain)))}"
    yield f"kaslr = {string(protection.kaslr)}"
    yield f"khide = {protection.khide}"
    yield f"integrity = {protection.integrity}"
    yield f"on_crash = {string(ON_CRASH)}"
    if hvm:
        # Each device that QEMU emulates is a way for the domain to attack it.
        yield from ('vga = "none"', "vnc = 0", 'device_model_args_hvm = ["-machine", "i8042=off"]')
    # Without seize=1 the domain would not start after a reboot of the host, as dom0's driver has the device again.
    pci = [spec if "seize=" in spec else f"{spec},seize=1" for spec in domain.pci]
    vif = [f"{spec},type=vif" if hvm and "type=" not in spec else spec for spec in domain.vif]
    for key, values in ("pci", pci), ("vif", vif), ("disk", domain.disk):
        if values:
            yield f"{key} = [{', '.join(map(string, values))}]"
    if not (domain.pci or domain.vif or domain.disk):
        key, example = DEVICE_KEYS.get(domain.kind, ("pci", "00:14.0,seize=1"))
        yield f"# It has no device yet. For example: {key} = [{string(example)}]"


def _write_image(stem: Path, kernel: GuestKernel, image: Initramfs) -> None:
    outputs.write_secret(Path(f"{stem}.vmlinuz"), [kernel.path.read_bytes()])
    outputs.write_secret(Path(f"{stem}.initrd"), image.pack())


def _drivers_for_devices(domain: DriverDomain, kernel: GuestKernel, host: Host) -> Iterator[str]:
    """Only the dom0 that has the devices can tell what they are."""
    for found in filter(None, map(PCI_ADDRESS.match, domain.pci if host.is_dom0 else ())):
        segment, bus, slot, function = (part or "0" for part in found.groups())
        address = f"{segment:0>4}:{bus:0>2}:{slot:0>2}.{function}".lower()
        if not (aliases := sorted(host.root.glob(f"sys/bus/pci/devices/{address}/modalias"))):
            raise XenveilError(f"this host has no PCI device {address}; see 'lspci'")
        for alias in aliases:
            yield from kernel.drivers_for(alias.read_text().strip())


def write(domain: DriverDomain, output: Path, host: Host) -> str:
    """Writes the domain's files, and returns a sentence for the user that says what was done."""
    _check(domain)
    if output.resolve().is_relative_to(XENDOMAINS_FOLDER.resolve()):
        raise XenveilError(f"xendomains would start {output} in no order; write to /etc/xenveil/auto")
    protection = protection_on(host, domain.without).for_kernel(domain.kernel or installation.newest_kernel())
    domain = domain._replace(without=list(protection.without))
    if domain.kind == "firewall" and not domain.vif:
        domain = domain._replace(vif=["backend=net,untrusted"])
    kernel = GuestKernel(domain.kernel, domain.modules, domain.layers)
    drivers = [*_drivers_for_devices(domain, kernel, host), *domain.drivers]
    routes = domain.kind == "firewall" or domain.dhcp or bool(domain.wifi)
    recipe = images.Recipe(domain.kind, drivers, routes, wifi.config_from(domain.wifi) if domain.wifi else None)
    image = images.of_driver_domain(recipe, kernel)
    for driver in kernel.lacking_firmware:
        print_error(f"/lib/firmware has nothing for {driver}; if the device needs it, install it and run this again")

    stem = Path(os.path.abspath(output)) / domain.name
    config = "".join(f"{line}\n" for line in _config(domain, stem, _memory_mb(domain, image))).encode()
    target = Path(f"{stem}.cfg")
    differs = target.is_file() and target.read_bytes() != config
    with outputs.all_or_nothing(stem.parent) as scratch:
        _write_image(scratch / stem.name, kernel, image)
        (scratch / (target.name + ".new" * differs)).write_bytes(config)
    if differs:
        return f"Wrote the image. {target} differs and stays as it is; the new config is {target}.new"
    return f"Wrote {target} and its image, with Linux {kernel.release}. Start it with 'xenveil start'."


class Image(NamedTuple):
    """The files that a running driver domain was started from, and what they were made with."""

    stem: Path
    recipe: images.Recipe
    layers: Sequence[str]


def image_of(guest: Domain) -> Image | None:
    """Returns None unless this command wrote the guest's kernel and ramdisk."""
    kernel, ramdisk = guest.kernel(), guest.ramdisk()
    if not kernel or kernel.suffix != ".vmlinuz" or ramdisk != kernel.with_suffix(".initrd") or not ramdisk.is_file():
        return None
    recipe = images.Recipe.of(reader.read(ramdisk))
    return Image(kernel.with_suffix(""), recipe, sorted(guest.required_layers())) if recipe else None


def remake(old: Image) -> None:
    """Replaces the image by one of the newest kernel. The config stays as it is."""
    kernel = GuestKernel(NEWEST / "vmlinuz", None, old.layers)
    image = images.of_driver_domain(old.recipe, kernel)
    with outputs.all_or_nothing(old.stem.parent) as scratch:
        _write_image(scratch / old.stem.name, kernel, image)


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", text, re.A):
        raise argparse.ArgumentTypeError("start with a letter, and use up to 64 letters, digits, '_', '.' and '-'")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=tuple(images.KINDS), metavar="KIND", help="net, firewall, storage or usb")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to")
    parser.add_argument("--name", type=_name, help="of the domain and its files (default: its kind)")
    for flag, metavar, meaning in (
        ("--pci", "BDF", "a PCI device to pass through, which makes it an HVM guest"),
        ("--vif", "SPEC", "a network card from another domain, as in xl's vif"),
        ("--disk", "SPEC", "a disk from another domain, as in xl's disk"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=meaning)
    parser.add_argument("--dhcp", action="store_true", help="take an address by DHCP, and route in place of bridging")
    parser.add_argument("--wifi", type=Path, metavar="FILE", help="the same over Wi-Fi, with this wpa_supplicant.conf")
    memory, period = options.number("MiB"), options.number("milliseconds", MAX_PERIOD_MS)
    parser.add_argument("--memory", dest="memory_mb", type=memory, metavar="MIB", help=f"default: {DEFAULT_MEMORY_MB}")
    parser.add_argument("--period", dest="period_ms", type=period, metavar="MS", help="between moves (default: 20)")
    options.add_without(parser)
    options.add_image_options(parser)


def run(args: argparse.Namespace) -> None:
    domain = DriverDomain(*(getattr(args, field) for field in DriverDomain._fields))
    print(printable(write(domain._replace(name=args.name or args.kind), args.output, Host())))
