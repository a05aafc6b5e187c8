# SPDX-License-Identifier: MIT
"""xenveil check: would this guest get what its config asks for?"""

import argparse
import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from .. import LAYERS, XenveilError, files, printable
from ..config import folders, libvirt_xml, settings, xl_config
from ..config.forecast import Forecast
from ..config.guest_config import ConfigError, Findings, GuestConfig, Text
from ..config.kernel_parameters import KernelParameters
from ..kernel.command_line import REQUIRE
from ..xen import policy, rules
from ..xen.host import Host
from . import options

REPORT_VERSION = 1
MAX_CONFIG = 1 << 20
MAX_LINES = 10_000
MAX_SHOWN = 50
LABELS = {"error": "error", "warning": "warning", "unknown": "cannot know"}
TYPE_NAMES = {"pv": "PV", "pvshim": "PV shim", "pvh": "PVH", "hvm": "HVM"}


class LayerVerdict(TypedDict):
    requested: bool
    result: str
    detail: str


class ReportedFinding(TypedDict):
    kind: str
    line: int | None
    message: str


class CheckReport(TypedDict):
    """docs/checking.md describes the fields."""

    version: int
    config: str
    format: str | None
    name: str | None
    type: str | None
    ok: bool
    failed: list[str]
    layers: dict[str, LayerVerdict]
    policy: policy.PolicyReport | None
    findings: list[ReportedFinding]


def read_file(path: Path) -> bytes:
    return bytes(files.read(path, MAX_CONFIG, "the config", "name a guest's xl config or libvirt XML"))


def read_config(path: Path, findings: Findings) -> GuestConfig:
    return parse_config(read_file(path), findings)


def parse_config(data: bytes, findings: Findings) -> GuestConfig:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or data[1:8:2] == bytes(4):
        raise ConfigError(1, "the file is in UTF-16, which neither xl nor virsh reads; save it as UTF-8")
    if data.count(b"\n") + data.count(b";") > MAX_LINES:
        raise ConfigError(None, f"the config is over the limit of {MAX_LINES:,} lines; name a guest's config")
    is_xml = data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<")
    return libvirt_xml.read(data, findings) if is_xml else xl_config.read(data, findings)


def _apply_policy(config: GuestConfig, findings: Findings) -> policy.PolicyReport | None:
    """Adds the policy's defaults to the config, as libxl would."""
    try:
        found = policy.read(config.name)
    except policy.PolicyError as error:
        findings.error(str(error))
        return None
    own = [text.value for text in config.extra]
    config.extra += [Text(setting, None) for setting in found.defaults_for(own)]
    if obstacle := found.obstacle(rules.complete_settings(settings.read(config, Findings()), config.for_rules())):
        findings.error(config.respell(obstacle))
    return found.report(own)


def _layers(config: GuestConfig, kernel: Path | None, host: Host, findings: Findings) -> dict[str, LayerVerdict]:
    asked = settings.read(config, findings)
    parameters = KernelParameters(config.cmdline, findings)
    forecast = Forecast(config, asked, parameters, findings, host)
    forecast.open_kernel(kernel)

    layers: dict[str, LayerVerdict] = {}
    for name in LAYERS:
        result, detail = forecast.of(name)
        requested = name in asked.layers or name in parameters.required
        layers[name] = {"requested": requested, "result": result, "detail": config.respell(detail)}

    if asked.layers and not host.is_dom0:
        findings.unknown("whether the host runs xenveil, as this machine is no dom0; run 'xenveil doctor' there")
    elif asked.layers and host.khide_support is None:
        findings.unknown("whether the running Xen is xenveil's, which only root may ask; use sudo")
    unguarded = [name for name in asked.layers if name not in parameters.required]
    if unguarded and forecast.obeys_require:
        findings.warning(
            f"on a stock Xen the guest would start unprotected; add {REQUIRE}={','.join(unguarded)} "
            "to the kernel's command line"
        )
    if not any(layer["requested"] for layer in layers.values()):
        findings.warning(config.respell('the config asks for no protection; start with kaslr = "base"'))
    return layers


def collect(path: Path, kernel: Path | None, host: Host) -> CheckReport:
    return examine(read_file(path), path, kernel, host)


def examine(data: bytes, path: Path, kernel: Path | None, host: Host) -> CheckReport:
    """Judges the text of a config. The path only names it in the report."""
    findings, config, layers, from_policy = Findings(), None, {}, None
    try:
        config = parse_config(data, findings)
        from_policy = _apply_policy(config, findings)
        layers = _layers(config, kernel, host, findings)
    except ConfigError as error:
        findings.error(str(error), error.line)
    failed = [name for name, layer in layers.items() if layer["requested"] and layer["result"] == "no"]
    ordered = sorted(dict.fromkeys(findings), key=lambda each: (list(LABELS).index(each.kind), each.line or 0))
    return {
        "version": REPORT_VERSION,
        "config": str(path),
        "format": config.format if config else None,
        "name": config.name if config else None,
        "type": config.type if config else None,
        "ok": not failed and not any(each.kind == "error" for each in findings),
        "failed": failed,
        "layers": layers,
        "policy": from_policy,
        "findings": [{"kind": kind, "line": line, "message": message} for kind, line, message in ordered],
    }


def _describe(layer: LayerVerdict) -> str:
    if layer["result"] == "no":
        return f"NO: {layer['detail']}" if layer["requested"] else "off"
    answer = "yes" if layer["result"] == "yes" else "cannot know"
    return answer + ("" if layer["requested"] else " (not asked for)") + (layer["detail"] and f": {layer['detail']}")


def _lines(report: CheckReport) -> Iterator[str]:
    if report["layers"] and report["type"]:
        yield f"{report['name'] or 'A guest without a name'} ({TYPE_NAMES[report['type']]})"
    for name, layer in report["layers"].items():
        yield f"  {name:11}{_describe(layer)}"
    if report["policy"]:
        yield f"  {'policy':11}{policy.describe(report['policy'])}"
    for finding in report["findings"][:MAX_SHOWN]:
        place = f"{report['config']}:{finding['line']}" if finding["line"] else report["config"]
        yield f"{place}: {LABELS[finding['kind']]}: {finding['message']}"
    if len(report["findings"]) > MAX_SHOWN:
        yield f"There are {len(report['findings']) - MAX_SHOWN:,} more; --json has them all."


def render(report: CheckReport) -> Iterator[str]:
    return map(printable, _lines(report))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    meaning = "an xl config, a libvirt domain's XML, or a folder of *.cfg and *.xml"
    parser.add_argument("configs", type=Path, nargs="+", metavar="CONFIG", help=meaning)
    parser.add_argument("--kernel", type=Path, help="a copy of the guest's kernel, if the config does not lead to it")


def _collect_among_many(path: Path, kernel: Path | None, host: Host) -> CheckReport:
    """A file that cannot be read fails by itself, and does not keep the others from being checked."""
    try:
        return collect(path, kernel, host)
    except XenveilError as error:
        finding: ReportedFinding = {"kind": "error", "line": None, "message": str(error)}
        return {
            "version": REPORT_VERSION,
            "config": str(path),
            "format": None,
            "name": None,
            "type": None,
            "ok": False,
            "failed": [],
            "layers": {},
            "policy": None,
            "findings": [finding],
        }


def _run_on_many(args: argparse.Namespace) -> None:
    paths, empty = folders.expand(args.configs, [".cfg", ".xml"])
    if not paths:
        raise XenveilError(f"{str(empty[0])!r} has no *.cfg and no *.xml; name the configs themselves")
    host = Host()
    reports = [_collect_among_many(path, args.kernel, host) for path in paths]
    failed = [report["config"] for report in reports if not report["ok"]]
    lines = (line for each in reports for line in (printable(f"==> {each['config']} <=="), *render(each)))
    options.print_report(
        args, {"version": REPORT_VERSION, "ok": not failed, "failed": failed, "configs": reports}, lines
    )
    if failed:
        raise XenveilError(
            f"{len(failed)} of {len(reports)} would not start, or not get what they ask for: {', '.join(failed)}"
        )


def run(args: argparse.Namespace) -> None:
    if len(args.configs) > 1 or folders.is_folder(args.configs[0]):
        _run_on_many(args)
        return
    report = collect(args.configs[0], args.kernel, Host())
    options.print_report(args, report, render(report))
    if not report["ok"]:
        raise XenveilError("the guest would not start, or not get what its config asks for")
