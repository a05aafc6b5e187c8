# SPDX-License-Identifier: GPL-2.0-only
"""Every way in which control can leave each function of the linked kernel, however it is patched at boot."""

import re
import struct
import subprocess
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import NamedTuple

from code_map import ALTERNATIVE_SIZE, CODE_TABLES, DEAD_CODE, REPLACEMENTS
from relocatable import STT_FUNC
from xenveil import XenveilError
from xenveil.elf import Elf

# These stand in the graph for what has no name. They are no valid names of C.
INDIRECT, PARAVIRT, FAULT, UNKNOWN = "an indirect branch", "a paravirtual operation", "a fault", "unknown code"

# The groups are a branch's address, and then either its target and the target's name, or its indirect operand.
BRANCH = re.compile(rb" *([0-9a-f]+):\t(?:[\w.]+ +)*?(?:l?call|l?j|loop)\w* +(?:([0-9a-f]+) <([^>]*)>|\*(.*))")


class Function(NamedTuple):
    start: int
    end: int
    name: str


class CallGraph:
    """Functions of one name count as one, which can only add ways out of them."""

    def __init__(self, vmlinux: Path, objdump: str):
        self._elf = Elf(vmlinux.read_bytes())
        symbols = [(self._elf.symbol_name(each), each) for each in self._elf.symbols]
        self._addresses = {name: each.value for name, each in symbols}
        self._texts = [each.name for each in self._elf.sections if each.name.startswith(".text")]
        self._functions: list[Function] = []
        self._callees: dict[str, set[str]] = defaultdict(set)
        in_text = {number for number, each in enumerate(self._elf.sections) if each.name in self._texts}
        self._add_functions(
            Function(each.value, each.value + each.size, name)
            for name, each in symbols
            if each.info & 15 == STT_FUNC and each.size and each.section in in_text
        )
        self._starts = [function.start for function in self._functions]
        self._add_faults()
        self._add_branches(vmlinux, objdump)

    @property
    def callees(self) -> Mapping[str, Set[str]]:
        """Has a key for each function that outlasts the boot. A callee that is no key is unknown code."""
        return dict(self._callees)

    def _function_at(self, address: int) -> str | None:
        function = self._functions[bisect_right(self._starts, address) - 1]
        return function.name if function.start <= address < function.end else None

    def _range(self, name: str) -> range:
        section = self._elf.section(name)
        return range(section.address, section.address + section.size) if section else range(0)

    def _rows(self, table: str, layout: str) -> Iterator[tuple[int, tuple[int, ...]]]:
        for address in self._range(table)[:: CODE_TABLES[table]]:
            yield address, struct.unpack_from(layout, self._elf.data, self._elf.offset_of(address))

    def _add_functions(self, functions: Iterable[Function]) -> None:
        for function in sorted(functions):
            # Functions that share code, as aliases do, are known by the first one's name.
            if self._functions and function.start < (last := self._functions[-1]).end:
                self._functions[-1] = last._replace(end=max(last.end, function.end))
            else:
                self._functions.append(function)
            self._callees[function.name].add(self._functions[-1].name)
            # A jump label may be the only way into a function's cold part.
            if ".cold" in function.name:
                self._callees[function.name.partition(".cold")[0]].add(function.name)

    def _add_faults(self) -> None:
        for row, (site,) in self._rows("__ex_table", "<i"):
            if name := self._function_at(row + site):
                self._callees[name].add(FAULT)

    def _owners_of_replacements(self) -> dict[int, set[str]]:
        owners = defaultdict(set)
        for row, (site, replacement, size) in self._rows(".altinstructions", f"<ii{ALTERNATIVE_SIZE - 9}xB"):
            if name := self._function_at(row + site):
                for address in range(row + 4 + replacement, row + 4 + replacement + size):
                    owners[address].add(name)
        return owners

    def _add_branches(self, vmlinux: Path, objdump: str) -> None:
        owners, replacements, dead = self._owners_of_replacements(), self._range(REPLACEMENTS), self._range(DEAD_CODE)
        sections = (f"--section={name}" for name in (*self._texts, REPLACEMENTS))
        command = [objdump, "--disassemble", "--no-show-raw-insn", *sections, str(vmlinux)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as disassembler:
            assert disassembler.stdout
            for branch in filter(None, map(BRANCH.match, disassembler.stdout)):
                site = int(branch[1], 16)
                if not branch[2]:
                    callee = PARAVIRT if re.search(rb"\(%rip\).*<pv_ops[+>]", branch[4]) else INDIRECT
                elif (target := int(branch[2], 16)) in replacements or target in dead:
                    continue
                else:
                    callee = self._function_at(target) or self._label(branch[3].decode(), target)
                for caller in owners[site] if site in replacements else filter(None, [self._function_at(site)]):
                    self._callees[caller].add(callee)
        if disassembler.returncode:
            raise XenveilError(f"{objdump} could not disassemble it")

    def _label(self, name: str, address: int) -> str:
        """Code that is no function, such as a thunk, is known by name only where its symbol points."""
        return name if self._addresses.get(name) == address else UNKNOWN
