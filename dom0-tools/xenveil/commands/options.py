# SPDX-License-Identifier: MIT
"""The options that several commands share, and the output that --json chooses."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .. import LAYERS, printable

UNLIMITED = 10**9


def number(unit: str, most: int = UNLIMITED) -> Callable[[str], int]:
    """Returns an argparse type for a positive number of this unit."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"[1-9]\d{0,8}", text, re.A) or int(text) > most:
            raise argparse.ArgumentTypeError(f"give a number of {unit}" + f", from 1 to {most:,}" * (most < UNLIMITED))
        return int(text)

    return parse


def layer_list(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names or not set(names) <= set(LAYERS):
        raise argparse.ArgumentTypeError(f"{text!a} is no list of layers; choose from {', '.join(LAYERS)}")
    return names


def add_expect(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--expect", type=layer_list, action="extend", metavar="LAYER,...", help=meaning)


def add_without(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--without", type=layer_list, action="extend", default=[], metavar="LAYER,...", help="such as khide, on AMD"
    )


def add_kernel_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", type=Path, metavar="KERNEL", help="a bzImage, or a vmlinux with relocations")


def add_image_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--driver", dest="drivers", action="append", default=[], metavar="MODULE", help="another driver to load"
    )
    parser.add_argument("--kernel", type=Path, help="default: the newest of xenveil's guest kernels")
    parser.add_argument("--modules", type=Path, metavar="DIR", help="default: that kernel's lib/modules/RELEASE")


def add_timeout(parser: argparse.ArgumentParser, default: int = 300) -> None:
    meaning = "for each wait (default: %(default)s)"
    parser.add_argument("--timeout", type=number("seconds"), default=default, metavar="S", help=meaning)


def add_boot_files(parser: argparse.ArgumentParser, default: Path) -> None:
    meaning = "the kernel's folder (default: %(default)s)"
    parser.add_argument("--boot-files", type=Path, default=default, metavar="DIR", help=meaning)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_report(args: argparse.Namespace, report: Mapping[str, object], lines: Iterable[str]) -> None:
    for line in [json.dumps(report, indent=2)] if args.json else lines:
        print(line)
    # An error message may follow on stderr, and must come after the report when both go to one file.
    sys.stdout.flush()
