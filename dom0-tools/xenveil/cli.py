# SPDX-License-Identifier: MIT
"""Protects the kernels of Xen guests, and shows how they are protected."""

import argparse
import importlib
import io
import re
import signal
import sys
from collections.abc import Container
from typing import NamedTuple

from . import XenveilError, print_error
from .version import VERSION


class Command(NamedTuple):
    # The module in commands/ that has the command's run().
    module: str
    summary: str
    add_arguments: str = "add_arguments"


COMMANDS = {
    "protect": Command("protect", "turn a guest's config into a protected one"),
    "status": Command("status", "which layers are in force, and their counters"),
    "audit": Command("audit", "test each layer from outside the guest"),
    "check": Command("check", "would a guest get what its config asks for"),
    "selftest": Command("selftest", "show that each layer works on this host, and what it costs"),
    "watch": Command("watch", "take attacks, crashes and refusals to the journal and the hooks"),
    "metrics": Command("metrics", "print the guests' state and events for Prometheus"),
    "restart": Command("restart", "bring guests over to the newest kernel, one at a time"),
    "doctor": Command("doctor", "can this host run each layer, and what to change"),
    "inspect": Command("inspect", "what a kernel image supports"),
    "randomize": Command("randomize", "write a randomized image for another monitor"),
    "symbolize": Command("symbolize", "turn addresses into functions and lines"),
    "initrd": Command("initrd", "write a ramdisk that mounts a guest's root"),
    "driver-domain": Command("driver_domain", "write a driver domain's image and xl config"),
    "firewall": Command("firewall", "show clients' addresses and rules, or put changed rules in force"),
    "usb": Command("usb", "list USB devices, give one to a guest, or take it back"),
    "connect": Command("connect", "keep the clients of driver domains connected"),
    "start": Command("start_stop", "start guests, each after its driver domains"),
    "stop": Command("start_stop", "shut guests down, each before its driver domains", "add_stop_arguments"),
}


def _parser_for(wanted: Container[str]) -> argparse.ArgumentParser:
    """Lists every command, but imports only the wanted ones: on an emulated host, importing all takes seconds."""
    top = argparse.ArgumentParser(prog="xenveil", description=__doc__)
    top.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    subparsers = top.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary)
        if name in wanted:
            module = importlib.import_module(f".commands.{command.module}", __package__)
            getattr(module, command.add_arguments)(subparser)
            subparser.set_defaults(run=module.run)
    return top


def parser() -> argparse.ArgumentParser:
    """Returns the complete parser, from which the manual page and the shell's completion are generated."""
    return _parser_for(COMMANDS)


def _parse_arguments() -> argparse.Namespace:
    # No option before the command takes a value, so the first other word is the command.
    top = _parser_for([word for word in sys.argv[1:] if not word.startswith("-")][:1])
    args, rest = top.parse_known_args()
    # argparse gives up on an optional LOG as soon as an option follows DOMAIN.
    if args.command == "symbolize" and args.log == "-" and len(rest) == 1 and not re.match("-.", rest[0]):
        args.log = rest.pop()
    return top.parse_args() if rest else args


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # These signals become exceptions, so that a command can remove its partial files.
    for stop in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parse_arguments()
    try:
        args.run(args)
    except (XenveilError, OSError) as error:
        print_error(str(error))
        return 1
    except MemoryError:
        print_error("the input needs more memory than this process may have; raise its limit")
        return 1
    return 0
