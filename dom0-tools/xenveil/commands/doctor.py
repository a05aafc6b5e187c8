# SPDX-License-Identifier: MIT
"""xenveil doctor: can this host run each layer, and what to change if not."""

import argparse
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator
from typing import TypedDict

from .. import LAYERS, XenveilError, printable
from ..xen.host import PACKAGED_XEN, TOOLSTACK_LAYERS, Host
from . import options

REPORT_VERSION = 1
GRUB_ENTRY = "xenveil"
LIBVIRT_DAEMONS = ("libvirtd", "virtxend")
PACKAGED_KERNELS = "usr/lib/xenveil/kernels/vmlinuz-*"


class Readiness(TypedDict):
    expected: bool
    ready: bool
    reason: str | None


class HostWarning(TypedDict):
    name: str
    message: str


class DoctorReport(TypedDict):
    """docs/checking.md describes the fields."""

    version: int
    ok: bool
    xen: str | None
    failed: list[str]
    layers: dict[str, Readiness]
    warnings: list[HostWarning]


def _package_field(host: Host, package: str, field: str) -> str:
    """Returns an empty string unless the package is installed."""
    query = ["dpkg-query", f"--admindir={host.root / 'var/lib/dpkg'}", "-Wf", f"${{db:Status-Status}} ${{{field}}}"]
    state, _, value = subprocess.run([*query, package], capture_output=True, text=True).stdout.partition(" ")
    return value if state == "installed" else ""


def _security_updates(host: Host) -> Iterator[str]:
    if not shutil.which("dpkg-query"):
        return
    for package in "xenveil-hypervisor", "xenveil-toolstack":
        source = re.fullmatch(r"xen \(= ((\d+\.\d+)\S*)\)", _package_field(host, package, "Built-Using"))
        if not source:
            continue
        peer = f"xen-hypervisor-{source[2]}-amd64" if package == "xenveil-hypervisor" else f"xen-utils-{source[2]}"
        stock = _package_field(host, peer, "Version")
        if stock and not subprocess.run(["dpkg", "--compare-versions", stock, "gt", source[1]]).returncode:
            yield (
                f"{package} is built from Xen {source[1]}, and lacks the fixes in Debian's {stock}; "
                "run 'make update debs', and install the new packages"
            )
            return


def _stale_libxl(host: Host) -> Iterator[str]:
    if not host.libxl:
        return
    current = f"/{host.libxl.resolve().relative_to(host.root)}"
    for process in sorted(host.root.glob("proc/[0-9]*")):
        name = host.read(f"proc/{process.name}/comm")
        if name in LIBVIRT_DAEMONS:
            # The maps show a replaced library as deleted, and a diverted one under its new name.
            held = re.findall(r" (/.*/libxenlight\.so.*)", host.read(f"proc/{process.name}/maps"))
            if set(held) - {current}:
                yield f"{name} holds an earlier libxl, which may ignore the settings; run 'systemctl restart {name}'"


def _boot_default(host: Host) -> Iterator[str]:
    if not (host.root / PACKAGED_XEN).exists():
        return
    menu = host.read("boot/grub/grub.cfg")
    saved = 'set default="${saved_entry}"' in menu and f"saved_entry={GRUB_ENTRY}\n" in host.read("boot/grub/grubenv")
    if f"'{GRUB_ENTRY}' {{" not in menu:
        yield "GRUB's menu has no entry for xenveil's Xen; install a kernel for dom0, and run update-grub"
    elif f'set default="{GRUB_ENTRY}"' not in menu and not saved:
        yield f"the next boot is not into xenveil's Xen; set GRUB_DEFAULT={GRUB_ENTRY}, and run update-grub"


def _readable_kernel(host: Host) -> Iterator[str]:
    for path in sorted(host.root.glob(PACKAGED_KERNELS)):
        if path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            yield f"others than root can read {path}, whose code is a secret; run 'chmod 600' on it"


WARNINGS = {
    "security_updates": _security_updates,
    "stale_libxl": _stale_libxl,
    "boot_default": _boot_default,
    "readable_kernel": _readable_kernel,
}


def collect(expected: list[str] | None, host: Host) -> DoctorReport:
    if host.is_dom0 and host.khide_support is None:
        raise XenveilError("only root may ask Xen what it supports: run the command with sudo")
    layers: dict[str, Readiness] = {}
    for name in LAYERS:
        reason = host.obstacle(name)
        layers[name] = {"expected": name in (expected or LAYERS), "ready": not reason, "reason": reason}
    failed = [name for name, layer in layers.items() if layer["expected"] and not layer["ready"]]
    return {
        "version": REPORT_VERSION,
        "ok": not failed,
        "xen": host.series + host.read("sys/hypervisor/version/extra") if host.is_dom0 else None,
        "failed": failed,
        "layers": layers,
        "warnings": [{"name": name, "message": message} for name, find in WARNINGS.items() for message in find(host)],
    }


def _lines(report: DoctorReport) -> Iterator[str]:
    yield f"Xen {report['xen']}" if report["xen"] else "Not a Xen host"
    first_with: dict[str, str] = {}
    for name, layer in report["layers"].items():
        if not layer["reason"]:
            answer = "ready" if name in TOOLSTACK_LAYERS else "ready, for a guest whose kernel has it"
        else:
            first = first_with.setdefault(layer["reason"], name)
            answer = f"{'NO' if layer['expected'] else 'no'}: {layer['reason'] if first == name else f'as for {first}'}"
        yield f"  {name:11}{answer}"
    for warning in report["warnings"]:
        yield f"Warning: {warning['message']}."


def render(report: DoctorReport) -> Iterator[str]:
    return map(printable, _lines(report))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    options.add_expect(parser, "exit 1 unless these can run (default: all)")


def run(args: argparse.Namespace) -> None:
    report = collect(args.expect, Host())
    options.print_report(args, report, render(report))
    if report["failed"]:
        raise XenveilError(f"this host cannot run: {', '.join(report['failed'])}")
