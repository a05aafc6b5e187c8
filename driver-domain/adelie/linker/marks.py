# SPDX-License-Identifier: GPL-2.0-only
"""What the compiler plugin says about a module's code."""

import struct
from enum import IntEnum

from code_map import Place, place_of
from constants import DEFINED
from relocatable import Relocatable

SECTION = DEFINED["MARKS_SECTION"]
ROW = struct.Struct("<8xII")


class Mark(IntEnum):
    FUNCTION = int(DEFINED["MARK_FUNCTION"])
    RETURN = int(DEFINED["MARK_RETURN"])
    CALL = int(DEFINED["MARK_CALL"])
    TAIL_CALL = int(DEFINED["MARK_TAIL_CALL"])
    INDIRECT_BRANCH = int(DEFINED["MARK_INDIRECT_BRANCH"])


# For each kind of mark, the marked instructions, each with its number of words of stack arguments.
Marks = dict[Mark, dict[Place, int]]


def take_marks(module: Relocatable) -> Marks:
    """Returns the module's marks, and removes their section from it."""
    marks: Marks = {kind: {} for kind in Mark}
    if section := module.section(SECTION):
        for relocation in section.relocations:
            kind, words = ROW.unpack_from(section.data, relocation.offset)
            if place := place_of(relocation):
                marks[Mark(kind)][place] = words
        module.remove(section)
    return marks
