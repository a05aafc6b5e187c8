# SPDX-License-Identifier: MIT
"""Writes the completion for bash, from completion.bash and the command's parser."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path

from command_line import commands

from xenveil import LAYERS

KINDS = {"DOMAIN": "guest", "LAYER,...": "layers", "LOG": "file", "DIR": "folder"}


def _kind(action: argparse.Action) -> str:
    if action.choices:
        return " ".join(["words", *action.choices])
    return KINDS.get(str(action.metavar), "file" if action.type is Path else "words")


def _entries() -> Iterator[tuple[str, str]]:
    yield "layers", " ".join(LAYERS)
    yield "commands", " ".join(command.name for command in commands())
    for command in commands():
        flags = {flag: option for option in command.options for flag in option.option_strings}
        yield f"{command.name} options", " ".join([*flags, "--help"])
        yield from ((f"{command.name} {flag}", _kind(option)) for flag, option in flags.items() if option.nargs != 0)
        yield from ((f"{command.name} {place}", _kind(operand)) for place, operand in enumerate(command.operands))
        yield from ((f"{command.name} more", _kind(each)) for each in command.operands if each.nargs in ("+", "*"))


def render() -> str:
    template = Path(__file__).with_name("completion.bash").read_text()
    table = "".join(f"        [{shlex.quote(key)}]={shlex.quote(value)}\n" for key, value in _entries())
    return template.replace("        # @TABLE@\n", table)


if __name__ == "__main__":
    print(render(), end="")
