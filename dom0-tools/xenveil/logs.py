# SPDX-License-Identifier: MIT
"""Reads a log as people paste it, and finds what in it names a place in the kernel."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from . import XenveilError

COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
ADDRESS = re.compile(r"(?<![0-9a-z])(?:0x)?(ffffffff`?[89ab][0-9a-f]{7})(?![0-9a-z])(?:>\])?", re.I)
# A module's symbols are not in the kernel's table.
SYMBOL = re.compile(
    r"(?<![\w.$])([A-Za-z_][\w.$]{0,511})\+0x([0-9a-f]{1,8})/0x([0-9a-f]{1,8})\b(?! \[[\w-]+[] ])", re.A
)
# Elsewhere a symbol is a return address, whose call is the byte before it.
EXACT = re.compile(r"\b(RIP|WARNING|pc):")
KERNEL_OFFSET = re.compile(r"Kernel Offset: (?:0x([0-9a-f]{1,16}) from|disabled)")
# Xen's own lines name a domain once, at the head of a dump.
XEN_DOMAIN = re.compile(r"\bd(\d{1,5})v\d+ KHide:|^\(d(\d{1,5})\)|\(XEN\).{0,40} Dom(?:ain )?(\d{1,5}) \(?vcpu#")
NO_GUEST = 0
MAX_MENTIONS = 100_000
UPTIME = re.compile(r"\[ *(\d{1,9})\.\d{6}\]")
# CPUs may print out of turn, but not by this much.
MAX_SECONDS_BACK = 1


class Mention(NamedTuple):
    """A raw address, or else a function with an offset and a size."""

    line: int
    end: int
    text: str
    address: int = 0
    function: str = ""
    offset: int = 0
    size: int = 0
    returns: bool = False


@dataclass
class Part:
    """Lines of a single boot."""

    mentions: list[Mention] = field(default_factory=list)
    virtual_offset: int | None = None
    domid: int | None = None


def decode(data: bytes | bytearray) -> list[str]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = COLOUR.sub("", data.decode("utf-16" if wide else "utf-8-sig", errors="replace"))
    lines = re.split(r"\r{0,8}\n|\r", text)
    return lines if lines[-1] else lines[:-1]


def _mentions(number: int, line: str) -> Iterator[Mention]:
    # That line has the limits of the kernel's window, which are not places in it.
    for match in ADDRESS.finditer(line) if "Kernel Offset:" not in line else ():
        yield Mention(number, match.end(), match[1], int(match[1].replace("`", ""), 16))
    returns = not EXACT.search(line)
    for match in SYMBOL.finditer(line):
        offset, size = int(match[2], 16), int(match[3], 16)
        yield Mention(number, match.end(), match[0], 0, match[1], offset, size, returns and offset > 0)


def _domain(line: str, previous: int | None) -> int | None:
    """None for a line of the guest's own log."""
    if named := XEN_DOMAIN.search(line):
        return int(named[named.lastindex or 0])
    return (previous or NO_GUEST) if "(XEN)" in line else None


def split(lines: list[str]) -> list[Part]:
    """A console's log runs through many boots."""
    parts, uptime, left = [Part()], 0, MAX_MENTIONS
    for number, line in enumerate(lines):
        stamp, domid = UPTIME.search(line), _domain(line, parts[-1].domid)
        now = int(stamp[1]) if stamp else uptime
        if (
            "Linux version " in line
            or "-- Boot " in line
            or now < uptime - MAX_SECONDS_BACK
            or domid != parts[-1].domid
        ):
            parts.append(Part(domid=domid))
        uptime = now
        mentions = list(islice(_mentions(number, line), left + 1))
        if (left := left - len(mentions)) < 0:
            raise XenveilError(f"the log names over {MAX_MENTIONS:,} places; pass only the part that matters")
        parts[-1].mentions += mentions
        # A panic's last word.
        if offset := KERNEL_OFFSET.search(line):
            parts[-1].virtual_offset = int(offset[1] or "0", 16)
            parts.append(Part())
    return [part for part in parts if part.mentions and part.domid != NO_GUEST]
