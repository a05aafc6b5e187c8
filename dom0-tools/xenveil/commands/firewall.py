# SPDX-License-Identifier: MIT
"""xenveil firewall: shows the addresses and rules of routing domains' clients, and puts changed rules in force."""

import argparse
import time
from collections.abc import Iterator
from typing import TypedDict

from .. import XenveilError, printable
from ..network import upkeep
from ..xen import devices, domains, routers
from . import options

REPORT_VERSION = 1
POLL_SECONDS = 0.1


class CardReport(TypedDict):
    guest: str
    card: str
    router: str | None
    address: str | None
    rules: str | None
    in_force: bool
    error: str | None


def _cards() -> Iterator[CardReport]:
    guests = domains.guests()
    for guest in guests:
        path = routers.rules_file(guest.lasting_name(guests))
        cards = [each for each in devices.of(guest) if each["kind"] == "network"]
        routed = [each for each in cards if routers.uplink(each["backend"]["id"]) is not None]
        # A guest with a file of rules is meant to be filtered, so it is a fault if none of its cards is.
        for card in routed or (cards if path.exists() else []):
            yield {
                "guest": guest.name,
                "card": card["name"],
                "router": card["backend"]["name"] if routed else None,
                "address": card["address"],
                "rules": str(path) if path.exists() else None,
                "in_force": bool(routed) and card["set_up"] and not card["error"],
                "error": card["error"] or (None if routed else "its backend does not filter; give it backend=firewall"),
            }


def _lines(cards: list[CardReport], uplinks: dict[str, str], unused: list[str]) -> Iterator[str]:
    rows = [("GUEST", "CARD", "THROUGH", "ADDRESS", "RULES")]
    for each in cards:
        state = f"ERROR: {each['error']}" if each["error"] else "" if each["in_force"] else "not in force yet"
        rows.append(
            (
                each["guest"],
                each["card"],
                each["router"] or "-",
                each["address"] or "-",
                state or each["rules"] or "default",
            )
        )
    yield from options.table(rows) if cards else ["No guest is behind a firewall."]
    for name, uplink in uplinks.items():
        yield printable(f"{name} reaches out through {uplink}." if uplink else f"{name} has no address on any uplink.")
    for path in unused:
        yield printable(f"{path} is for no running guest.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = f"list, or reload after a change in {routers.RULES}"
    parser.add_argument("action", choices=("list", "reload"), metavar="ACTION", help=meaning)
    options.add_json(parser)
    options.add_timeout(parser, 60)


def run(args: argparse.Namespace) -> None:
    guests, deadline = domains.guests(), time.monotonic() + args.timeout
    if args.action == "reload":
        upkeep.Round()
        while not all(each["in_force"] or each["error"] for each in _cards()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    cards = list(_cards())
    uplinks = {guest.name: uplink for guest in guests if (uplink := routers.uplink(guest.id)) is not None}
    in_use = {routers.rules_file(guest.lasting_name(guests)) for guest in guests}
    unused = [str(path) for path in sorted(routers.RULES.glob("*")) if path not in in_use]
    failed = list(dict.fromkeys(each["guest"] for each in cards if not each["in_force"]))
    report = {"version": REPORT_VERSION, "ok": not failed, "cards": cards, "uplinks": uplinks, "unused": unused}
    options.print_report(args, report, _lines(cards, uplinks, unused))
    if failed:
        raise XenveilError(f"the rules are not in force for: {', '.join(failed)}")
