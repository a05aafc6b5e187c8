# SPDX-License-Identifier: MIT
"""xenveil's commands as its parser defines them, so that the manual and the completion cannot fall behind."""

import argparse
from typing import NamedTuple

from xenveil.cli import make_parser


class Command(NamedTuple):
    name: str
    summary: str
    parser: argparse.ArgumentParser

    @property
    def options(self) -> list[argparse.Action]:
        return [each for each in self.parser._actions if each.option_strings and each.dest != "help"]

    @property
    def operands(self) -> list[argparse.Action]:
        return [each for each in self.parser._actions if not each.option_strings]


def commands() -> list[Command]:
    (group,) = (each for each in make_parser()._actions if isinstance(each, argparse._SubParsersAction))
    return [Command(each.dest, each.help or "", group.choices[each.dest]) for each in group._choices_actions]
