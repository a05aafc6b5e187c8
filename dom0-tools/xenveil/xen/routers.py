# SPDX-License-Identifier: MIT
"""What dom0 tells a driver domain that routes, and what that answers. ramdisk/image/router is the other end.

The keys are in that domain's own folder of xenstore. A card is called DOMID_NUMBER.

  xenveil/clients/CARD       "DIGEST PARTS GATEWAY ADDRESS", or with 0 parts and then a fault, if nothing is to pass
  xenveil/rules/CARD/PART    The commands for nft, in parts that count from 1
  xenveil/changed            Written when all of the above is complete
  data/xenveil/clients/CARD  The domain's answer: "DIGEST", and then what went wrong
  data/xenveil/uplink        The domain's card and its address. Only a domain that routes has this key
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .xenstore import store

RULES = Path("/etc/xenveil/firewall")
PART_SIZE = 3000


class Order(NamedTuple):
    gateway: str
    address: str
    commands: str = ""
    fault: str = ""


class Standing(NamedTuple):
    address: str | None
    is_answered: bool
    fault: str | None


def rules_file(guest: str) -> Path:
    return RULES / f"{guest.replace('/', '%2F')}.rules"


def located(complaint: str, guest: str) -> str:
    """Puts the client's own file in the place of the one that nft has read."""
    return re.sub(r"^\S*rules:([0-9]+):\S* (Error: )?", lambda found: f"{rules_file(guest)}:{found[1]}: ", complaint)


def uplink(server: int) -> str | None:
    """Returns None unless the domain routes, and an empty text while it has no address."""
    return store().said(f"/local/domain/{server}/data/xenveil/uplink")


def publish(server: int, orders: Mapping[str, Order]) -> None:
    home, is_changed = f"/local/domain/{server}/xenveil", False
    for card in set(store().children(f"{home}/clients")) - orders.keys():
        store().remove(f"{home}/clients/{card}")
        store().remove(f"{home}/rules/{card}")
        is_changed = True
    for card, order in orders.items():
        starts = range(0, 0 if order.fault else len(order.commands) + 1, PART_SIZE)
        digest = hashlib.sha256(f"{order.address}\n{order.fault or order.commands}".encode(errors="replace"))
        header = f"{digest.hexdigest()} {len(starts)} {order.gateway} {order.address} {order.fault}"
        if store().read(f"{home}/clients/{card}") != header:
            store().remove(f"{home}/rules/{card}")
            for number, start in enumerate(starts, 1):
                store().write(f"{home}/rules/{card}/{number}", order.commands[start : start + PART_SIZE])
            store().write(f"{home}/clients/{card}", header)
            is_changed = True
    if is_changed:
        store().write(f"{home}/changed", "")


def standing(server: int, card: str) -> Standing:
    home = f"/local/domain/{server}"
    if not (header := store().read(f"{home}/xenveil/clients/{card}")):
        return Standing(None, False, None)
    digest, _, _, address, fault = header.split(" ", 4)
    answered, _, complaint = (store().said(f"{home}/data/xenveil/clients/{card}") or "").partition(" ")
    is_answered = answered == digest
    return Standing(address, is_answered, fault or (complaint if is_answered else "") or None)
