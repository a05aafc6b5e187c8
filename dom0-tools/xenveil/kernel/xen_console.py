# SPDX-License-Identifier: MIT
"""Finds out whom each line of Xen's console is about. Xen names a domain in a message, but only once in a dump."""

import re
from collections.abc import Iterable

# A line's owner is a domain's id or one of these: it is from the guest's own log, or is Xen's and names no domain.
OWN_LOG, NOBODY = -1, -2

PREFIX = "(XEN)"
# Xen puts this prefix before what a guest has asked it to print.
RELAYED = re.compile(r"\(d(\d{1,5})\) ")
NAMED = re.compile(r"\bd(\d{1,5})(?:v\d{1,4}\b|:)|\[HVM:(\d{1,5})\.")
CRASHED = re.compile(r"\bDomain (\d{1,5}) \(vcpu#\d{1,4}\) crashed on ")
# This is the first line of a dump. A group captures the domain's id, and a dump without one is nobody's.
HEAD = re.compile(
    r"\*\*\* Dumping (?:Dom(\d{1,5}) vcpu#|CPU\d{1,5} guest state \(d(\d{1,5})v|CPU\d{1,5} host state)"
    r"|\bd(\d{1,5})v\d{1,4} (?:vmentry failure|VM(?:RESUME|LAUNCH) error)"
    r"|>>> Domain (\d{1,5}) <<<"
    rf"|{CRASHED.pattern}"
)
# The CONTEXT line follows the line with RIP. After an NMI or a fault, nothing else names the domain.
CONTEXT = re.compile(r"\bCONTEXT: (?:(?:hvm|pv) guest \(d(\d{1,5})v|hypervisor)")
UNMISTAKABLE = re.compile(rf"{HEAD.pattern}|{CONTEXT.pattern}|\bd\d{{1,5}}v\d{{1,4}} KHide:")
RIP = re.compile(r"\bRIP: +[0-9a-f]{4}:\[<")
# On AMD, the domain that could not be entered is named only when it is crashed, right after this dump.
FAILED_VMCB = re.compile(r"Dumping guest's current state at (?!key_handler)")
END = re.compile(r"Xen version |Xen (?:stack|call) trace|(?<![^ ])\*{30,80}(?![^ ])")
# These are Xen's ways to print registers. None matches the way in which Linux prints its own.
REGISTERS = re.compile(
    rf"{RIP.pattern}|\b(?:r[a-ds][xip]|r\d\d?|cr\d|fsb): +[0-9a-f]{{16}}|Guest stack trace from "
    r"|\b(?:R[AIS][XP]|CR2|DR\d|lstar|CSTAR|KernGSBase|exitinfo\d|qualification) ?= ?(?:0x|[0-9a-f]{4})"
)
WORDS = re.compile(r" {0,8}(?:[0-9a-f]{1,16} ){0,8}[0-9a-f]{16}(?: {0,80}$| Fault while)")
STACK = re.compile(rf"[])] {WORDS.pattern}")


def _domain(match: re.Match[str]) -> int:
    return int(match[match.lastindex]) if match.lastindex else NOBODY


class _Reader:
    def __init__(self) -> None:
        self.owners: list[int] = []
        self._dump = NOBODY
        self._has_rip = False
        # These hold the numbers of lines whose domain only a later line will name.
        self._rip: int | None = None
        self._vmcb: list[int] | None = None

    def _follow_dumps(self, line: str) -> None:
        if head := HEAD.search(line):
            self._dump, self._has_rip = _domain(head), False
            for number in (self._vmcb or ()) if CRASHED.search(line) else ():
                self.owners[number] = self._dump
            self._rip = self._vmcb = None
        elif context := CONTEXT.search(line):
            self._dump = _domain(context)
            if self._rip is not None:
                self.owners[self._rip], self._rip = self._dump, None
        elif FAILED_VMCB.search(line):
            self._dump, self._vmcb = NOBODY, []
        elif END.search(line):
            self._dump, self._rip, self._vmcb = NOBODY, None, None
        elif RIP.search(line):
            # A dump has only one RIP line, so a second one starts a new dump that has no first line of its own.
            self._dump = NOBODY if self._has_rip else self._dump
            self._has_rip, self._rip = True, len(self.owners)

    def owner(self, line: str) -> int:
        if relayed := RELAYED.search(line):
            return _domain(relayed)
        # People cut the prefix off, and a line that a terminal has wrapped goes on without it.
        if not (PREFIX in line or UNMISTAKABLE.search(line) or (self._dump != NOBODY and REGISTERS.search(line))):
            return self.owners[-1] if self.owners and WORDS.match(line) else OWN_LOG
        self._follow_dumps(line)
        if named := NAMED.search(line):
            return _domain(named)
        if not (REGISTERS.search(line) or STACK.search(line)):
            return NOBODY
        if self._vmcb is not None:
            self._vmcb.append(len(self.owners))
        return self._dump


def owners(lines: Iterable[str]) -> list[int]:
    """Returns the owner of each line: a domain's id, OWN_LOG or NOBODY."""
    reader = _Reader()
    for line in lines:
        reader.owners.append(reader.owner(line))
    return reader.owners
