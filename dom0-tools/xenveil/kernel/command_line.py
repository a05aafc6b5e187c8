# SPDX-License-Identifier: MIT
"""Splits a kernel's command line into parameters, as Linux does."""

import os
import re
from itertools import takewhile

MAX_LENGTH = 2047
REQUIRE = "xenveil.require"
# The kernel's initrd reads this one.
MODULES_DISK = "xenveil.modules"
# With "on", the initrd starts the program that takes USB devices.
USB = "xenveil.usb"
# To Linux, Latin-1's no-break space is a space too.
WORD = re.compile(rb'(?:[^\s\xa0"]|"[^"]*"?)+')

# A name, and its value if it has an equals sign.
Parameter = tuple[str, str | None]


def _split(word: str) -> Parameter:
    name, equals, value = word.removeprefix('"').partition("=")
    if word.startswith('"') or value.startswith('"'):
        name, value = (name, value.removeprefix('"').removesuffix('"')) if equals else (name.removesuffix('"'), "")
    return name.replace("-", "_") if name != "--" else name, value if equals else None


def raw_words(cmdline: str) -> list[str]:
    """Returns all the words as they are written, with their quotes."""
    return list(map(os.fsdecode, WORD.findall(os.fsencode(cmdline))))


def words(cmdline: str) -> list[Parameter]:
    return [_split(os.fsdecode(word)) for word in WORD.findall(os.fsencode(cmdline)[:MAX_LENGTH])]


def parameters(cmdline: str) -> list[Parameter]:
    """Returns the words that are the kernel's own. Those behind "--" go to init."""
    return list(takewhile(lambda each: each != ("--", None), words(cmdline)))


def required_layers(cmdline: str) -> list[str]:
    lists = (value or "" for name, value in parameters(cmdline) if name == REQUIRE)
    return [layer for names in lists for layer in names.split(",") if layer]
