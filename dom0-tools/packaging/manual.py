# SPDX-License-Identifier: MIT
"""Writes xenveil(1), from xenveil.1.in and the command's own help."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from command_line import Command, commands

from xenveil.version import VERSION


def _roff(text: str) -> str:
    return r"\&" + text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")


def _tag(action: argparse.Action) -> str:
    value = "|".join(action.choices or ()) or str(action.metavar or action.dest.upper())
    flags = ", ".join(rf"\fB{_roff(flag)}\fR" for flag in action.option_strings)
    return flags if action.nargs == 0 else rf"{flags} \fI{_roff(value)}\fR".lstrip()


def _section(command: Command) -> Iterator[str]:
    usage = " ".join(command.parser.format_usage().split()[1:]).replace(" [-h]", "")
    yield from (f".SS {_roff(command.name)}", f".B {_roff(usage)}", ".PP")
    yield _roff(f"{command.summary[0].upper()}{command.summary[1:]}.")
    for action in *command.operands, *command.options:
        yield from (".TP", _tag(action), _roff((action.help or "") % vars(action)))


def render() -> str:
    template = Path(__file__).with_name("xenveil.1.in").read_text()
    sections = "\n".join(line for command in commands() for line in _section(command))
    return template.replace("@VERSION@", VERSION).replace("@COMMANDS@", sections)


if __name__ == "__main__":
    print(render(), end="")
