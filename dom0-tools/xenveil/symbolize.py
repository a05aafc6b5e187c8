# SPDX-License-Identifier: MIT
"""xenveil symbolize: turns a guest's addresses into functions, files and lines, by its layout record."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import Report, XenveilError, domains, kernel_file, layouts, logs, printable, source_lines
from .elf import KERNEL_MAP
from .kallsyms import Kallsyms
from .layouts import Boot, Layout
from .shuffle import Shuffle

REPORT_VERSION = 1
MAX_LOG = 16 << 20


@dataclass(frozen=True)
class Options:
    boot: int | None
    kernel: Path | None
    vmlinux: Path | None
    history: Path


class Build:
    """A kernel that the guest has run."""

    def __init__(self, path: Path, build_id: str):
        self.path = path
        self.kernel = kernel_file.read(path).kernel
        if self.kernel.build_id != build_id:
            raise XenveilError(f"{str(path)!r} is not the kernel that the guest booted")
        self.base = KERNEL_MAP + self.kernel.start
        self.symbols = Kallsyms(self.kernel.load(0), self.base)
        self._shuffles: dict[bytes, Shuffle] = {}

    def count_held(self, layout: Layout, ascending: list[int]) -> int:
        start = self.base + layout.virtual_offset
        return bisect_left(ascending, start + self.kernel.size) - bisect_left(ascending, start)

    def symbol_address(self, mention: logs.Mention) -> int | None:
        """Another build may have the same name, but hardly the same size."""
        fits = mention.function and mention.offset - mention.returns < mention.size
        start = self.symbols.address(mention.function, mention.size) if fits else None
        return start and start + mention.offset

    def linked_address(self, layout: Layout, mention: logs.Mention) -> int | None:
        if mention.function:
            return self.symbol_address(mention)
        if not self.count_held(layout, [mention.address]):
            return None
        position = mention.address - layout.virtual_offset - self.base
        if layout.seed:
            if layout.seed not in self._shuffles:
                self._shuffles[layout.seed] = Shuffle(self.kernel.plan(), layout.seed)
            position = self._shuffles[layout.seed].linked(position)
        return self.base + position


def _find_boots(wanted: str, history: Path, notes: dict[str, None]) -> list[Boot]:
    """Oldest first. As in xl, a number is an id."""
    by_id = wanted.isascii() and wanted.isdecimal() and len(wanted) < 10
    boots = layouts.by_id(history, int(wanted)) if by_id else layouts.by_name(history, wanted)
    running = domains.find_running(wanted) if history == layouts.HISTORY else None
    if running and not by_id:
        layout = running.layout()
        if not layout and not boots:
            raise XenveilError(f"{wanted!r} was started without kaslr, so it has no layout record; set that key")
        if not layout:
            notes[f"{wanted!r} now runs without kaslr, so only logs of its earlier boots can be read"] = None
        # It has been renamed.
        if layout and all(boot.layout != layout for boot in boots):
            boots += layouts.by_id(history, running.id)
    if not boots:
        raise XenveilError(f"{history} has no layout record of {wanted!r}; name a guest that was started with kaslr")
    return boots


class Symbolizer:
    def __init__(self, wanted: str, options: Options):
        self._options = options
        self._builds: dict[str, Build | XenveilError] = {}
        self.notes: dict[str, None] = {}
        # Numbered as journalctl does: 0 is the last, and -1 the one before it.
        self._boots = {
            -age: boot for age, boot in enumerate(reversed(_find_boots(wanted, options.history, self.notes)))
        }
        if options.boot is not None:
            if options.boot not in self._boots:
                raise XenveilError(f"that boot is not on record; use --boot 0 down to {min(self._boots)}")
            self._boots = {options.boot: self._boots[options.boot]}

    def _open(self, boot: Boot) -> Build | XenveilError:
        # A path from a save file could name a pipe or a device.
        recorded = boot.kernel if boot.kernel and boot.kernel.is_file() else None
        problems = []
        for path in filter(None, (self._options.kernel, recorded)):
            try:
                return Build(path, boot.layout.build_id)
            except XenveilError as error:
                problems.append(str(error))
        problem = problems[0] if problems else "the kernel that the guest booted is no longer where it was"
        return XenveilError(f"{problem}; --kernel takes the image of build {boot.layout.build_id}")

    def _build(self, boot: Boot) -> Build | None:
        if boot.layout.build_id not in self._builds:
            self._builds[boot.layout.build_id] = self._open(boot)
        build = self._builds[boot.layout.build_id]
        return None if isinstance(build, XenveilError) else build

    def _choose(self, part: logs.Part) -> tuple[int, Build] | None:
        """The newest boot of those that explain most of the part."""
        addresses = sorted({each.address for each in part.mentions if not each.function})
        scores, by_symbols, fits = {}, {}, False
        for number, boot in self._boots.items():
            if part.virtual_offset in (None, boot.layout.virtual_offset) and part.domid in (None, *boot.domids):
                fits = True
                if build := self._build(boot):
                    if build not in by_symbols:
                        by_symbols[build] = sum(bool(build.symbol_address(each)) for each in part.mentions)
                    scores[number, build] = by_symbols[build], build.count_held(boot.layout, addresses)
        line, highest = part.mentions[0].line + 1, max(scores.values(), default=(0, 0))
        if not any(highest):
            if scores or not fits:
                self.notes[f"line {line} is of another guest or boot"] = None
            return None
        best = [choice for choice, score in scores.items() if score == highest]
        if highest[1] and len(best) > 1:
            numbers = ", ".join(str(number) for number, _ in best)
            self.notes[f"the addresses from line {line} on fit boots {numbers}; choose one with --boot"] = None
        return best[0]

    def resolve(self, lines: list[str]) -> list[Report]:
        found: dict[Build, list[tuple[int, Report]]] = defaultdict(list)
        for part in logs.split(lines):
            if not (choice := self._choose(part)):
                continue
            number, build = choice
            boot = self._boots[number]
            for mention in part.mentions:
                address = build.linked_address(boot.layout, mention)
                if address and (place := build.symbols.place(address - mention.returns)):
                    started = time.strftime("%F %T", time.localtime(min(boot.time, 1 << 40)))
                    self.notes[f"using boot {number}: domain {boot.domids[-1]}, started {started}"] = None
                    report = {"log_line": mention.line + 1, "column": mention.end, "text": mention.text, "boot": number}
                    report |= place._replace(offset=place.offset + mention.returns)._asdict()
                    found[build].append((address - mention.returns, report | {"file": None, "line": None}))
        for failure in (build for build in self._builds.values() if isinstance(build, XenveilError)):
            if not found:
                raise failure
            self.notes[f"some boots were not tried: {failure}"] = None
        failures = [error for build, places in found.items() if (error := self._add_source_lines(build, places))]
        if self._options.vmlinux and failures and len(failures) == len(found):
            raise failures[0]
        self.notes |= {f"no files and lines: {failure}": None for failure in failures}
        reports = [report for places in found.values() for _, report in places]
        return sorted(reports, key=lambda report: (report["log_line"], report["column"]))

    def _add_source_lines(self, build: Build, places: list[tuple[int, Report]]) -> XenveilError | None:
        try:
            vmlinux = source_lines.find(self._options.vmlinux, build.path, build.kernel.build_id)
            sources = source_lines.look_up(vmlinux, {at for at, _ in places}, build.symbols.address("start_kernel"))
        except XenveilError as error:
            return error
        for address, report in places:
            report["file"], report["line"] = sources.get(address, (None, None))
        return None


def collect(wanted: str, lines: list[str], options: Options) -> Report:
    symbolizer = Symbolizer(wanted, options)
    places = symbolizer.resolve(lines)
    return {"version": REPORT_VERSION, "places": places, "notes": list(symbolizer.notes)}


def render(report: Report, lines: list[str]) -> Iterator[str]:
    """The log, with each place described right behind its mention."""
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
