# SPDX-License-Identifier: MIT
"""xenveil start and stop: each driver domain is up before its clients, and goes down after them."""

import argparse
import sys
from pathlib import Path

from .. import print_error, printable
from . import options, sequencer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", type=Path, nargs="+", metavar="CONFIG", help="an xl config, or a folder of *.cfg")
    options.add_timeout(parser)


def add_stop_arguments(parser: argparse.ArgumentParser) -> None:
    add_arguments(parser)
    parser.add_argument("--force", action="store_true", help="destroy those that do not power off")
    parser.add_argument(
        "--driver-domains", action="store_true", help="also all other driver domains, and their clients"
    )


def run(args: argparse.Namespace) -> None:
    guests = sequencer.of_configs(args.configs, args.timeout)
    if args.command == "stop" and args.driver_domains:
        guests.add_driver_domains()
    for line in guests.start() if args.command == "start" else guests.stop(args.force):
        print(printable(line), flush=True)
    for failure in guests.failures:
        print_error(failure)
    if guests.failures:
        sys.exit(1)
