# SPDX-License-Identifier: MIT
"""Reads a log as people paste it, and finds what in it names a place in the kernel."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import NamedTuple

from .. import XenveilError, dependencies
from . import xen_console
from .xen_console import OWN_LOG

# UTF-16 needs its byte order mark. Latin-1 fits any bytes, such as the noise that a serial line adds.
ENCODINGS = ["utf_8", "utf_16", "latin_1"]
COLOUR = re.compile(r"\x1b(?:\[[0-9:;<=>?]{0,64}[A-Za-z@]|[()][0-9A-Z]|[78=>])")
# How syslog, the journal, JSON and "cat -v" spell control characters.
SPELT_BREAK = re.compile(r"#01[25]|\\[nr]|\\x0[ad]|\^[JM]")
SPELT_SPACE = re.compile(r"(?:#033|\\033|\\x1b|\\u001b|\\e|\^\[)(?:\[[0-9:;?]{0,64}[A-Za-z]|\(B)|#011|\\t|\\x09|\^I")
UPTIME = re.compile(r"\[ {0,8}(\d{1,9})\.\d{6}\]")
# Messages start with these prefixes, which show where to cut a line into which several have been joined.
PREFIXES = re.compile(rf"(?:(?:<\d{{1,3}}>|\(XEN\)|\(d\d{{1,5}}\)|{UPTIME.pattern}) ?){{1,8}}")

# Any address in the kernel's or the modules' range counts. Another counts only where the line says that it is code.
ADDRESS = re.compile(
    r"(?<![0-9a-f])(?:0x)?(ffffffff`?[89a-e][0-9a-f]{7}"
    r"|(?:(?<=\[<)|(?<=0010:0x)|(?<=code, from )|(?<=RIP = 0x))ffff(?!8[0-7])[0-9a-f]{12})(?![0-9a-f])(?:>\])?",
    re.I,
)
SYMBOL = re.compile(
    r"(?<![\w.$])([\w.$]{1,512})\+0x([0-9a-f]{1,8})(?:/0x([0-9a-f]{1,8}))?\b(?=( \[[\w-]{1,64}[] ])?)", re.A
)
# A symbol that follows one of these is an exact place. Any other is a return address, and its call is one byte back.
EXACT = re.compile(r"\b(?:[Rr]IP: |pc ?: |idling at |WARNING: .{0,200}\bat )(?:(?!\+0x)[^ ]){0,200} ?\(?$")
LOOK_BEHIND = 512
NUL_AFTER_EACH = re.compile(r"(?:[ -~]\0){8}")

# The addresses in this message are the limits of the kernel's range, and not places in the kernel.
KERNEL_OFFSET = re.compile(
    r"Kernel Offset: (?:0x([0-9a-f]{1,16}) from(?: 0x\w{1,16})?(?: \(relocation range: [\w-]{0,40}\)?)?|disabled)"
)
FIRST_WORDS = re.compile(r"Linux version |-- Boot |-- Reboot --")
LAST_WORDS = re.compile(rf"{KERNEL_OFFSET.pattern}|reboot: (?:Restarting system|Power down|System halted)")
# The head of a backtrace has the kernel's release between its taint flags and the number of its build.
RELEASE = re.compile(r"(?:Not tainted|Tainted: [A-Z ]{1,40}) (\d[\w.+~-]{0,63}) #", re.A)
# Only a PV kernel has this code segment. Such a kernel has no layout record, and is most often dom0's.
PV_KERNEL = "RIP: e030:"
MAX_MENTIONS = 100_000
# An uptime that goes back by more than this marks a new boot. CPUs that print out of turn cause smaller steps.
MAX_SECONDS_BACK = 1

IN_MODULE = "in a module, which the guest has placed; use the module's own file"
NO_SIZE = "a function without its size, which alone tells builds apart; if the line is cut, pass it whole"
WRAPPED = "broken over two lines; take the log from a file, or join the lines that were wrapped"
WIDE = (
    "a NUL beside each character, as in UTF-16 without a byte order mark or with damage; "
    "convert it with 'iconv -c -f UTF-16LE' or BE"
)


class Mention(NamedTuple):
    """A raw address, or a function with an offset and a size, or else what keeps it from being either."""

    line: int
    end: int
    text: str
    address: int = 0
    function: str = ""
    offset: int = 0
    size: int = 0
    returns: bool = False
    problem: str = ""


@dataclass
class Part:
    """A run of lines that come from one boot of one domain."""

    owner: int
    mentions: list[Mention] = field(default_factory=list)
    virtual_offset: int | None = None
    release: str | None = None
    uptime: int = 0
    is_pv: bool = False


class Message(NamedTuple):
    """Text that was one line when it was printed. A line of the log may hold several."""

    line: int
    column: int
    text: str


def decode(data: bytes | bytearray) -> list[str]:
    """Returns the log's lines, without colours."""
    # Addresses and escape codes look like noise to the library's statistics, which would then refuse a good log. So its
    # sample is cut to nothing and no noise is too much, and the first encoding that fits all the bytes wins.
    matches = dependencies.load("charset_normalizer").from_bytes(
        bytes(data), cp_isolation=ENCODINGS, steps=1, chunk_size=0, threshold=math.inf, preemptive_behaviour=False
    )
    text = COLOUR.sub("", str(matches.best()))
    lines = re.split(r"\r{0,8}\n|\r", text)
    return lines if lines[-1] else lines[:-1]


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _cut(number: int, line: str) -> Iterator[Message]:
    cuts = [match.end() for pattern in (SPELT_BREAK, LAST_WORDS) for match in pattern.finditer(line)]
    # Spelt-out control characters become as many blanks, so that the columns stay those of the log.
    line = SPELT_BREAK.sub(_blank, SPELT_SPACE.sub(_blank, line))
    starts = [match.start() for match in PREFIXES.finditer(line)]
    # The text before the first prefix is syslog's header, and needs no cut. If that text names a place, though, it is
    # the end of an earlier message.
    if starts and not (ADDRESS.search(line, 0, starts[0]) or SYMBOL.search(line, 0, starts[0])):
        del starts[0]
    for start, end in pairwise(sorted({0, *cuts, *starts, len(line)})):
        if not line[start:end].isspace():
            yield Message(number, start, line[start:end])


def _messages(lines: list[str]) -> Iterator[Message]:
    return (message for number, line in enumerate(lines) if line for message in _cut(number, line))


def _mentions(message: Message) -> Iterator[Mention]:
    number, column, text = message
    text = KERNEL_OFFSET.sub(_blank, text)
    for match in ADDRESS.finditer(text):
        yield Mention(number, column + match.end(), match[1], int(match[1].replace("`", ""), 16))
    for match in SYMBOL.finditer(text):
        mention = Mention(number, column + match.end(), match[0])
        if match[4] or not match[3]:
            yield mention._replace(problem=IN_MODULE if match[4] else NO_SIZE)
            continue
        offset = int(match[2], 16)
        returns = offset > 0 and not EXACT.search(text, max(match.start() - LOOK_BEHIND, 0), match.start())
        yield mention._replace(function=match[1], offset=offset, size=int(match[3], 16), returns=returns)
    if match_wide := NUL_AFTER_EACH.search(text):
        yield Mention(number, column + match_wide.end(), match_wide[0], problem=WIDE)


def _wrapped(message: Message, following: Message | None) -> Iterator[Mention]:
    """Finds an address or a symbol that a terminal has broken between this line and the next."""
    if not following or following.line != message.line + 1 or following.column:
        return
    tail = message.text[-LOOK_BEHIND:].rpartition(" ")[2]
    joined = tail + following.text[:LOOK_BEHIND].partition(" ")[0]
    for pattern in (ADDRESS, SYMBOL) if tail else ():
        across = any(match.start() < len(tail) < match.end() for match in pattern.finditer(joined))
        # If either half matches by itself, the lines may be whole. Should that half be a cut name, it fits no
        # function's size and is reported for that.
        if across and not (pattern.search(tail) or pattern.search(joined[len(tail) :])):
            yield Mention(message.line, message.column + len(message.text), tail, problem=WRAPPED)


def split(lines: list[str]) -> list[Part]:
    """Splits a log by boot and domain: a console's log runs through many boots, and Xen's is about many domains."""
    # The messages are cut twice and never kept, as millions of them would not fit into a small dom0's memory.
    owners = xen_console.owners(message.text for message in _messages(lines))
    parts, left = [], MAX_MENTIONS
    current: dict[int, Part] = {}
    for (message, following), owner in zip(pairwise(chain(_messages(lines), [None])), owners, strict=True):
        assert message
        part, stamp = current.get(owner), UPTIME.search(message.text)
        back = part and stamp and int(stamp[1]) < part.uptime - MAX_SECONDS_BACK
        release = RELEASE.search(message.text)
        other_kernel = part and release and part.release not in (None, release[1])
        if not part or back or other_kernel or FIRST_WORDS.search(message.text):
            part = current[owner] = Part(owner)
        part.uptime = int(stamp[1]) if stamp else part.uptime
        part.release = release[1] if release else part.release
        part.is_pv |= owner == OWN_LOG and PV_KERNEL in message.text

        mentions = list(islice(chain(_mentions(message), _wrapped(message, following)), left + 1))
        if (left := left - len(mentions)) < 0:
            raise XenveilError(f"the log names over {MAX_MENTIONS:,} places; pass only the part that matters")
        if mentions and not part.mentions:
            parts.append(part)
        part.mentions += mentions

        if last := LAST_WORDS.search(message.text):
            if KERNEL_OFFSET.match(last[0]):
                part.virtual_offset = int(last[1] or "0", 16)
            del current[owner]
    return parts
