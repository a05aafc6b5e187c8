# SPDX-License-Identifier: MIT
"""xenveil symbolize: turns a guest's addresses into functions, files and lines, by its layout record."""

import time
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

    def holds(self, layout: Layout, address: int) -> bool:
        return 0 <= address - layout.virtual_offset - self.base < self.kernel.size

    def linked_address(self, layout: Layout, mention: logs.Mention) -> int | None:
        if mention.function:
            start = self.symbols.address(mention.function, mention.size)
            return start and start + mention.offset
        if not self.holds(layout, mention.address):
            return None
        position = mention.address - layout.virtual_offset - self.base
        if layout.seed:
            if layout.seed not in self._shuffles:
                self._shuffles[layout.seed] = Shuffle(self.kernel.plan(), layout.seed)
            position = self._shuffles[layout.seed].linked(position)
        return self.base + position


def _find_boots(wanted: str, history: Path) -> list[Boot]:
    """Oldest first. As in xl, a number is an id."""
    by_id = wanted.isascii() and wanted.isdecimal() and len(wanted) < 10
    boots = layouts.by_id(history, int(wanted)) if by_id else layouts.by_name(history, wanted)
    running = domains.find_running(wanted) if history == layouts.HISTORY else None
    if running and not by_id:
        layout = running.layout()
        if not layout and not boots:
            raise XenveilError(f"{wanted!r} was started without kaslr; its addresses are those of its vmlinux")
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
        self._boots = {-age: boot for age, boot in enumerate(reversed(_find_boots(wanted, options.history)))}
        if options.boot is not None:
            if options.boot not in self._boots:
                raise XenveilError(f"that boot is not on record; use --boot 0 down to {min(self._boots)}")
            self._boots = {options.boot: self._boots[options.boot]}

    def _build(self, boot: Boot) -> Build | XenveilError:
        build_id, path = boot.layout.build_id, self._options.kernel or boot.kernel
        if build_id not in self._builds:
            try:
                # A path from a save file could name a pipe or a device.
                if not path or not (self._options.kernel or path.is_file()):
                    raise XenveilError("the kernel that the guest booted is no longer where it was")
                self._builds[build_id] = Build(path, build_id)
            except XenveilError as error:
                self._builds[build_id] = XenveilError(f"{error}; --kernel takes the image of build {build_id}")
        return self._builds[build_id]

    def _choose(self, part: logs.Part) -> tuple[int, Build] | None:
        """The newest boot of those that explain most of the part's addresses."""
        scores, failures = {}, []
        for number, boot in self._boots.items():
            if part.virtual_offset in (None, boot.layout.virtual_offset) and part.domid in (None, *boot.domids):
                build = self._build(boot)
                if isinstance(build, XenveilError):
                    failures.append(build)
                else:
                    scores[number, build] = sum(build.holds(boot.layout, each.address) for each in part.mentions)
        best = [choice for choice, score in scores.items() if score == max(scores.values())]
        if failures and not (best and scores[best[0]]) and not (best and best[0][0] == max(self._boots)):
            raise failures[0]
        line = part.mentions[0].line + 1
        if not best:
            self.notes[f"line {line} is of another guest or boot"] = None
            return None
        if scores[best[0]] and len(best) > 1:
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
        for build, places in found.items():
            self._add_source_lines(build, places)
        reports = [report for places in found.values() for _, report in places]
        return sorted(reports, key=lambda report: (report["log_line"], report["column"]))

    def _add_source_lines(self, build: Build, places: list[tuple[int, Report]]) -> None:
        vmlinux = source_lines.find(self._options.vmlinux, build.path, build.kernel.build_id)
        if not vmlinux:
            self.notes["for files and lines, name a vmlinux with debug information with --vmlinux"] = None
            return
        try:
            sources = source_lines.look_up(vmlinux, {at for at, _ in places}, build.symbols.address("start_kernel"))
        except XenveilError as error:
            if self._options.vmlinux:
                raise
            self.notes[f"no files and lines: {error}"] = None
            return
        for address, report in places:
            report["file"], report["line"] = sources.get(address, (None, None))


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
