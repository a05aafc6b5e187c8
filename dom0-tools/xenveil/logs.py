# SPDX-License-Identifier: MIT
"""Reads a log as people paste it, and finds what in it names a place in the kernel."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
ADDRESS = re.compile(r"(?<![0-9a-z])(?:0x)?(ffffffff`?[89ab][0-9a-f]{7})(?![0-9a-z])(?:>\])?", re.I)
# A module's symbols are not in the kernel's table.
SYMBOL = re.compile(
    r"(?<![\w.$])([A-Za-z_][\w.$]{0,511})\+0x([0-9a-f]{1,8})/0x([0-9a-f]{1,8})\b(?! \[[\w-]+[] ])", re.A
)
# Elsewhere a symbol is a return address, whose call is the byte before it.
EXACT = re.compile(r"\b(RIP|WARNING|pc):")
KERNEL_OFFSET = re.compile(r"Kernel Offset: 0x([0-9a-f]{1,16}) from")
XEN_DOMAIN = re.compile(r"\bd(\d{1,5})v\d+ KHide:")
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
        yield Mention(number, match.end(), match[0], 0, match[1], int(match[2], 16), int(match[3], 16), returns)


def split(lines: list[str]) -> list[Part]:
    """A console's log runs through many boots."""
    parts, uptime = [Part()], 0
    for number, line in enumerate(lines):
        stamp, domain = UPTIME.search(line), XEN_DOMAIN.search(line)
        now, domid = int(stamp[1]) if stamp else uptime, int(domain[1]) if domain else None
        if (
            "Linux version " in line
            or "-- Boot " in line
            or now < uptime - MAX_SECONDS_BACK
            or domid != parts[-1].domid
        ):
            parts.append(Part(domid=domid))
        uptime = now
        parts[-1].mentions += _mentions(number, line)
        # A panic's last word.
        if offset := KERNEL_OFFSET.search(line):
            parts[-1].virtual_offset = int(offset[1], 16)
            parts.append(Part())
    return [part for part in parts if part.mentions]
