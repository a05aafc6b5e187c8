# SPDX-License-Identifier: GPL-2.0-only
"""What the compiler plugin says about a module's code."""

import struct
from enum import IntEnum

from code_map import Place, place_of
from relocatable import Relocatable

SECTION = ".comment.adelie"
ROW = struct.Struct("<8xII")


class Mark(IntEnum):
    FUNCTION = 1
    RETURN = 2
    CALL = 3
    TAIL_CALL = 4
    INDIRECT_BRANCH = 5


# For each kind, the marked instructions and their words of arguments on the stack.
Marks = dict[Mark, dict[Place, int]]


def take_marks(module: Relocatable) -> Marks:
    """Also removes them."""
    marks: Marks = {kind: {} for kind in Mark}
    if section := module.section(SECTION):
        for relocation in section.relocations:
            kind, words = ROW.unpack_from(section.data, relocation.offset)
            if place := place_of(relocation):
                marks[Mark(kind)][place] = words
        module.remove(section)
    return marks
