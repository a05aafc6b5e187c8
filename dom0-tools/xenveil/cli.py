# SPDX-License-Identifier: MIT
"""Shows how the guests of a Xen host are protected."""

import argparse
import json
import signal
import sys

from . import XenveilError, status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xenveil", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("status", help="which layers are in force, and their counters")
    command.add_argument("domain", nargs="?", metavar="DOMAIN", help="a guest's name or id (default: all)")
    command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    args = _parser().parse_args()
    try:
        report = status.collect(args.domain)
    except (XenveilError, OSError) as error:
        print(f"xenveil: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if args.json else "\n".join(status.render(report)))
    return 0
