# SPDX-License-Identifier: MIT
"""The xenveil command."""

from typing import Any

Report = dict[str, Any]


class XenveilError(Exception):
    """A failure whose message names its cause and its remedy."""


def printable(text: str) -> str:
    """Keeps a guest's escape codes away from the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)
