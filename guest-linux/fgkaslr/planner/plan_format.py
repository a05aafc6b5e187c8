# SPDX-License-Identifier: GPL-2.0-only
"""The plan's numbers and structures, read from the loader's headers so that only those define them."""

import re
import struct
from pathlib import Path

from link import PlanError


class PlanFormat:
    def __init__(self, loader: Path):
        source = "".join((loader / name).read_text() for name in ("kaslr.h", "plan.h"))
        self._source = re.sub(r"/\*.*?\*/", "", source, flags=re.S)

    def _find(self, pattern: str, name: str) -> str:
        if not (found := re.search(pattern, self._source, re.M)):
            raise PlanError(f"the loader's headers do not define {name} in a form that the planner can read")
        return found[1]

    def number(self, macro: str) -> int:
        return int(self._find(rf"^#define {macro} +(0x[0-9a-f]+|\d+) *$", macro), 0)

    def key(self, name: str) -> int:
        """Returns the value of a member of enum plan_key."""
        members = self._find(r"^enum plan_key \{([\w\s,]+)\}", "enum plan_key")
        return re.findall(r"\w+", members).index(name)

    def pack(self, structure: str, **values: int) -> bytes:
        """Returns the bytes of a structure whose fields all have 32 bits."""
        body = self._find(rf"^struct {structure} \{{((?:\s*uint32_t \w+;)+)\s*\}}", f"struct {structure}")
        fields = re.findall(r"(\w+);", body)
        if odd := set(fields) ^ set(values):
            raise PlanError(f"the planner and struct {structure} differ in {', '.join(sorted(odd))}")
        return struct.pack(f"<{len(fields)}I", *(values[field] for field in fields))
