# SPDX-License-Identifier: MIT
"""Lends a USB domain's devices to other guests. ramdisk/image/usb-server and xenveil-usb.c are the two ends.

The keys are in each domain's own folder of xenstore. Only dom0 can write those in xenveil/.

  xenveil/usb/TOKEN             Orders a loan. In the USB domain it is "PORT CLIENT", and in the client "USB_DOMAIN"
  xenveil/usb-scan              Asks the USB domain for its devices
  xenveil/changed               Wakes the USB domain
  data/xenveil/usb/TOKEN/state  "waiting", "attached", or "ended" and then what went wrong
  data/xenveil/usb-scan         The question that was answered last. Only a USB domain has this key
  data/xenveil/usb-devices/N    "PORT VENDOR:PRODUCT NAME"
  data/xenveil/takes-usb        The guest has xenveil.usb=on
"""

import contextlib
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .. import XenveilError
from .domains import Domain
from .xenstore import store

PORT = r"[0-9]{1,3}-[0-9]{1,3}(?:\.[0-9]{1,3}){0,6}"
# The path of a loan's ring has no room for a longer token.
TOKEN_BYTES = 4
MAX_DEVICES = 256
POLL_SECONDS = 0.1


class Device(NamedTuple):
    port: str
    model: str
    name: str


class Loan(NamedTuple):
    token: str
    server: int
    port: str
    client: int


def _wait(done: Callable[[], object], timeout: float, complaint: str) -> None:
    deadline = time.monotonic() + timeout
    while not done():
        if time.monotonic() > deadline:
            raise XenveilError(f"after {timeout} s {complaint}")
        time.sleep(POLL_SECONDS)


def _home(domid: int) -> str:
    return f"/local/domain/{domid}"


def is_server(domain: Domain) -> bool:
    """Any guest can write the key, so it counts only in one that its config makes a driver domain."""
    return store().read(f"{_home(domain.id)}/data/xenveil/usb-scan") is not None and domain.is_driver_domain()


def devices(server: Domain, timeout: float) -> list[Device]:
    home, question = _home(server.id), secrets.token_hex(4)
    store().write(f"{home}/xenveil/usb-scan", question)
    store().write(f"{home}/xenveil/changed", "")
    complaint = f"{server.name} has not listed its devices; see /var/log/usb.log there"
    _wait(lambda: store().read(f"{home}/data/xenveil/usb-scan") == question, timeout, complaint)
    lines = (store().said(f"{home}/data/xenveil/usb-devices/{number}") or "" for number in range(1, MAX_DEVICES + 1))
    found = (re.fullmatch(rf"({PORT}) ([0-9a-f]{{4}}:[0-9a-f]{{4}}) ?(.*)", line) for line in lines)
    return [Device(*each.groups()) for each in found if each]


def _orders(domid: int) -> dict[str, list[str]]:
    folder = f"{_home(domid)}/xenveil/usb"
    return {token: (store().read(f"{folder}/{token}") or "").split() for token in store().children(folder)}


def loans(server: Domain) -> Iterator[Loan]:
    for token, order in _orders(server.id).items():
        if len(order) == 2:
            yield Loan(token, server.id, order[0], int(order[1]))


def _state(domid: int, token: str) -> str:
    """A domain that is gone has ended its part."""
    if store().read(f"{_home(domid)}/name") is None:
        return "ended"
    return store().said(f"{_home(domid)}/data/xenveil/usb/{token}/state") or ""


def _withdraw(domid: int, token: str) -> None:
    store().remove(f"{_home(domid)}/xenveil/usb/{token}")


def _forget(domid: int, token: str) -> None:
    _withdraw(domid, token)
    store().remove(f"{_home(domid)}/data/xenveil/usb/{token}")


def release_clients(guests: Sequence[Domain]) -> None:
    """A client cannot see that its USB domain is gone, and would wait for the device for ever."""
    for guest in guests:
        for token, order in _orders(guest.id).items():
            if len(order) == 1 and store().read(f"{_home(int(order[0]))}/name") is None:
                _forget(guest.id, token)


def prune(guests: Sequence[Domain]) -> None:
    """Clears away the loans that have ended by themselves, as when a device is unplugged."""
    release_clients(guests)
    for guest in guests:
        for token in _orders(guest.id):
            if _state(guest.id, token).startswith("ended"):
                _forget(guest.id, token)


def _await_state(domain: Domain, token: str, wanted: str, timeout: float) -> None:
    def is_reached() -> bool:
        if (state := _state(domain.id, token)).startswith("ended"):
            raise XenveilError(
                f"{domain.name} has given up: {state.removeprefix('ended').strip() or 'see its console'}"
            )
        return state == wanted

    _wait(is_reached, timeout, f"{domain.name} has not answered; see its console")


def attach(server: Domain, port: str, client: Domain, timeout: float) -> None:
    if store().read(f"{_home(client.id)}/data/xenveil/takes-usb") is None:
        raise XenveilError(
            f"{client.name} takes no USB devices; boot it with xenveil.usb=on, and one of xenveil's initrds"
        )
    loan = Loan(secrets.token_hex(TOKEN_BYTES), server.id, port, client.id)
    try:
        store().write(f"{_home(client.id)}/xenveil/usb/{loan.token}", str(server.id))
        _await_state(client, loan.token, "waiting", timeout)
        store().write(f"{_home(server.id)}/xenveil/usb/{loan.token}", f"{port} {client.id}")
        store().write(f"{_home(server.id)}/xenveil/changed", "")
        _await_state(server, loan.token, "attached", timeout)
        _await_state(client, loan.token, "attached", timeout)
    except BaseException:
        with contextlib.suppress(XenveilError):
            detach(loan, timeout)
        raise


def detach(loan: Loan, timeout: float) -> None:
    """Only the USB domain's answer counts. Once that has the device back, the client cannot keep it."""
    was_ordered = loan.token in _orders(loan.server)
    _forget(loan.client, loan.token)
    _withdraw(loan.server, loan.token)
    if was_ordered:
        complaint = "the USB domain has not taken the device back; see its console"
        _wait(lambda: _state(loan.server, loan.token).startswith("ended"), timeout, complaint)
        _forget(loan.server, loan.token)
