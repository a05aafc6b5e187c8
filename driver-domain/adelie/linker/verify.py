# SPDX-License-Identifier: GPL-2.0-only
"""Finds what in a finished module would not survive a move. Whatever it does not know, it refuses."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from code_map import (
    DEAD_CODE,
    FIXED_TEXT,
    INDIRECT_THUNK,
    PARAVIRT_SLOTS,
    PLACEHOLDERS,
    REPLACEMENTS,
    STUBS,
    CodeMap,
    Place,
    Reference,
    Use,
    place_of,
    rows_of,
)
from convert import LONG_ENCRYPT
from marks import Mark, Marks
from relocatable import Relocatable, Section

ENCRYPT = bytes.fromhex("4c013c24")
ORC_SIZE, ORC_KIND = 6, 7
# These sections hold fragments of functions that are elsewhere, so they have no function symbols.
FRAGMENTS = (REPLACEMENTS, DEAD_CODE)
# Code in these sections must not be interrupted by the trap that would carry it to a new address.
DELICATE = (".noinstr.text", ".cpuidle.text", ".kprobes.text", ".entry.text", ".irqentry.text")
# No stub can stand in for these functions, which return a result in the flags or look at their caller's frame.
UNUSUAL_CALLEES = ("this_cpu_cmpxchg16b_emu", "__fentry__", "mcount")
STUB_THUNKS = (f"{INDIRECT_THUNK}r11", f"{INDIRECT_THUNK}r15")


class Finding(NamedTuple):
    symbol: str
    reason: str

    def __str__(self) -> str:
        return f"{self.symbol} {self.reason}"


def _check_functions(code: CodeMap) -> Iterator[Finding]:
    covered = set()
    for place, function in code.functions.items():
        if not code.moves(place):
            continue
        covered.add(place.section)
        start = place.section.data[place.offset : place.offset + len(LONG_ENCRYPT)]
        if place.section.name.startswith(DELICATE):
            yield Finding(function.name, f"is in {place.section.name}, where no trap may interfere")
        elif not (start.startswith((ENCRYPT, LONG_ENCRYPT)) or ".cold" in function.name or place.section.name == STUBS):
            yield Finding(function.name, "does not encrypt its return address: it is assembly, or built with ADELIE=n")

    for section in code.module.sections:
        if section.data and code.moves(Place(section, 0)) and section not in covered and section.name not in FRAGMENTS:
            yield Finding(section.name, "holds code outside any function")


def _problem_in_moving_code(code: CodeMap, reference: Reference) -> str | None:
    site, relocation, use, target = reference
    if use in (Use.CALL, Use.JUMP):
        exits = site.section.name == STUBS and relocation.symbol.name in STUB_THUNKS
        if code.moves(target) or exits or relocation.symbol.name in PLACEHOLDERS:
            return None
        return "branches to {} without a stub"
    if use is Use.PARAVIRT_CALL and target and target.section.name == PARAVIRT_SLOTS:
        return None
    return None if use in (Use.ADDRESS, Use.OWN_ADDRESS) else "reaches {} relative to its own address"


def _problem(code: CodeMap, reference: Reference) -> str | None:
    site, relocation, use, target = reference
    if site.section.name == f"{FIXED_TEXT}.calls" and relocation.symbol.name in UNUSUAL_CALLEES:
        return "calls {}, which no stub can stand in for"
    if code.moves(site) and use is not Use.ADDRESS:
        return _problem_in_moving_code(code, reference)
    if not target or not code.moves(target):
        return None
    if target.section.name == STUBS and site.section.name.startswith((FIXED_TEXT, PARAVIRT_SLOTS)):
        return None
    return "keeps an address inside {}, which moves"


def _check_tables(code: CodeMap) -> Iterator[Finding]:
    for name, what in ("__jump_table", "a jump label"), ("__ex_table", "an exception fixup"):
        for row in rows_of(code.module.section(name)).values():
            site, target = map(place_of, row[:2])
            if site and code.moves(site) != code.moves(target):
                yield Finding(code.name_of(site), f"has {what} between code that moves and code that stays")

    for name in "__mcount_loc", ".static_call_sites":
        for row in rows_of(code.module.section(name)).values():
            if (site := place_of(row[0])) and code.moves(site):
                yield Finding(code.name_of(site), f"has a site in {name}, which would be patched for its home")


def _check_unwinding(code: CodeMap) -> Iterator[Finding]:
    """Each moving function needs ORC entries, because a move re-encrypts return addresses by unwinding the stack."""
    entries = code.module.section(".orc_unwind")
    defined: dict[Section, dict[int, bool]] = defaultdict(dict)
    for offset, (row,) in rows_of(code.module.section(".orc_unwind_ip")).items():
        if entries and (place := place_of(row)):
            kind = entries.data[offset // 4 * ORC_SIZE + ORC_SIZE - 1] & ORC_KIND
            defined[place.section][place.offset] = defined[place.section].get(place.offset) or bool(kind)

    for place, function in code.functions.items():
        starts = defined[place.section]
        if code.moves(place) and not starts.get(max((each for each in starts if each <= place.offset), default=-1)):
            yield Finding(function.name, "cannot be unwound, as objtool has skipped it")


def _check_retpolines(code: CodeMap) -> Iterator[Finding]:
    """Each stub's indirect branch must be in .retpoline_sites, or the kernel would not apply all mitigations to it."""
    listed = {place_of(row) for (row,) in rows_of(code.module.section(".retpoline_sites")).values()}
    for site, relocation, _, _ in code.references():
        in_stub = site.section.name.startswith((STUBS, FIXED_TEXT))
        if in_stub and relocation.symbol.name.startswith(INDIRECT_THUNK) and site.plus(-2) not in listed:
            yield Finding(code.name_of(site), "has an indirect branch that the kernel would not know of")


def verify(module: Relocatable, marks: Marks) -> list[Finding]:
    code = CodeMap(module)
    findings = [*_check_functions(code), *_check_tables(code)]
    for reference in code.references():
        if problem := _problem(code, reference):
            findings.append(Finding(code.name_of(reference.site), problem.format(code.target_name(reference))))
    for place in filter(code.moves, marks[Mark.INDIRECT_BRANCH]):
        findings.append(Finding(code.name_of(place), "has an indirect branch in assembly, which passes no stub"))
    return list(dict.fromkeys((*findings, *_check_retpolines(code), *_check_unwinding(code))))
