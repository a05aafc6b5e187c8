# SPDX-License-Identifier: MIT
"""The xenveil command.

Linux's build has a copy of this file and of elf.py, so both must work with no other module of the package.
"""

import sys

LAYERS = ("kaslr", "fgkaslr", "diversity", "khide", "lazarus", "flare", "adelie", "integrity")


class XenveilError(Exception):
    """A failure whose message names its cause and its remedy."""


class UntestableError(XenveilError):
    """The guest is in a state that an audit can learn nothing from. The message calls the guest "it"."""


def printable(text: str) -> str:
    """Keeps a guest's escape codes away from the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def print_error(message: str) -> None:
    print(f"xenveil: {printable(message)}", file=sys.stderr)
