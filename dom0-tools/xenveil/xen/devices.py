# SPDX-License-Identifier: MIT
"""A guest's disks and network cards, and the domains that serve them.

In xenstore only /libxl is written by dom0. The guest or its backend's domain writes the rest, which is untrusted.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from .. import printable
from . import routers
from .domains import Domain
from .xenstore import store

KINDS = {"vif": "network", "vbd": "disk"}
STATES = {"1": "waiting", "2": "waiting", "3": "waiting", "4": "connected", "5": "closing", "6": "closed"}
READY, CONNECTED = "ready", "connected"
GONE = {
    "vif": "its backend's domain is gone; start that again, with 'xenveil start' or while xenveil-connect runs",
    "vbd": "its backend's domain is gone; start that again, and then save and restore this guest, or restart it",
}
UNKNOWN_TO_ROUTER = "nothing passes, as dom0 has sent no rules; run 'systemctl start xenveil-connect'"


class Backend(TypedDict):
    id: int
    name: str | None


class Device(TypedDict):
    kind: str
    name: str
    backend: Backend
    state: str
    set_up: bool
    address: str | None
    error: str | None


class Link(NamedTuple):
    """Where libxl has put a device's backend."""

    client: int
    number: str
    server: int
    backend: str

    @property
    def card(self) -> str:
        return f"{self.client}_{self.number}"

    def is_gone(self) -> bool:
        return store().read(f"/local/domain/{self.server}/{self.backend}/state") is None


def _said(path: str) -> str | None:
    return store().said(path) or None


def backends_state(domain: Domain) -> str | None:
    """Returns what a driver domain says of its boot: READY, what went wrong, or None if it has said nothing."""
    return _said(f"/local/domain/{domain.id}/data/xenveil/backends")


def _error(domain: Domain, device: str, home: str, backend: str, handled: str | None) -> str | None:
    if (complaint := _said(f"{home}/{backend}/hotplug-error")) or handled not in (None, CONNECTED):
        return f"the backend's script failed: {complaint or handled}"
    for side, path in (
        ("backend", f"{home}/error/{backend}"),
        ("guest", f"/local/domain/{domain.id}/error/device/{device}"),
    ):
        if complaint := _said(f"{path}/error"):
            return f"the {side}'s driver failed: {complaint}"
    # Xen's script reports success for a target that does not exist.
    if backend.startswith("backend/vbd/") and handled and not _said(f"{home}/{backend}/physical-device"):
        return f"the backend has no {_said(f'{home}/{backend}/params')}; name one of its own devices as the target"
    return None


def links(domain: Domain, kind: str) -> Iterator[Link]:
    folder = f"/libxl/{domain.id}/device/{kind}"
    for number in store().children(folder):
        if place := re.fullmatch(
            r"/local/domain/([0-9]+)/(backend/.*)", store().read(f"{folder}/{number}/backend") or ""
        ):
            yield Link(domain.id, number, int(place[1]), place[2])


def _with_routing(device: Device, domain: Domain, link: Link) -> Device:
    address, is_answered, fault = routers.standing(link.server, link.card)
    if fault:
        fault = f"nothing passes, as its rules did not load: {routers.located(fault, domain.name)}"
    device["address"], device["set_up"] = address, device["set_up"] and is_answered
    device["error"] = device["error"] or (fault if address else UNKNOWN_TO_ROUTER)
    return device


def _device(domain: Domain, kind: str, link: Link) -> Device:
    home, backend = f"/local/domain/{link.server}", link.backend
    # The hotplug script may end at any moment, so its status is read only once, and before what it writes earlier.
    handled, state = _said(f"{home}/{backend}/hotplug-status"), store().read(f"{home}/{backend}/state")
    error = _error(domain, f"{kind}/{link.number}", home, backend, handled)
    device: Device = {
        "kind": KINDS[kind],
        "name": store().read(f"/libxl/{domain.id}/device/{kind}/{link.number}/dev") or f"{kind}{link.number}",
        "backend": {"id": link.server, "name": store().read(f"{home}/name")},
        "state": "gone" if state is None else STATES.get(state, "unknown"),
        "set_up": state == "4" or handled == CONNECTED,
        "address": None,
        "error": GONE[kind] if state is None else error,
    }
    is_routed = kind == "vif" and routers.uplink(link.server) is not None
    return _with_routing(device, domain, link) if is_routed else device


def of(domain: Domain) -> list[Device]:
    return [_device(domain, kind, link) for kind in KINDS for link in links(domain, kind)]


def servers_of(domain: Domain) -> list[str]:
    """Returns the names of the driver domains that the guest has a device from."""
    return sorted({each["backend"]["name"] or "" for each in of(domain) if each["backend"]["id"]})


def describe(device: Device) -> Iterator[str]:
    server = "{name} (domain {id})" if device["backend"]["name"] else "domain {id}"
    address = f", as {device['address']}" if device["address"] else ""
    yield printable(f"{device['name']} from {server.format(**device['backend'])}: {device['state']}{address}")
    if device["error"]:
        yield printable(f"ERROR: {device['error']}")
