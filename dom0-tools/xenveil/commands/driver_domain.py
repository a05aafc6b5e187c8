# SPDX-License-Identifier: MIT
"""xenveil driver-domain: writes a driver domain's kernel, ramdisk and xl config."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import XenveilError, outputs, printable
from ..config import xl_devices
from ..config.guest_config import Findings, Text
from ..config.kernel_parameters import MAX_PERIOD_MS
from ..config.protection import ON_CRASH, Protection
from ..config.xl_syntax import string
from ..ramdisk import images, reader
from ..ramdisk.guest_kernel import GuestKernel
from ..ramdisk.initramfs import Initramfs
from ..xen.domains import Domain
from ..xen.releases import NEWEST
from . import options

DEFAULT_MEMORY_MB, LEAST_MEMORY_MB = 256, 128
PCI_ADDRESS = r"(?i)([0-9a-f]{1,4}:)?[0-9a-f]{1,2}:[0-9a-f]{1,2}\.[0-7*]($|[,@])"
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

    @property
    def layers(self) -> list[str]:
        return Protection(self.without).layers


def _check(domain: DriverDomain) -> None:
    if domain.period_ms and "adelie" not in domain.layers:
        raise XenveilError("--period has no meaning without adelie; drop one of them")
    if domain.memory_mb and domain.memory_mb < LEAST_MEMORY_MB:
        raise XenveilError(f"the image runs from memory; give --memory {LEAST_MEMORY_MB} or more")
    if domain.name == "Domain-0":
        raise XenveilError("Domain-0 is dom0's name; choose another --name")
    for spec in domain.pci:
        if not re.match(PCI_ADDRESS, spec):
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


def _config(domain: DriverDomain, stem: Path) -> Iterator[str]:
    protection, hvm = Protection(domain.without), bool(domain.pci) or domain.kind == "usb"
    yield f"# From 'xenveil driver-domain {domain.kind}'. Its clients' devices have backend={domain.name}."
    if domain.drivers:
        yield f"# Its image also has these, from --driver: {string(' '.join(domain.drivers))}"
    yield f"name = {string(domain.name)}"
    yield f"type = {string('hvm' if hvm else 'pvh')}"
    yield "driver_domain = 1"
    yield f"memory = {domain.memory_mb or DEFAULT_MEMORY_MB}"
    yield f"kernel = {string(f'{stem}.vmlinuz')}"
    yield f"ramdisk = {string(f'{stem}.initrd')}"
    yield f"cmdline = {string(' '.join(_cmdline(domain)))}"
    yield f"kaslr = {string(protection.kaslr)}"
    yield f"khide = {protection.khide}"
    yield f"on_crash = {string(ON_CRASH)}"
    if hvm:
        yield from ('vga = "none"', "vnc = 0")
    # Without seize=1 the domain would not start after a reboot of the host, as dom0's driver has the device again.
    pci = [spec if "seize=" in spec else f"{spec},seize=1" for spec in domain.pci]
    for key, values in ("pci", pci), ("vif", domain.vif), ("disk", domain.disk):
        if values:
            yield f"{key} = [{', '.join(map(string, values))}]"
    if not (domain.pci or domain.vif or domain.disk):
        key, example = DEVICE_KEYS.get(domain.kind, ("pci", "00:14.0,seize=1"))
        yield f"# It has no device yet. For example: {key} = [{string(example)}]"


def _write_image(stem: Path, kernel: GuestKernel, image: Initramfs) -> None:
    outputs.write_secret(Path(f"{stem}.vmlinuz"), [kernel.path.read_bytes()])
    outputs.write_secret(Path(f"{stem}.initrd"), image.pack())


def write(domain: DriverDomain, output: Path) -> str:
    """Writes the domain's files, and returns a sentence for the user that says what was done."""
    _check(domain)
    stem = Path(os.path.abspath(output)) / domain.name
    config = "".join(f"{line}\n" for line in _config(domain, stem)).encode()
    kernel = GuestKernel(domain.kernel, domain.modules, domain.layers)
    image = images.of_driver_domain(domain.kind, kernel, domain.drivers)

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
    kind: str
    drivers: Sequence[str]
    layers: Sequence[str]


def image_of(guest: Domain) -> Image | None:
    """Returns None unless this command wrote the guest's kernel and ramdisk."""
    kernel, ramdisk = guest.kernel(), guest.ramdisk()
    if not kernel or kernel.suffix != ".vmlinuz" or ramdisk != kernel.with_suffix(".initrd") or not ramdisk.is_file():
        return None
    contents = reader.read(ramdisk)
    if contents.kind not in images.KINDS:
        return None
    return Image(kernel.with_suffix(""), contents.kind, contents.drivers, sorted(guest.required_layers()))


def remake(old: Image) -> None:
    """Replaces the image by one of the newest kernel. The config stays as it is."""
    kernel = GuestKernel(NEWEST / "vmlinuz", None, old.layers)
    image = images.of_driver_domain(old.kind, kernel, old.drivers)
    with outputs.all_or_nothing(old.stem.parent) as scratch:
        _write_image(scratch / old.stem.name, kernel, image)


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", text, re.A):
        raise argparse.ArgumentTypeError("start with a letter, and use up to 64 letters, digits, '_', '.' and '-'")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=tuple(images.KINDS), metavar="KIND", help="net, storage or usb")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to")
    parser.add_argument("--name", type=_name, help="of the domain and its files (default: its kind)")
    for flag, metavar, meaning in (
        ("--pci", "BDF", "a PCI device to pass through, which makes it an HVM guest"),
        ("--vif", "SPEC", "a network card from another domain, as in xl's vif"),
        ("--disk", "SPEC", "a disk from another domain, as in xl's disk"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=meaning)
    memory, period = options.number("MiB"), options.number("milliseconds", MAX_PERIOD_MS)
    parser.add_argument("--memory", dest="memory_mb", type=memory, metavar="MIB", help=f"default: {DEFAULT_MEMORY_MB}")
    parser.add_argument("--period", dest="period_ms", type=period, metavar="MS", help="between moves (default: 20)")
    options.add_without(parser)
    options.add_image_options(parser)


def run(args: argparse.Namespace) -> None:
    domain = DriverDomain(*(getattr(args, field) for field in DriverDomain._fields))
    print(printable(write(domain._replace(name=args.name or args.kind), args.output)))
