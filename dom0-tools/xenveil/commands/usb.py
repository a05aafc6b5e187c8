# SPDX-License-Identifier: MIT
"""xenveil usb: lists the devices of USB domains, and gives one to a guest or takes it back."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from .. import XenveilError, outputs, printable
from ..xen import domains, usb
from ..xen.domains import Domain
from . import options

REPORT_VERSION = 1
LOCK = Path("/run/xenveil-usb.lock")


class DeviceReport(TypedDict):
    device: str
    model: str
    name: str
    client: str | None


def _device(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(rf"(.+):({usb.PORT})", text)):
        raise argparse.ArgumentTypeError(f"{text!a} is no device; write it as 'xenveil usb list' does, such as usb:1-2")
    return found[1], found[2]


def _server(name: str) -> Domain:
    if not usb.is_server(server := domains.find(name)):
        raise XenveilError(f"{name} lends no USB devices; make it again with 'xenveil driver-domain usb'")
    return server


def _client_of(loan: usb.Loan) -> str:
    return next((each.name for each in domains.guests() if each.id == loan.client), f"domain {loan.client}")


def _reports(timeout: int) -> Iterator[DeviceReport]:
    for server in filter(usb.is_server, domains.guests()):
        clients = {loan.port: _client_of(loan) for loan in usb.loans(server)}
        for port, model, name in usb.devices(server, timeout):
            yield {"device": f"{server.name}:{port}", "model": model, "name": name, "client": clients.get(port)}


def _list(args: argparse.Namespace) -> None:
    found = list(_reports(args.timeout))
    rows = [(each["device"], each["model"], each["client"] or "-", each["name"]) for each in found]
    lines = options.table([("DEVICE", "MODEL", "CLIENT", "NAME"), *rows]) if rows else ["No USB domain has a device."]
    options.print_report(args, {"version": REPORT_VERSION, "devices": found}, lines)


def _attach(args: argparse.Namespace) -> None:
    server, port, client = _server(args.device[0]), args.device[1], domains.find(args.guest)
    device = f"{server.name}:{port}"
    if loan := next((each for each in usb.loans(server) if each.port == port), None):
        raise XenveilError(f"{_client_of(loan)} has {device}; detach it first")
    if not (found := next((each for each in usb.devices(server, args.timeout) if each.port == port), None)):
        raise XenveilError(f"there is no {device}; see 'xenveil usb list'")
    usb.attach(server, port, client, args.timeout)
    print(printable(f"Attached {device} ({found.model} {found.name}) to {client.name}."))


def _detach(args: argparse.Namespace) -> None:
    server, port = _server(args.device[0]), args.device[1]
    if not (loan := next((each for each in usb.loans(server) if each.port == port), None)):
        raise XenveilError(f"no guest has {server.name}:{port}; see 'xenveil usb list'")
    usb.detach(loan, args.timeout)
    print(printable(f"Detached {server.name}:{port} from {_client_of(loan)}."))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "attach", "detach"), metavar="ACTION", help="list, attach or detach")
    parser.add_argument("device", nargs="?", type=_device, metavar="DEVICE", help="as list shows it, such as usb:1-2")
    parser.add_argument("guest", nargs="?", metavar="DOMAIN", help="the guest to attach it to")
    options.add_json(parser)
    options.add_timeout(parser, 60)


def run(args: argparse.Namespace) -> None:
    action, words = {"list": (_list, ""), "attach": (_attach, "DEVICE DOMAIN"), "detach": (_detach, "DEVICE")}[
        args.action
    ]
    if len(words.split()) != bool(args.device) + bool(args.guest):
        raise XenveilError(f"write 'xenveil usb {f'{args.action} {words}'.strip()}'")
    guests = domains.guests()
    with outputs.locked(LOCK):
        usb.prune(guests)
        action(args)
