# SPDX-License-Identifier: MIT
"""xenveil selftest: shows on this very host that each layer works, and what it costs. The report has no secret."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

from .. import LAYERS, XenveilError, printable
from ..alerts import roles
from ..config.conversion import MODULES_IMAGE
from ..config.protection import Protection
from ..selftest import guests
from ..version import VERSION
from ..xen import libraries, releases
from ..xen.host import Host
from . import audit, options

REPORT_VERSION = 1
SCRATCH = Path("/var/lib/xenveil")
LOOPS = {"calls": "system calls", "processes": "processes", "memory": "files in memory", "disk": "disk reads"}
# For these, no setting of the host would help.
LACKING_HARDWARE = ("no_vmx", "no_exec_only", "no_mbec")
WORDS = {"pass": "pass", "fail": "FAIL", "impossible": "not possible here", "untested": "untested"}
PROBES = {
    "kaslr": "its kernel is not where the control's is",
    "fgkaslr": "its functions are in another order than the control's",
    "khide": "its code reads as NOPs from within and from dom0, and the control's does not",
    "lazarus": "user mode's page tables show nothing of its layout, and the control's do",
    "flare": "dummies fill the ranges of its image and modules, and not the control's",
    "adelie": "its modules move, and the control's stay",
    "integrity": "Xen enforces its rules, and none of its executable pages can be read, unlike the control's",
}


class Check(TypedDict):
    result: Literal["pass", "fail", "impossible", "untested"]
    detail: str


class Cost(TypedDict):
    control_seconds: float
    protected_seconds: float


class SelftestReport(TypedDict):
    """docs/selftest.md describes the fields."""

    version: int
    ok: bool
    host: dict[str, str]
    checks: dict[str, Check]
    costs: dict[str, Cost]


class Sighting(NamedTuple):
    """What the probes find in one guest."""

    audited: dict[str, audit.LayerAudit]
    reads_nops: bool
    order: list[str]

    def shows(self, layer: str, control: "Sighting") -> bool | None:
        """Whether the probes find the layer in force, or None if they disagree or could not tell."""
        from_outside = {"pass": True, "fail": False}.get(self.audited[layer]["result"])
        from_within = {"khide": self.reads_nops, "fgkaslr": self.order != control.order}.get(layer, from_outside)
        return from_outside if from_within == from_outside else None


def _probe(guest: guests.Throwaway) -> Sighting:
    read = guest.ask("nops")
    if read[1:] != ["64"]:
        raise XenveilError(f"{guest.name} cannot read /proc/kcore; test a kernel with CONFIG_PROC_KCORE=y")
    return Sighting(audit.collect(guest.name, ())["layers"], read[0] == "64", guest.ask("order"))


def _judge(layer: str, protected: Sighting, control: Sighting) -> Check:
    if control.shows(layer, control) is not False:
        return {
            "result": "fail",
            "detail": f"the probe does not get through in the control: {control.audited[layer]['detail']}",
        }
    if not protected.shows(layer, control):
        seen = protected.audited[layer]
        return {
            "result": "fail",
            "detail": "the guest's own probe gets through" if seen["result"] == "pass" else seen["detail"],
        }
    return {"result": "pass", "detail": PROBES[layer]}


def _timings(guest: guests.Throwaway, boot_seconds: float) -> dict[str, float]:
    found = {"boot": boot_seconds}
    for loop in LOOPS:
        if len(answer := guest.ask(loop)) != 2:
            raise XenveilError(f"the loop of {LOOPS[loop]} failed in {guest.name}; see 'xl dmesg'")
        found[loop] = int(answer[1]) / int(answer[0]) / 100
    return found


def _progress(step: str) -> None:
    print(f"xenveil: {step}...", file=sys.stderr, flush=True)


def _run_guests(report: SelftestReport, without: list[str], boot_files: Path, scratch: Path, timeout: int) -> None:
    def guest(role: str, *off: str) -> guests.Throwaway:
        _progress(f"testing the guest {role}")
        return guests.Throwaway(role, Protection([*without, *off]), boot_files, scratch, timeout)

    checks, protected_layers = report["checks"], [name for name in Protection(without).layers if name in PROBES]
    guests.write_ramdisk(boot_files, scratch / "initrd")
    with (plain := guest("control", *LAYERS)).running() as seconds:
        control, control_times = _probe(plain), _timings(plain, seconds)
    with (protected := guest("protected")).running() as seconds:
        before = _probe(protected)
        checks |= {layer: _judge(layer, before, control) for layer in protected_layers}
        for name, taken in _timings(protected, seconds).items():
            report["costs"][name] = {"control_seconds": control_times[name], "protected_seconds": taken}
        _progress("saving and restoring it")
        protected.save_and_restore()
        after = _probe(protected)
        lost = [layer for layer in protected_layers if before.shows(layer, control) and not after.shows(layer, control)]
        checks["restore"] = (
            {"result": "fail", "detail": f"the restored guest has lost {', '.join(lost)}"}
            if lost
            else {"result": "pass", "detail": "the probes find the same after a save and a restore"}
        )
    # FLARE hides nothing beside LAZARUS, so it takes a guest of its own.
    with (flare := guest("flare", "lazarus")).running():
        checks["flare"] = _judge("flare", _probe(flare), control)


def _describe_host(host: Host, boot_files: Path) -> dict[str, str]:
    cpu, identity = host.cpu, boot_files / "id"
    # A release ends in a fingerprint of the seed, which is for the host's own users.
    release = identity.read_text().partition(releases.MARK)[0] + releases.MARK if identity.is_file() else "none"
    return {
        "xenveil": VERSION,
        "xen": host.series + host.read("sys/hypervisor/version/extra"),
        "cpu": f"{cpu.get('model name')}, family {cpu.get('cpu family')}, model {cpu.get('model')}",
        "dom0": os.uname().release.partition(f"-{releases.MARK}")[0],
        "guest": release,
    }


def collect(boot_files: Path, timeout: int, host: Host) -> SelftestReport:
    libraries.check_dom0()
    checks: dict[str, Check] = {
        name: {"result": "untested", "detail": "an earlier failure kept it from running"}
        for name in (*LAYERS, "restore")
    }
    checks["diversity"]["detail"] = "the guests require it, but nothing outside can show that a seed is secret"
    report: SelftestReport = {
        "version": REPORT_VERSION,
        "ok": False,
        "host": _describe_host(host, boot_files),
        "checks": checks,
        "costs": {},
    }
    obstacles = {name: obstacle for name in LAYERS if (obstacle := host.obstacle(name))}
    support = {"khide": host.khide_support, "integrity": host.integrity_support}
    for name, obstacle in obstacles.items():
        is_impossible = support.get(name) in LACKING_HARDWARE
        checks[name] = {"result": "impossible" if is_impossible else "fail", "detail": obstacle}

    if obstacles.keys() <= support.keys():
        try:
            if not (boot_files / MODULES_IMAGE).is_file():
                raise XenveilError(
                    f"there is no guest kernel in {str(boot_files)!r}; install xenveil-guest-kernel-RELEASE"
                )
            SCRATCH.mkdir(exist_ok=True)
            with (
                roles.claim(roles.SELFTEST, "a self-test runs already; wait for it"),
                tempfile.TemporaryDirectory(prefix="selftest.", dir=SCRATCH) as scratch,
            ):
                _run_guests(report, list(obstacles), boot_files, Path(scratch), timeout)
        except XenveilError as error:
            checks["guests"] = {"result": "fail", "detail": str(error)}
    report["ok"] = all(check["result"] != "fail" for check in checks.values())
    return report


def _lines(report: SelftestReport) -> Iterator[str]:
    yield from (f"{name + ':':9}{value}" for name, value in report["host"].items())
    for name, check in report["checks"].items():
        yield f"  {name:11}{WORDS[check['result']]}: {check['detail']}"
    if report["costs"]:
        yield f"{'Milliseconds for one round':28}{'control':>10}{'protected':>11}"
    for name, cost in report["costs"].items():
        control, protected = cost["control_seconds"], cost["protected_seconds"]
        times = f"{control * 1000:10.2f}{protected * 1000:11.2f}"
        yield f"  {LOOPS.get(name, name):26}{times}{protected / control - 1:+8.0%}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    options.add_boot_files(parser, releases.NEWEST)
    options.add_timeout(parser)


def run(args: argparse.Namespace) -> None:
    report = collect(args.boot_files.absolute(), args.timeout, Host())
    options.print_report(args, report, map(printable, _lines(report)))
    if not report["ok"]:
        failed = [name for name, check in report["checks"].items() if check["result"] == "fail"]
        raise XenveilError(f"the self-test failed: {', '.join(failed)}")
