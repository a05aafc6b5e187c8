# SPDX-License-Identifier: MIT
"""xenveil symbolize: turns a guest's addresses into functions, files and lines, by its layout record.

Whatever the log mentions ends up either among the places, or among the unplaced with a reason.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

from .. import XenveilError, files, print_error, printable
from ..kernel import logs, source_lines
from ..kernel.booted_kernel import BootedKernel, Build, Place
from ..kernel.logs import Mention
from ..kernel.xen_console import NOBODY, OWN_LOG
from ..xen import domains, history
from ..xen.history import Boot
from . import options

REPORT_VERSION = 1
MAX_LOG = 16 << 20
MAX_LINES_LISTED = 10
MAX_ALTERNATIVES = 16

OTHER_BOOT = "of another guest or boot"
NO_DOMAIN = "Xen names no domain there; include the head of its dump, or pass the address alone"
OUTSIDE = "an address outside the kernel's symbols: in a module, in generated code, or of another boot"
NO_SUCH_FUNCTION = "that boot had no such function of that size: it is generated code, cut, or of another boot"
NAMESAKES = "several functions have that name and that size"
SEVERAL_BOOTS = "boots {} fit equally well, and have different kernels or layouts; choose one with --boot"
NO_LINE = "the debug information has no line for that code"


class Where(TypedDict):
    """Where the log mentions something."""

    log_line: int
    column: int
    text: str


class Placed(Where):
    boot: int
    function: str
    offset: int
    size: int
    file: str | None
    line: int | None


class Unplaced(Where):
    reason: str


class SymbolizeReport(TypedDict):
    version: int
    places: list[Placed]
    unplaced: list[Unplaced]
    notes: list[str]


AnyWhere = TypeVar("AnyWhere", bound=Where)


class Options(NamedTuple):
    boot: int | None
    kernel: Path | None
    vmlinux: Path | None
    history: Path


class Found(NamedTuple):
    # A mention has more than one place if static functions share a name and a size.
    places: list[Place]
    report: Placed


def _find_boots(wanted: str, folder: Path, notes: dict[str, None]) -> list[Boot]:
    """Returns the guest's boots, oldest first. As in xl, a number is a domain's id and not a name."""
    by_id = wanted.isascii() and wanted.isdecimal() and len(wanted) < 10
    boots = history.by_id(folder, int(wanted)) if by_id else history.by_name(folder, wanted)
    running = domains.find_running(wanted) if folder == history.FOLDER else None
    if running and (boot := history.current_boot(running)):
        # The history lacks the running boot if dom0's disk was full when the guest started.
        if not any(each.layout == boot.layout and running.id in each.domids for each in boots):
            boots = [boot] if by_id else history.merge([*boots, boot])
    elif running and running.has_config():
        if not boots:
            raise XenveilError(f"{wanted!r} was started without kaslr, so it has no layout record; set that key")
        notes[f"{wanted!r} now runs without kaslr, so only logs of its earlier boots can be read"] = None
    if not boots:
        raise XenveilError(f"{folder} has no layout record of {wanted!r}; name a guest that was started with kaslr")
    return boots


def _addresses(kernel: BootedKernel, mention: Mention) -> list[int]:
    """Returns the addresses that a mention may stand for.

    A function must match in size too, since another build may have a function of that name, but hardly one of that
    size.
    """
    if not mention.function:
        return [mention.address]
    fits = mention.offset - mention.returns < mention.size
    return [start + mention.offset for start in kernel.addresses(mention.function, mention.size) if fits]


def _where(mention: Mention) -> Where:
    return {"log_line": mention.line + 1, "column": mention.end, "text": mention.text}


def _in_order(reports: Iterable[AnyWhere]) -> list[AnyWhere]:
    return sorted(reports, key=lambda report: (report["log_line"], report["column"]))


def _list_lines(reports: Iterable[Where]) -> str:
    numbers = sorted({report["log_line"] for report in reports})
    more = f" and {len(numbers) - MAX_LINES_LISTED:,} more" if len(numbers) > MAX_LINES_LISTED else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:MAX_LINES_LISTED]))}{more}"


class Symbolizer:
    def __init__(self, wanted: str, given: Options):
        self._options = given
        self._builds: dict[str, Build | XenveilError] = {}
        self._kernels: dict[int, BootedKernel] = {}
        self._found: dict[Build, list[Found]] = defaultdict(list)
        self._unplaced: dict[str, list[Unplaced]] = defaultdict(list)
        self._notes: dict[str, None] = {}
        # Boots are numbered as journalctl does it: 0 is the last, and -1 the one before it.
        self._boots = {-age: boot for age, boot in enumerate(reversed(_find_boots(wanted, given.history, self._notes)))}
        if given.boot is not None:
            if given.boot not in self._boots:
                raise XenveilError(f"that boot is not on record; use --boot 0 down to {min(self._boots)}")
            self._boots = {given.boot: self._boots[given.boot]}

    def _open(self, boot: Boot) -> Build | XenveilError:
        problems = []
        for path in filter(None, (self._options.kernel, *boot.kernel_files())):
            try:
                return Build(path, boot.layout.build_id)
            except XenveilError as error:
                problems.append(str(error))
        problem = problems[0] if problems else "the kernel that the guest booted is no longer where it was"
        return XenveilError(f"{problem}; --kernel takes the image of build {boot.layout.build_id}")

    def _kernel(self, number: int) -> BootedKernel | None:
        if number not in self._kernels:
            boot = self._boots[number]
            if boot.layout.build_id not in self._builds:
                self._builds[boot.layout.build_id] = self._open(boot)
            if not isinstance(build := self._builds[boot.layout.build_id], XenveilError):
                self._kernels[number] = BootedKernel(build, boot.layout.virtual_offset, boot.layout.seed)
        return self._kernels.get(number)

    def _skip(self, mentions: Iterable[Mention], reason: str) -> None:
        for mention in mentions:
            self._unplaced[reason].append({**_where(mention), "reason": reason})

    def _candidates(self, part: logs.Part) -> list[int] | str:
        """Returns the boots that this part of the log could come from, or the reason why there is none."""
        if part.is_pv:
            return "of a PV kernel such as dom0's"
        if part.owner == NOBODY:
            return NO_DOMAIN
        boots = {number: boot for number, boot in self._boots.items() if part.owner in (OWN_LOG, *boot.domids)}
        if not boots:
            return f"about domain {part.owner}, so {OTHER_BOOT}"
        fitting = [each for each, boot in boots.items() if part.virtual_offset in (None, boot.layout.virtual_offset)]
        # Records may lack the release, so it decides only if some boot is known to have had it.
        if part.release and any(boots[each].layout.release == part.release for each in fitting):
            return [each for each in fitting if boots[each].layout.release in (None, part.release)]
        return fitting or f"{OTHER_BOOT}, by the Kernel Offset that follows"

    def _choose(self, part: logs.Part, mentions: list[Mention]) -> list[int] | str:
        """Returns the boots that explain most of the mentions, newest first, or the reason why there is none."""
        if isinstance(candidates := self._candidates(part), str):
            return candidates
        addresses = sorted({each.address for each in mentions if not each.function})
        symbols = {(each.function, each.size) for each in mentions if each.function}
        scores = {
            number: (sum(bool(kernel.addresses(*symbol)) for symbol in symbols), kernel.count_held(addresses))
            for number in candidates
            if (kernel := self._kernel(number))
        }
        if not scores:
            return "the kernel of that boot could not be read"
        highest = max(scores.values())
        # If no named function fits, the part is another kernel's. Addresses that fit do not outweigh that, since all
        # kernels run in the same range of addresses.
        if symbols and not highest[0] and part.virtual_offset is None and self._options.boot is None:
            return f"{OTHER_BOOT}, as no function there has the size that it has in this one"
        return [number for number, score in scores.items() if score == highest]

    def _is_in_any(self, numbers: list[int], mention: Mention) -> bool:
        kernels = (self._kernels[number] for number in numbers)
        return any(kernel.count_held(sorted(_addresses(kernel, mention))) for kernel in kernels)

    def _place(self, number: int, mention: Mention) -> None:
        kernel, boot = self._kernels[number], self._boots[number]
        addresses = _addresses(kernel, mention)
        if not 0 < len(addresses) <= MAX_ALTERNATIVES:
            self._skip([mention], NAMESAKES if addresses else NO_SUCH_FUNCTION)
        elif not (places := [place for address in addresses if (place := kernel.place(address - mention.returns))]):
            self._skip([mention], OUTSIDE)
        else:
            started = time.strftime("%F %T", time.localtime(min(boot.time, 1 << 40)))
            self._notes[f"using boot {number}: domain {boot.domids[-1]}, started {started}"] = None
            function, offset, size, *_ = places[0]
            report: Placed = {
                **_where(mention),
                "boot": number,
                "function": function,
                "offset": offset + mention.returns,
                "size": size,
                "file": None,
                "line": None,
            }
            self._found[kernel.build].append(Found(places, report))

    def read(self, part: logs.Part) -> None:
        for mention in (each for each in part.mentions if each.problem):
            self._skip([mention], mention.problem)
        if not (mentions := [each for each in part.mentions if not each.problem]):
            return
        if isinstance(choice := self._choose(part, mentions), str):
            self._skip(mentions, choice)
            return
        # A named function has the same line in every boot of a build, but an address means something else in each.
        layouts = [self._boots[number].layout for number in choice]
        one_build = len({each.build_id for each in layouts}) == 1
        one_layout = one_build and len({(each.virtual_offset, each.seed) for each in layouts}) == 1
        undecided = SEVERAL_BOOTS.format(", ".join(map(str, choice)))
        for mention in mentions:
            if (one_build if mention.function else one_layout) or not self._is_in_any(choice, mention):
                self._place(choice[0], mention)
            else:
                self._skip([mention], undecided)

    def _add_source_lines(self, build: Build, found: list[Found]) -> XenveilError | None:
        start_kernel = next(iter(build.symbols.addresses("start_kernel")), None)
        addresses = {place.linked for each in found for place in each.places}
        try:
            vmlinux = source_lines.find(self._options.vmlinux, build.path, build.kernel.build_id)
            sources = source_lines.look_up(vmlinux, addresses, start_kernel)
        except XenveilError as error:
            return error
        lacking = defaultdict(list)
        for places, report in found:
            # Namesakes that are copies of one inline function have the same source line, and so count as one.
            source, *others = alternatives = dict.fromkeys(sources.get(place.linked) for place in places)
            if others:
                listed = " or ".join("{}:{}".format(*each) if each else "an unknown line" for each in alternatives)
                lacking[f"{NAMESAKES}, so it is {listed}"].append(report)
            elif source:
                report["file"], report["line"] = source
            elif places[0].is_code:
                lacking[NO_LINE].append(report)
        self._notes |= {f"{_list_lines(reports)}: {reason}": None for reason, reports in lacking.items()}
        return None

    def report(self) -> SymbolizeReport:
        for failure in (build for build in self._builds.values() if isinstance(build, XenveilError)):
            if not self._found:
                raise failure
            self._notes[f"some boots were not tried: {failure}"] = None
        failures = [error for build, found in self._found.items() if (error := self._add_source_lines(build, found))]
        if self._options.vmlinux and failures and len(failures) == len(self._found):
            raise failures[0]
        self._notes |= {f"no files and lines: {failure}": None for failure in failures}
        self._notes |= {f"not placed, {_list_lines(each)}: {reason}": None for reason, each in self._unplaced.items()}
        return {
            "version": REPORT_VERSION,
            "places": _in_order(each.report for found in self._found.values() for each in found),
            "unplaced": _in_order(report for reports in self._unplaced.values() for report in reports),
            "notes": list(self._notes),
        }


def collect(wanted: str, lines: list[str], given: Options) -> SymbolizeReport:
    symbolizer, parts = Symbolizer(wanted, given), logs.split(lines)
    if parts and all(mention.problem == logs.WIDE for part in parts for mention in part.mentions):
        raise XenveilError(f"the log has {logs.WIDE}")
    if not parts and any("\0" in line and not line.isascii() for line in lines):
        raise XenveilError("the log is not text; unpack it, or have journalctl print it")
    for part in parts:
        symbolizer.read(part)
    report = symbolizer.report()
    if not parts:
        report["notes"].append("the log has no kernel address, and no FUNCTION+0xOFFSET/0xSIZE")
    return report


def render(report: SymbolizeReport, lines: list[str]) -> Iterator[str]:
    """Yields the log's lines, with each place described right behind its mention."""
    by_line = defaultdict(list)
    for place in report["places"]:
        by_line[place["log_line"]].append(place)
    for number, line in enumerate(lines, 1):
        pieces, done = [], 0
        for place in by_line.get(number, ()):
            words = [] if "+" in place["text"] else ["{function}+{offset:#x}/{size:#x}".format(**place)]
            words += ["{file}:{line}".format(**place)] if place["file"] else []
            pieces += [line[done : place["column"]], f" ({' at '.join(words)})" if words else ""]
            done = place["column"]
        yield printable("".join([*pieces, line[done:]]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("domain", metavar="DOMAIN", help="a guest's name or id; it need not exist any more")
    parser.add_argument("log", nargs="?", default="-", metavar="LOG", help="an oops or raw addresses (default: stdin)")
    parser.add_argument("--boot", type=int, metavar="N", help="0: the last, -1: the one before (default: what fits)")
    parser.add_argument("--kernel", type=Path, help="the image that the guest booted, if it has moved")
    parser.add_argument("--vmlinux", type=Path, help="that kernel with debug information, for files and lines")
    parser.add_argument("--layouts", type=Path, default=history.FOLDER, metavar="DIR", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    lines = logs.decode(files.read_or_stdin(args.log, MAX_LOG, "the log", "pass only the part that matters"))
    report = collect(args.domain, lines, Options(args.boot, args.kernel, args.vmlinux, args.layouts))
    for note in report["notes"]:
        print_error(note)
    options.print_report(args, report, render(report, lines))
    if not report["places"]:
        raise XenveilError("nothing in the log is a place in this guest's kernel, for the reasons above")
