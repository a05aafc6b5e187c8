# SPDX-License-Identifier: MIT
"""Changes keys in the text of an xl config, and leaves every other byte as it is."""

import os
import re

from . import xl_syntax
from .xl_syntax import Assignment, string

# What an assignment leaves of its line when nothing else is on that line.
EMPTY_REST = re.compile(rb"[ \t]*;?[ \t]*(\n|\Z)")


class XlEditor:
    def __init__(self, data: bytes):
        self.data = data

    def assignments(self, key: str) -> list[Assignment]:
        return [each for each in xl_syntax.parse(self.data) if each.key == key]

    def value(self, key: str) -> xl_syntax.Value | None:
        final = xl_syntax.resolve(self.assignments(key))
        return final[key].value if final else None

    def drop(self, assignment: Assignment) -> None:
        before, after = self.data[: assignment.start], self.data[assignment.end :]
        if (rest := EMPTY_REST.match(after)) and not before.rpartition(b"\n")[2].strip():
            before, after = before.rstrip(b" \t"), after[rest.end() :]
        self.data = before + after.lstrip(b" \t") if not rest else before + after

    def remove(self, *keys: str) -> None:
        for key in keys:
            for assignment in reversed(self.assignments(key)):
                self.drop(assignment)

    def add_line(self, line: str) -> None:
        self.data += b"\n" * (not self.data.endswith(b"\n")) + os.fsencode(line) + b"\n"

    def set(self, key: str, value: str | int) -> None:
        """A key that is there already keeps its place, its spacing and its comment."""
        if self.value(key) == str(value):
            return
        text = string(value) if isinstance(value, str) else str(value)
        if not (found := self.assignments(key)):
            self.add_line(f"{key} = {text}")
            return
        *earlier, last = found
        head = self.data[last.start : self.data.index(b"=", last.start) + 1]
        gap = re.match(rb"[ \t]*", self.data[last.start + len(head) :])
        written = head.replace(b"+", b"") + (gap[0] if gap else b"") + os.fsencode(text)
        self.data = self.data[: last.start] + written + self.data[last.end :]
        for assignment in reversed(earlier):
            self.drop(assignment)
