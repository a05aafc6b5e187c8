# SPDX-License-Identifier: MIT
"""Turns a client's file of rules into commands for nft. docs/networking.md has the format."""

import re
from collections.abc import Callable
from pathlib import Path

from .. import XenveilError
from ..xen.routers import rules_file

MAX_SIZE = 64 << 10
RULE = re.compile(r"(in|out)\s+(\S.*)")
# nft takes a quoted text as it is. Outside one, a # starts a comment.
WORDS = re.compile(r'"[^"]*"|#.*|\$([\w.-]+)|.')


def _command(line: str, chain_suffix: str, address_of: Callable[[str], object]) -> str:
    words = [found for found in WORDS.finditer(line) if not found[0].startswith("#")]
    plain = [found[0] for found in words]
    if not (text := "".join(str(address_of(found[1])) if found[1] else found[0] for found in words).strip()):
        return ""
    if not text.replace("\t", " ").isprintable() or not text.isascii():
        raise ValueError("it has a character that is not ASCII; type the line again, and save the file as UTF-8")
    if not (rule := RULE.fullmatch(text)):
        raise ValueError('write "out" or "in", and then a rule of nftables')
    # With any of these, nft would take the next line for a part of this one, or a part of this one for a command.
    if {";", '"', "\\"}.intersection(plain) or plain.count("{") != plain.count("}"):
        raise ValueError("write one whole rule on each line, with its quotes and braces closed and without ; or \\")
    return f"add rule inet xenveil {rule[1]}_{chain_suffix} {rule[2]}"


def translate(data: bytes, path: Path, chain_suffix: str, address_of: Callable[[str], object]) -> str:
    """The result has one line for each of the file's, so that the numbers in nft's complaints are right."""
    if len(data) > MAX_SIZE:
        raise XenveilError(
            f"{path} is over the limit of {MAX_SIZE >> 10} KiB; join rules with sets, as in {{ 80, 443 }}"
        )
    commands = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            commands.append(_command(line.decode("utf-8-sig", "replace"), chain_suffix, address_of))
        except ValueError as error:
            raise XenveilError(f"{path}:{number}: {error}") from None
    return "\n".join([*commands, ""])


def commands_for(guest: str, chain_suffix: str, address_of: Callable[[str], object]) -> str:
    """A guest without a file has no rules of its own. A file that cannot be read is a fault, as it may deny things."""
    path = rules_file(guest)
    try:
        if not path.is_symlink() and not path.exists():
            return ""
        with path.open("rb") as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise XenveilError(f"{path} cannot be read ({error.strerror}); mend it, or remove it") from None
    return translate(data, path, chain_suffix, address_of)
