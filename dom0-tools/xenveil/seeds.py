# SPDX-License-Identifier: MIT
"""The seed from which the loader draws a layout, and how people write one down."""

import re

SIZE = 32


def parse(text: str) -> bytes:
    """Raises ValueError, with the remedy, unless the text is a number in hex. White space does not count."""
    digits = re.fullmatch(rf"(?:0x)?([0-9a-f]{{1,{2 * SIZE}}})", re.sub(r"(?a)\s", "", text), re.I | re.A)
    if not digits:
        raise ValueError(f"give up to {2 * SIZE} hex digits, as from 'openssl rand -hex {SIZE}'")
    return int(digits[1], 16).to_bytes(SIZE)
