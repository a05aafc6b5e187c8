# SPDX-License-Identifier: MIT
"""A kernel's functions, and the fingerprints of the gadgets in them."""

import re
from bisect import bisect_right
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from support import TOP
from xenveil.elf import Elf
from xenveil.kernel import source_lines
from xenveil_lab.common import tool


class Function(NamedTuple):
    address: int
    size: int
    # The source file, the symbol's name, and a number to tell equal names apart. The triple is the same in every build.
    name: tuple[str, str, int]
    diversified: bool


def compile_scanner(folder: Path) -> Path:
    source = TOP / "tests/support/gadgets.c"
    tool("gcc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", folder / "gadgets", source, "-lcapstone")
    return folder / "gadgets"


def scan(scanner: Path, code: bytes, *addresses: int) -> tuple[dict[int, int], dict[int, int]]:
    """Each gadget's hash by its address, and each call's target by its return address."""
    found: dict[bytes, dict[int, int]] = {b"g": {}, b"c": {}}
    for line in tool(scanner, *(f"{address:x}" for address in addresses), data=code).splitlines():
        kind, address, value = line.split()
        found[kind][int(address, 16)] = int(value, 16)
    return found[b"g"], found[b"c"]


def _filtered_assembly() -> set[str]:
    listed = re.search(r"diversify-asm :=((?:.*\\\n)*.*)", (TOP / "guest-linux/diversity/Makefile.asm").read_text())
    return {f"arch/x86/lib/{name}.S" for name in listed[1].split()} if listed else set()


class Census:
    def __init__(self, vmlinux: Path):
        self._path = vmlinux
        self._elf = Elf(vmlinux.read_bytes())
        self.symbols = {self._elf.symbol_name(symbol): symbol.value for symbol in self._elf.symbols}

    def _bytes(self, start: int, end: int) -> bytes:
        offset = self._elf.offset_of(start)
        return bytes(self._elf.data[offset : offset + end - start])

    @cached_property
    def functions(self) -> list[Function]:
        sized: dict[int, tuple[str, int]] = {}
        for symbol in self._elf.symbols:
            name = self._elf.symbol_name(symbol)
            if symbol.size and self.symbols["_stext"] <= symbol.value < self.symbols["_etext"] and "__pfx_" not in name:
                sized[symbol.value] = min(sized.get(symbol.value, (name, symbol.size)), (name, symbol.size))
        # Code that a C file has in a top-level asm has no line.
        lines = source_lines.look_up(self._path, sized, self.symbols["start_kernel"])
        filtered, seen, found = _filtered_assembly(), Counter[tuple[str, str]](), []
        for address, (name, size) in sorted(sized.items()):
            file = lines.get(address, ("", 0))[0]
            diversified = file.endswith((".c", ".h")) or file in filtered
            # Diversified functions go without their file, since what is inlined at their start differs between builds.
            file = "" if diversified else file or "asm in C files"
            seen[file, name] += 1
            found.append(Function(address, size, (file, name, seen[file, name]), diversified))
        return found

    def function_at(self, address: int) -> Function | None:
        function = self.functions[bisect_right(self.functions, address, key=lambda each: each.address) - 1]
        return function if 0 <= address - function.address < function.size else None

    def scan(self, scanner: Path) -> tuple[dict[int, int], dict[int, int]]:
        start, end = self.symbols["_stext"], self.symbols["_etext"]
        thunks = ("__x86_return_thunk", "__x86_indirect_thunk_rax", "__x86_indirect_thunk_r15")
        return scan(scanner, self._bytes(start, end), start, *(self.symbols[name] for name in thunks))
