# SPDX-License-Identifier: MIT
"""Each card of a routing domain's client has a subnet of its own. It stays the same over all restarts."""

import json
from collections.abc import Container
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from .. import XenveilError, outputs

PATH = Path("/var/lib/xenveil/addresses.json")
VERSION = 1
# ramdisk/image/router.nft has this range too. Its first subnet is that of the resolvers.
RANGE = IPv4Network("10.203.0.0/16")
SUBNET_SIZE = 4
SUBNETS = range(1, RANGE.num_addresses // SUBNET_SIZE)


def gateway_of(address: IPv4Address) -> IPv4Address:
    return address - 1


class Addresses:
    """When the range is full, the card that was added first and whose guest does not run gives up its subnet."""

    def __init__(self, running: Container[str]):
        self._running, self._subnets = running, {}
        if not PATH.exists():
            return
        try:
            stored = json.loads(PATH.read_bytes())
            if stored["version"] != VERSION:
                raise XenveilError(f"{PATH} is of a newer format; upgrade xenveil")
            self._subnets = {(name, int(card)): SUBNETS[SUBNETS.index(at)] for name, card, at in stored["subnets"]}
            if len(set(self._subnets.values())) < len(self._subnets):
                raise ValueError
        except (ValueError, LookupError, TypeError):
            raise XenveilError(f"{PATH} is corrupt; remove it, and the clients get new addresses") from None

    def _free_subnet(self) -> int:
        if free := set(SUBNETS).difference(self._subnets.values()):
            return min(free)
        if oldest := next((card for card in self._subnets if card[0] not in self._running), None):
            return self._subnets.pop(oldest)
        raise XenveilError(f"over {len(SUBNETS):,} cards need an address; stop some guests")

    def of(self, guest: str, card: int = 0) -> IPv4Address:
        if (guest, card) not in self._subnets:
            self._subnets[guest, card] = self._free_subnet()
            stored = {"version": VERSION, "subnets": [[*key, subnet] for key, subnet in self._subnets.items()]}
            PATH.parent.mkdir(exist_ok=True)
            outputs.write(PATH, [json.dumps(stored).encode()], 0o600)
        return RANGE[self._subnets[guest, card] * SUBNET_SIZE + 2]
