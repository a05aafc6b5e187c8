# SPDX-License-Identifier: MIT
"""xenveil doctor: can this host run each layer, and what to change if not."""

import argparse
import re
import stat
from collections.abc import Iterator
from typing import TypedDict

from .. import LAYERS, XenveilError, print_error, printable
from ..alerts import roles
from ..xen import policy, updates
from ..xen.host import PACKAGED_XEN, TOOLSTACK_LAYERS, Host
from . import options

REPORT_VERSION = 1
GRUB_ENTRY = "xenveil"
LIBVIRT_DAEMONS = ("libvirtd", "virtxend")
WATCHER_UNIT = "lib/systemd/system/xenveil-watch.service"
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
    policy: policy.PolicyReport | None
    policy_error: str | None
    warnings: list[HostWarning]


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


def _no_watcher(host: Host) -> Iterator[str]:
    if (host.root / WATCHER_UNIT).exists() and host.is_dom0 and not roles.is_taken(roles.WATCHER):
        yield "nothing reports attacks and crashes; run 'systemctl start xenveil-watch'"


WARNINGS = {
    "security_updates": updates.missing_fixes,
    "stale_libxl": _stale_libxl,
    "boot_default": _boot_default,
    "readable_kernel": _readable_kernel,
    "no_watcher": _no_watcher,
}


def _policy(host: Host) -> tuple[policy.PolicyReport | None, str | None]:
    """Returns what the policy says of a guest that is not exempt, and why no such guest could start."""
    try:
        found = policy.read("")
    except policy.PolicyError as error:
        return None, f"no guest can start: {error}"
    if not (report := found.report()):
        return None, None
    for layer in dict.fromkeys([*report["required"], *(key for key in report["defaults"] if key in LAYERS)]):
        if host.obstacle(layer):
            line = found.lines[policy.KEYS.index("require" if layer in report["required"] else layer)]
            return report, f"{report['path']}:{line}: it asks for {layer}, which this host cannot give; mend either"
    return report, None


def collect(expected: list[str] | None, host: Host) -> DoctorReport:
    if host.is_dom0 and host.khide_support is None:
        raise XenveilError("only root may ask Xen what it supports: run the command with sudo")
    layers: dict[str, Readiness] = {}
    for name in LAYERS:
        reason = host.obstacle(name)
        layers[name] = {"expected": name in (expected or LAYERS), "ready": not reason, "reason": reason}
    failed = [name for name, layer in layers.items() if layer["expected"] and not layer["ready"]]
    policy_report, policy_error = _policy(host)
    return {
        "version": REPORT_VERSION,
        "ok": not failed and not policy_error,
        "xen": host.series + host.read("sys/hypervisor/version/extra") if host.is_dom0 else None,
        "failed": failed,
        "layers": layers,
        "policy": policy_report,
        "policy_error": policy_error,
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
    if report["policy"]:
        yield f"Policy: {policy.describe(report['policy'])}."
    for warning in report["warnings"]:
        yield f"Warning: {warning['message']}."


def render(report: DoctorReport) -> Iterator[str]:
    return map(printable, _lines(report))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    options.add_expect(parser, "exit 1 unless these can run (default: all)")
    parser.add_argument("--updates", action="store_true", help="only say which of Debian's fixes are missing, for apt")


def run(args: argparse.Namespace) -> None:
    if args.updates:
        for message in updates.missing_fixes(Host()):
            print_error(message)
        return
    report = collect(args.expect, Host())
    options.print_report(args, report, render(report))
    if report["policy_error"]:
        raise XenveilError(report["policy_error"])
    if report["failed"]:
        raise XenveilError(f"this host cannot run: {', '.join(report['failed'])}")
