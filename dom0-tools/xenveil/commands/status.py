# SPDX-License-Identifier: MIT
"""xenveil status: which layers are in force in each guest, and their counters. It never shows an address."""

import argparse
from collections.abc import Iterator
from typing import TypedDict

from .. import printable
from ..kernel import entropy
from ..xen import devices, domains, layers, moving_modules, releases
from ..xen.hypervisor import Hypervisor
from ..xen.layers import AdelieLayer, FgkaslrLayer, GuestLayer, IntegrityLayer, KaslrLayer, KhideLayer, Layer
from . import options

REPORT_VERSION = 1

WITHOUT_BUILDER = "on, though not by the domain builder (guest-reported)"
TABLES_HIDDEN = "the tables that locate code are hidden (guest-reported)"
TABLES_READABLE = "the tables that locate code are READABLE: boot the newest kernel, without khide.tables=off"

HOST_NOTES = {
    "stock_xen": "this is not xenveil's Xen: stock xl ignores kaslr= and khide=, and xenveil's refuses them",
    "no_vmx": "khide is not available: it needs Intel VT-x with EPT",
    "no_hap": "khide is not available: EPT is off",
    "no_exec_only": "khide is not available: this CPU has no execute-only EPT entries",
    "no_altp2m": "khide is not available: add altp2m=1 to Xen's command line",
}
# These are for a host that has KHide.
INTEGRITY_NOTES = {
    "no_mbec": "integrity is not available: this CPU has no mode-based execute control, or Xen has ept=no-mbec",
    "other_version": "integrity is not available: reboot into the Xen that came with this xenveil",
}


class HostReport(TypedDict):
    khide: str
    integrity: str
    newest_release: str | None


class DomainReport(TypedDict):
    name: str
    id: int
    kernel: releases.KernelReport
    layers: layers.Layers
    devices: list[devices.Device]
    backends: str | None


class StatusReport(TypedDict):
    version: int
    host: HostReport
    domains: list[DomainReport]


def collect(wanted: str | None) -> StatusReport:
    xen, newest = Hypervisor(), releases.newest()
    guests = domains.guests() if wanted is None else [domains.find(wanted)]
    reports: list[DomainReport] = [
        {
            "name": domain.name,
            "id": domain.id,
            "kernel": releases.report(domain, newest),
            "layers": layers.of(domain, xen),
            "devices": devices.of(domain),
            "backends": devices.backends_state(domain),
        }
        for domain in guests
    ]
    host: HostReport = {"khide": xen.khide_support(), "integrity": xen.integrity_support(), "newest_release": newest}
    return {"version": REPORT_VERSION, "host": host, "domains": reports}


def _inactive(layer: Layer) -> str:
    return "NOT IN FORCE, though the config asks for it" if layer["requested"] else "off"


def _describe_kaslr(layer: KaslrLayer) -> Iterator[str]:
    if layer["source"] == "guest":
        yield WITHOUT_BUILDER
    elif layer["active"]:
        yield f"on: {entropy.BASE_TEXT.format(**layer)}"
    else:
        yield _inactive(layer) + (", unless the kernel moved itself; 'xenveil audit' tests that" * layer["requested"])


def _describe_fgkaslr(layer: FgkaslrLayer) -> Iterator[str]:
    if layer["source"] == "guest":
        yield WITHOUT_BUILDER
    else:
        yield f"on: {entropy.ORDER_TEXT.format(**layer)}" if layer["active"] else _inactive(layer)


def _describe_khide(layer: KhideLayer) -> Iterator[str]:
    if layer["state"] == "waiting":
        yield "waiting: the kernel has not sealed its code yet"
    elif not layer["active"]:
        yield _inactive(layer)
    else:
        yield "on: {hidden_pages} pages hidden, {declared_data_bytes} bytes of declared data".format(**layer)
        yield (
            "{emulated_reads} emulated reads, {refused_writes} refused writes, {refused_other} other refusals"
        ).format(**layer)
        yield "{patches} patches applied, {patch_sites} sites declared".format(**layer)
        yield f"{layer['memory_bytes'] / 2**20:.1f} of {layer['memory_limit_bytes'] >> 20} MiB used"
        yield f"{layer['guest_reported']['readable_executable_pages']} executable pages stay readable (guest-reported)"
        yield TABLES_HIDDEN if layer["guest_reported"]["tables_hidden"] else TABLES_READABLE


def _describe_integrity(layer: IntegrityLayer) -> Iterator[str]:
    if layer["state"] == "waiting":
        yield "waiting: the kernel has not sealed its code yet"
    elif not layer["active"]:
        yield _inactive(layer)
    else:
        yield f"on: {layer['constant_pages']} pages are constant"
        yield (
            "{refused_fetches} refused fetches, {refused_writes} refused writes, "
            "{refused_registers} refused changes of registers"
        ).format(**layer)


def _describe_reported(layer: GuestLayer) -> Iterator[str]:
    if layer["reported"]:
        yield f"{'on' if layer['active'] else _inactive(layer)} (guest-reported)"
    else:
        yield "not reported by the guest" + (", though the config asks for it" if layer["requested"] else "")


def _describe_adelie(layer: AdelieLayer) -> Iterator[str]:
    yield from _describe_reported(layer)
    yield from moving_modules.describe(layer)


def _describe_layers(found: layers.Layers) -> dict[str, Iterator[str]]:
    return {
        "kaslr": _describe_kaslr(found["kaslr"]),
        "fgkaslr": _describe_fgkaslr(found["fgkaslr"]),
        "diversity": _describe_reported(found["diversity"]),
        "khide": _describe_khide(found["khide"]),
        "lazarus": _describe_reported(found["lazarus"]),
        "flare": _describe_reported(found["flare"]),
        "adelie": _describe_adelie(found["adelie"]),
        "integrity": _describe_integrity(found["integrity"]),
    }


def _overview(guests: list[DomainReport]) -> Iterator[str]:
    rows = [("GUEST", "ID", "KERNEL", "LAYERS")]
    for guest in guests:
        found, kernel = layers.by_name(guest["layers"]), guest["kernel"]
        active = ",".join(name for name, layer in found.items() if layer["active"]) or "none"
        if lacking := [name for name, layer in found.items() if layer["requested"] and not layer["active"]]:
            active += f"; NOT IN FORCE: {','.join(lacking)}"
        release = (kernel["release"] or "unknown") + " (OUTDATED)" * bool(kernel["outdated"])
        rows.append((guest["name"], str(guest["id"]), release, active))
    yield from options.table(rows)
    yield ""


def render(report: StatusReport) -> Iterator[str]:
    if len(report["domains"]) > 1:
        yield from _overview(report["domains"])
    if note := HOST_NOTES.get(report["host"]["khide"]) or INTEGRITY_NOTES.get(report["host"]["integrity"]):
        yield f"Note: {note}."
    if not report["domains"]:
        yield "No guests are running."
    for domain in report["domains"]:
        yield f"{printable(domain['name'])} (domain {domain['id']})"
        rows = list(_describe_layers(domain["layers"]).items())
        rows += [(device["kind"], devices.describe(device)) for device in domain["devices"]]
        for name, lines in rows:
            for number, line in enumerate(lines):
                yield f"  {'' if number else name:11}{line}"
        if release := domain["kernel"]["release"]:
            newer = f": OUTDATED, as the newest is {report['host']['newest_release']}"
            yield f"  {'kernel':11}{release}{newer if domain['kernel']['outdated'] else ''}"
        if domain["backends"]:
            yield f"  {'backends':11}{printable(domain['backends'])} (guest-reported)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("domain", nargs="?", metavar="DOMAIN", help="a guest's name or id (default: all)")


def run(args: argparse.Namespace) -> None:
    report = collect(args.domain)
    options.print_report(args, report, render(report))
