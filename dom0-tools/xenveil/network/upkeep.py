# SPDX-License-Identifier: MIT
"""One round over all guests, which reconnects their cards and gives each routing domain its clients' rules."""

import subprocess
from collections.abc import Container
from pathlib import Path

from .. import XenveilError, outputs
from ..xen import devices, domains, routers, usb
from ..xen.domains import Domain
from . import addresses, reconnection, rules

LOCK = Path("/run/xenveil-connect.lock")


class Round:
    """It leaves alone the cards that are to rest, since a guest can make its own reconnection fail slowly."""

    def __init__(self, resting: Container[devices.Link] = ()):
        self.done: list[str] = []
        self.failures: list[str] = []
        # The ids of the domains that clients wait for, and that have not yet said how their boot went.
        self.booting: set[int] = set()
        self.unfinished: list[devices.Link] = []
        with outputs.locked(LOCK):
            self._guests = domains.guests()
            self._publish()
            usb.release_clients(self._guests)
            for guest in self._guests:
                for link in devices.links(guest, "vif"):
                    if link.is_gone() and link not in resting:
                        self._reconnect(guest, link)

    def _is_ready(self, server: Domain) -> bool:
        if (state := devices.backends_state(server)) is None:
            self.booting.add(server.id)
        return state == devices.READY

    def _reconnect(self, client: Domain, link: devices.Link) -> None:
        try:
            name = reconnection.config_of(client, link).get("backend_domname")
            server = next((each for each in self._guests if each.name == name and each.id != link.server), None)
            if not server or not self._is_ready(server) or client.ending():
                return
            if reconnection.reconnect(client, link):
                self.done.append(f"Reconnected vif{link.number} of {client.name} to {server.name}.")
                self._publish()
                return
        except (XenveilError, subprocess.TimeoutExpired) as error:
            self.failures.append(f"vif{link.number} of {client.name} was not reconnected: {error}")
        self.unfinished.append(link)

    def _publish(self) -> None:
        names = {guest: guest.lasting_name(self._guests) for guest in self._guests}
        cards = [(guest, link) for guest in self._guests for link in devices.links(guest, "vif") if not link.is_gone()]
        book = None
        for server in self._guests:
            served = [(guest, link) for guest, link in cards if link.server == server.id]
            if served:
                self._is_ready(server)
            if routers.uplink(server.id) is None:
                continue
            book = book or addresses.Addresses(set(names.values()))
            orders = {link.card: _order(names[guest], link, book) for guest, link in served}
            routers.publish(server.id, orders)


def _order(client: str, link: devices.Link, book: addresses.Addresses) -> routers.Order:
    address = book.of(client, int(link.number))
    order = routers.Order(str(addresses.gateway_of(address)), str(address))
    try:
        return order._replace(commands=rules.commands_for(client, link.card, book.of))
    except XenveilError as error:
        return order._replace(fault=ascii(str(error))[1:-1][:1000])
