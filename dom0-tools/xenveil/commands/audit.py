# SPDX-License-Identifier: MIT
"""xenveil audit: tests each layer from outside, whatever the guest says of itself."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Literal, TypedDict

from .. import LAYERS, UntestableError, XenveilError, printable
from ..paging import code_tables
from ..paging.leaks import Leak
from ..paging.survey import Survey
from ..paging.verdicts import CHECKS, Evidence, Verdict, judge
from ..xen import domains, layers
from ..xen.guest_state import GuestState
from ..xen.hypervisor import Hypervisor
from . import options

REPORT_VERSION = 1

Result = Literal["pass", "fail", "untested"]
RESULTS: dict[bool | None, Result] = {True: "pass", False: "fail", None: "untested"}


class LayerAudit(TypedDict):
    expected: bool
    result: Result
    detail: str


class PageTablesReport(TypedDict):
    user_mode_runs_on: Literal["kernel", "user"]
    ranges: dict[str, Leak]


class AuditReport(TypedDict):
    version: int
    name: str
    id: int
    failed: list[str]
    layers: dict[str, LayerAudit]
    page_tables: PageTablesReport | None
    code_tables: code_tables.TablesReport | None


def examine(evidence: Evidence) -> tuple[dict[str, Verdict], PageTablesReport]:
    survey = evidence.survey
    page_tables: PageTablesReport = {
        "user_mode_runs_on": "kernel" if survey.user_root is None else "user",
        "ranges": survey.leaks,
    }
    return {name: judge(check, evidence) for name, check in CHECKS.items()}, page_tables


def _expected_by_default(claims: layers.Layers) -> list[str]:
    """Returns the layers that the config asks for or that are said to be in force.

    It leaves out those that the guest claims and that no test from outside could confirm.
    """
    on_its_word = {
        "fgkaslr": claims["fgkaslr"]["source"] == "guest",
        "diversity": True,
        "adelie": not claims["adelie"].get("modules"),
    }
    return [
        name
        for name, claim in layers.by_name(claims).items()
        if (not on_its_word.get(name) if claim["active"] else claim["requested"])
    ]


def collect(wanted: str, expected: Sequence[str] | None) -> AuditReport:
    return collect_of(domains.find(wanted), expected)


def collect_of(domain: domains.Domain, expected: Sequence[str] | None) -> AuditReport:
    claims, guest = layers.of(domain, Hypervisor()), GuestState(domain.id)
    if expected is None:
        expected = _expected_by_default(claims)

    def survey() -> Survey:
        with guest.paused():
            return Survey(guest.cpus(), guest.read)

    verdicts: dict[str, Verdict] = {}
    page_tables, tables, obstacle = None, None, ""
    try:
        first = survey()
        search = functools.cache(lambda: code_tables.search(first, guest.read, guest.is_populated()))
        said = claims["khide"], claims["adelie"], claims["integrity"]
        evidence = Evidence(first, guest.read, domain.layout(), *said, survey, search, domain.wake_modules)
        verdicts, page_tables = examine(evidence)
        tables = search()
    except UntestableError as error:
        obstacle = str(error)

    if claims["fgkaslr"]["source"] == "guest":
        verdicts["fgkaslr"] = None, "the domain builder did not shuffle it, so there is only the guest's word"
    if claims["diversity"]["requested"] and not claims["diversity"]["active"]:
        verdicts["diversity"] = False, "not even the guest says that it has it; boot xenveil's kernel, with its modules"

    results: dict[str, LayerAudit] = {}
    for name in LAYERS:
        why_not = obstacle if name in CHECKS else "nothing outside the guest can show that a seed is secret"
        passes, detail = verdicts.get(name, (None, why_not))
        results[name] = {"expected": name in expected, "result": RESULTS[passes], "detail": detail}
    failed = [name for name, layer in results.items() if layer["expected"] and layer["result"] != "pass"]
    return {
        "version": REPORT_VERSION,
        "name": domain.name,
        "id": domain.id,
        "failed": failed,
        "layers": results,
        "page_tables": page_tables,
        "code_tables": tables,
    }


def _render_tables(tables: code_tables.TablesReport) -> Iterator[str]:
    searched = "memory" if tables["whole_memory"] else "image, as not all of its memory can be read"
    if not (sources := code_tables.readable(tables)):
        yield f"No table that locates its kernel's functions was found in its {searched}."
        return
    yield f"Functions of its kernel that a reader can locate, by the tables in its {searched}:"
    for source in sources:
        found = tables["sources"][source]
        share = "?" if found["share"] is None else f"{found['share']:.1%}"
        yield f"  {source:17}{share:>7}  by {found['places']:,} addresses"


def render(report: AuditReport) -> Iterator[str]:
    yield f"{printable(report['name'])} (domain {report['id']})"
    for name, layer in report["layers"].items():
        words = {"pass": "pass", "fail": "FAIL", "untested": "UNTESTED"} if layer["expected"] else {"fail": "off"}
        yield f"  {name:11}{words.get(layer['result'], layer['result']):10}{layer['detail']}"
    if report["code_tables"]:
        yield from _render_tables(report["code_tables"])
    if not report["page_tables"]:
        return
    yield f"Bits of each position that the {report['page_tables']['user_mode_runs_on']} page tables show to user mode:"
    yield f"  {'':11}{'leaked':>7}{'of':>7}{'presence':>10}{'page size':>11}{'NX':>7}"
    for name, leak in report["page_tables"]["ranges"].items():
        parts = "{presence:10.1f}{page_size:11.1f}{nx:7.1f}".format(**leak["leaked_bits_by"])
        found = f"  found at {leak['recovered_address']}" if leak["recovered_address"] else ""
        yield f"  {name:11}{leak['leaked_bits']:7.1f}{leak['entropy_bits']:7.1f}{parts}{found}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("domain", nargs="?", metavar="DOMAIN", help="a guest's name or id; it is paused for a moment")
    which.add_argument("--all", action="store_true", help="every guest, one after another")
    options.add_expect(
        parser, "exit 1 unless these pass (default: those that the config asks for or the guest reports)"
    )


def _run_on_all(args: argparse.Namespace) -> None:
    reports, errors = [], {}
    for domain in domains.guests():
        try:
            reports.append(collect_of(domain, args.expect))
        except XenveilError as error:
            errors[domain.name] = str(error)
    failed = [*(report["name"] for report in reports if report["failed"]), *errors]
    lines = [line for report in reports for line in render(report)]
    lines += [printable(f"{name} could not be audited: {error}") for name, error in errors.items()]
    whole = {"version": REPORT_VERSION, "ok": not failed, "failed": failed, "domains": reports, "errors": errors}
    options.print_report(args, whole, lines or ["No guests are running."])
    if failed:
        raise XenveilError(f"an expected layer is not shown to be in force in: {', '.join(failed)}")


def run(args: argparse.Namespace) -> None:
    if args.all:
        _run_on_all(args)
        return
    report = collect(args.domain, args.expect)
    options.print_report(args, report, render(report))
    if report["failed"]:
        raise XenveilError(f"expected, and not shown to be in force: {', '.join(report['failed'])}")
