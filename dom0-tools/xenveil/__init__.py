# SPDX-License-Identifier: MIT
"""The xenveil command."""

from typing import Any

Report = dict[str, Any]

LAYERS = ("kaslr", "fgkaslr", "diversity", "khide", "lazarus", "flare", "adelie")


class XenveilError(Exception):
    """A failure whose message names its cause and its remedy."""


class UntestableError(XenveilError):
    """The guest is in a state that nothing can be learnt from. The message speaks of it as "it"."""


def printable(text: str) -> str:
    """Keeps a guest's escape codes away from the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)
