# SPDX-License-Identifier: GPL-2.0-only
"""The constants that the link step shares with C and assembly, read from the headers that define them."""

import re
from pathlib import Path

INCLUDE = Path(__file__).resolve().parent.parent / "include"
ABI_HEADER, MARKS_HEADER = INCLUDE / "adelie-abi.h", INCLUDE / "adelie-marks.h"

# The value of each macro that is a number or a section's name, by the macro's name without ADELIE_.
DEFINED: dict[str, str] = dict(
    re.findall(r'^#define ADELIE_(\w+)\t+"?([\w.]+)', ABI_HEADER.read_text() + MARKS_HEADER.read_text(), re.M)
)
