# SPDX-License-Identifier: GPL-2.0-only
"""Puts a stub on every way into and out of a module's moving code. The verifier reports whatever is left over."""

import hashlib
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from code_map import (
    CODE_TABLES,
    FIXED_TEXT,
    INDIRECT_THUNK,
    PLACEHOLDERS,
    TRAMPOLINES,
    CodeMap,
    Place,
    Reference,
    Use,
    place_of,
    rows_of,
)
from marks import Mark, Marks
from merge import merge
from relocatable import Relocatable, Relocation, Section, Symbol
from xenveil.elf import R_X86_64_PC32

NOP4, NOP5 = bytes.fromhex("0f1f4000"), bytes.fromhex("0f1f440000")
# A long encoding of "add %r15, (%rsp)", which overwrites both the usual one and the call of __fentry__ before it.
LONG_ENCRYPT = bytes.fromhex("3e4c01bc2400000000")
STATIC_CALL_TAIL = 1
BTF_FUNCTION = "__BTF_ID__func__"
RESCHEDULING = ("__SCT__might_resched", "__SCT__cond_resched")


class Stub(NamedTuple):
    """Either a wrapper for a moving function, or a stub through which moving code calls the symbol."""

    symbol: Symbol
    addend: int
    words: int
    is_wrapper: bool = False
    is_paravirt: bool = False


def disarm(marks: Marks, wanted: Callable[[Place], bool]) -> None:
    """Takes the encryption out of functions that stay where they are."""
    for place in filter(wanted, (*marks[Mark.FUNCTION], *marks[Mark.RETURN])):
        place.section.data[place.offset : place.offset + len(NOP4)] = NOP4


def _marked(marks: dict[Place, int], branch: Reference) -> int | None:
    """Returns the words in the branch's mark, if it has one. The mark is at its opcode, or at a prefix before that."""
    prefixed = branch.site.section.data[branch.site.offset - 2] == 0x2E
    return marks.get(branch.site.plus(-1), marks.get(branch.site.plus(-2)) if prefixed else None)


def _drop_rows(table: Section | None, sites: Callable[[Place | None], bool]) -> dict[Place | None, list[Relocation]]:
    """Removes the rows whose site matches, and returns them by their sites."""
    if not table:
        return {}
    dropped, data, relocations = {}, bytearray(), []
    for offset, row in rows_of(table).items():
        if sites(place_of(row[0])):
            dropped[place_of(row[0])] = row
            continue
        relocations += [
            Relocation(len(data) + each.offset - offset, each.type, each.symbol, each.addend) for each in row
        ]
        data += table.data[offset : offset + CODE_TABLES[table.name]]
    table.data, table.relocations = data, relocations
    return dropped


class Conversion:
    def __init__(self, module: Relocatable, marks: Marks, brief: Container[str]):
        self.module, self.marks, self.code, self.brief = module, marks, CodeMap(module), brief
        self.users: dict[Stub, list[Reference]] = {}
        self.traced: set[Place | None] = set()

    def _incoming_words(self, function: Place) -> int | None:
        """Returns the function's words of stack arguments, or None if the plugin did not compile it."""
        marked = self.marks[Mark.FUNCTION]
        return marked.get(function, marked.get(function.plus(len(NOP5))))

    def _wrapper(self, target: Place) -> Stub | None:
        function, words = self.code.functions.get(target), self._incoming_words(target)
        return Stub(function, 0, words, is_wrapper=True) if function and words is not None else None

    def _stub_for(self, reference: Reference) -> Stub | None:
        site, relocation, use, target = reference
        if use is Use.ADDRESS or not self.code.moves(site):
            wraps = use in (Use.ADDRESS, Use.CALL, Use.JUMP) and self.code.moves(target)
            return self._wrapper(target) if wraps and target else None
        if self.code.moves(target) or relocation.symbol.name in PLACEHOLDERS:
            return None

        call_out = Stub(relocation.symbol, relocation.addend + 4, 0)
        if use is Use.CALL:
            return call_out._replace(words=_marked(self.marks[Mark.CALL], reference) or 0)
        if use is Use.JUMP and (words := _marked(self.marks[Mark.TAIL_CALL], reference)) is not None:
            return call_out._replace(words=words)
        if use is Use.PARAVIRT_CALL and relocation.symbol.name == "pv_ops":
            return call_out._replace(is_paravirt=True)
        return None

    def _untrace(self) -> None:
        """Takes ftrace's sites out of moving code, where relative calls would miss. The wrappers get them."""
        self.traced = set(_drop_rows(self.module.section("__mcount_loc"), self.code.moves))
        _drop_rows(self.module.section(".call_sites"), self.traced.__contains__)
        for site in filter(None, self.traced):
            section, offset = site
            code = LONG_ENCRYPT if site.plus(len(NOP5)) in self.marks[Mark.FUNCTION] else NOP5
            section.data[offset : offset + len(code)] = code
        for section in {site.section for site in self.traced if site}:
            section.relocations = [r for r in section.relocations if Place(section, r.offset - 1) not in self.traced]

    def _called_by_name(self) -> Iterable[Place]:
        """Returns the module's kfuncs. They need wrappers, because BPF finds them by name in kallsyms."""
        ids = (each.name for each in self.module.symbols if each.name.startswith(BTF_FUNCTION))
        names = {name.removeprefix(BTF_FUNCTION).rpartition("__")[0] for name in ids}
        return (place for place, each in self.code.functions.items() if each.name in names and self.code.moves(place))

    def _plan(self) -> list[Stub]:
        for reference in self.code.references():
            if stub := self._stub_for(reference):
                self.users.setdefault(stub, []).append(reference)
        for stub in filter(None, map(self._wrapper, self._called_by_name())):
            self.users.setdefault(stub, [])

        # The order of the stubs comes from a hash of the code, so it is as secret as the code and still reproducible.
        secret = hashlib.sha256(b"".join(each.data for each in self.module.sections if each.is_code)).digest()
        drawn = {stub: hashlib.sha256(secret + b"%d" % number).digest() for number, stub in enumerate(self.users)}
        return sorted(drawn, key=drawn.__getitem__)

    def _shortcut(self, stub: Stub) -> str:
        """Returns the name of a macro in shortcuts.S."""
        if stub.symbol.section or stub.addend:
            return "none"
        if stub.symbol.name in self.brief:
            return "brief"
        # modpost has already run, so the stub can use only a symbol that the module imports anyway.
        imports = (each.name for each in self.module.symbols if not each.section)
        return "resched" if stub.symbol.name in RESCHEDULING and "pcpu_hot" in imports else "none"

    def _source(self, number: int, stub: Stub) -> str:
        if not stub.is_wrapper:
            thunk = stub.symbol.name if stub.symbol.name.startswith(INDIRECT_THUNK) else ""
            return f"call_out {number}, {stub.words}, {stub.is_paravirt:d}, {thunk}, {self._shortcut(stub)}\n"
        assert stub.symbol.section
        return f"wrapper {number}, {stub.words}, {Place(stub.symbol.section, stub.symbol.value) in self.traced:d}\n"

    def _connect(self, stub: Stub, parts: dict[str, Symbol]) -> None:
        way = parts["wrapper" if stub.is_wrapper else "slot" if stub.is_paravirt else "exit"]
        for user in self.users[stub]:
            user.relocation.symbol, user.relocation.addend = way, 0 if user.use is Use.ADDRESS else -4

        name = stub.symbol.name or stub.symbol.section and stub.symbol.section.name
        for role, symbol in parts.items():
            # kallsyms leaves out names with this prefix.
            symbol.name = f".L{role}" if role in ("slot", "site") else f"{name}.{role}"
        if stub.is_wrapper:
            # Tracers and BPF look a function up by its name, and need an address that stays.
            way.name, stub.symbol.name = stub.symbol.name, f"{name}.moving"

    def _move_static_calls(self, parts: dict[Stub, dict[str, Symbol]]) -> None:
        """Moves each static call's site from the moving code to the call in its stub, which the kernel then patches."""
        table = self.module.section(".static_call_sites")
        dropped, sites = _drop_rows(table, self.code.moves), set()
        for stub, users in self.users.items():
            row = next(filter(None, (dropped.get(user.site.plus(-1)) for user in users)), None)
            if table and row:
                key, end, site = row[1], len(table.data), parts[stub]["site"]
                table.data += bytes(CODE_TABLES[table.name])
                table.relocations += (
                    Relocation(end, R_X86_64_PC32, site, 0),
                    Relocation(end + 4, R_X86_64_PC32, key.symbol, key.addend & ~STATIC_CALL_TAIL),
                )
                sites.add(place_of(table.relocations[-2]))
        _drop_rows(self.module.section(".call_sites"), sites.__contains__)

    def run(self, assemble: Callable[[str], Relocatable]) -> None:
        self._untrace()
        disarm(self.marks, lambda place: not self.code.moves(place))
        _drop_rows(self.module.section(".retpoline_sites"), self.code.moves)

        stubs = self._plan()
        added = assemble("".join(self._source(number, stub) for number, stub in enumerate(stubs)))
        parts: dict[Stub, dict[str, Symbol]] = {stub: {} for stub in stubs}
        for symbol in added.symbols:
            role, _, number = symbol.name.partition(".")
            if symbol.section and role and number.isdigit():
                parts[stubs[int(number)]][role] = symbol

        merge(self.module, added, {f"target.{number}": stub[:2] for number, stub in enumerate(stubs)})
        for stub in stubs:
            self._connect(stub, parts[stub])
        self._move_static_calls(parts)
        if trampolines := self.module.section(TRAMPOLINES):
            trampolines.name = FIXED_TEXT + TRAMPOLINES
