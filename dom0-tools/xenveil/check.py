# SPDX-License-Identifier: MIT
"""xenveil check: would this guest get what its config asks for?"""

import codecs
from collections.abc import Iterator
from pathlib import Path

from . import LAYERS, Report, files, libvirt_xml, printable, settings, xl_config
from .forecast import TYPE_NAMES, Forecast, Verdict
from .guest_config import ConfigError, Findings, GuestConfig
from .host import Host
from .kernel_parameters import REQUIRE, KernelParameters

REPORT_VERSION = 1
MAX_CONFIG = 1 << 20
MAX_LINES = 10_000
MAX_SHOWN = 50
LABELS = {"error": "error", "warning": "warning", "unknown": "cannot know"}


def read_config(path: Path, findings: Findings) -> GuestConfig:
    data = bytes(files.read(path, MAX_CONFIG, "the config", "name a guest's xl config or libvirt XML"))
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or data[1:8:2] == bytes(4):
        raise ConfigError(1, "the file is in UTF-16, which neither xl nor virsh reads; save it as UTF-8")
    if data.count(b"\n") + data.count(b";") > MAX_LINES:
        raise ConfigError(None, f"the config is over the limit of {MAX_LINES:,} lines; name a guest's config")
    is_xml = data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<")
    return libvirt_xml.read(data, findings) if is_xml else xl_config.read(data, findings)


def _layers(config: GuestConfig, kernel: Path | None, host: Host, findings: Findings) -> Report:
    asked = settings.read(config, findings)
    parameters = KernelParameters(config.cmdline, findings)
    forecast = Forecast(config, asked, parameters, findings, host.is_dom0)
    forecast.open_kernel(kernel)

    layers: Report = {}
    for name in LAYERS:
        verdict = forecast.of(name)
        if name in asked.layers and verdict.result != "no" and host.is_dom0 and (obstacle := host.obstacle(name)):
            verdict = Verdict("no", obstacle)
        layers[name] = {"requested": name in asked.layers or name in parameters.required, **verdict._asdict()}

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
        findings.warning(f"the config asks for no protection; start with {config.spell('kaslr', 'base')}")
    return layers


def collect(path: Path, kernel: Path | None, host: Host) -> Report:
    findings, config, layers = Findings(), None, {}
    try:
        config = read_config(path, findings)
        layers = _layers(config, kernel, host, findings)
    except ConfigError as error:
        findings.error(str(error), error.line)
    failed = [name for name, layer in layers.items() if layer["requested"] and layer["result"] == "no"]
    ordered = sorted(dict.fromkeys(findings), key=lambda each: (list(LABELS).index(each.kind), each.line or 0))
    return {
        "version": REPORT_VERSION,
        "config": str(path),
        **{field: config and getattr(config, field) for field in ("format", "name", "type")},
        "ok": not failed and not any(each.kind == "error" for each in findings),
        "failed": failed,
        "layers": layers,
        "findings": [each._asdict() for each in ordered],
    }


def _describe(layer: Report) -> str:
    if layer["result"] == "no":
        return f"NO: {layer['detail']}" if layer["requested"] else "off"
    answer = "yes" if layer["result"] == "yes" else "cannot know"
    return answer + ("" if layer["requested"] else " (not asked for)") + (layer["detail"] and f": {layer['detail']}")


def _lines(report: Report) -> Iterator[str]:
    if report["layers"]:
        yield f"{report['name'] or 'A guest without a name'} ({TYPE_NAMES[report['type']]})"
    for name, layer in report["layers"].items():
        yield f"  {name:11}{_describe(layer)}"
    for finding in report["findings"][:MAX_SHOWN]:
        place = f"{report['config']}:{finding['line']}" if finding["line"] else report["config"]
        yield f"{place}: {LABELS[finding['kind']]}: {finding['message']}"
    if len(report["findings"]) > MAX_SHOWN:
        yield f"There are {len(report['findings']) - MAX_SHOWN:,} more; --json has them all."


def render(report: Report) -> Iterator[str]:
    return map(printable, _lines(report))
