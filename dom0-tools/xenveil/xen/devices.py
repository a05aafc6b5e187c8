# SPDX-License-Identifier: MIT
"""A guest's disks and network cards, and the domains that serve them.

In xenstore only /libxl is written by dom0. The guest or its backend's domain writes the rest, which is untrusted.
"""

import re
from collections.abc import Iterator
from typing import TypedDict

from .. import printable
from .domains import Domain
from .xenstore import store

KINDS = {"vif": "network", "vbd": "disk"}
STATES = {"1": "waiting", "2": "waiting", "3": "waiting", "4": "connected", "5": "closing", "6": "closed"}
READY, CONNECTED = "ready", "connected"
MAX_TEXT = 200
GONE = "its backend's domain is gone; start that again, and then save and restore this guest, or restart it"


class Backend(TypedDict):
    id: int
    name: str | None


class Device(TypedDict):
    kind: str
    name: str
    backend: Backend
    state: str
    set_up: bool
    error: str | None


def _said(path: str) -> str | None:
    return " ".join((store().read(path) or "").split())[:MAX_TEXT] or None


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


def _device(domain: Domain, kind: str, number: str) -> Device | None:
    record = f"/libxl/{domain.id}/device/{kind}/{number}"
    place = re.fullmatch(r"(/local/domain/([0-9]+))/(backend/.*)", store().read(f"{record}/backend") or "")
    if not place:
        return None
    home, server, backend = place.groups()
    # The hotplug script may end at any moment, so its status is read only once, and before what it writes earlier.
    handled, state = _said(f"{home}/{backend}/hotplug-status"), store().read(f"{home}/{backend}/state")
    error = _error(domain, f"{kind}/{number}", home, backend, handled)
    return {
        "kind": KINDS[kind],
        "name": store().read(f"{record}/dev") or f"{kind}{number}",
        "backend": {"id": int(server), "name": store().read(f"{home}/name")},
        "state": "gone" if state is None else STATES.get(state, "unknown"),
        "set_up": state == "4" or handled == CONNECTED,
        "error": GONE if state is None else error,
    }


def of(domain: Domain) -> list[Device]:
    numbers = ((kind, each) for kind in KINDS for each in store().children(f"/libxl/{domain.id}/device/{kind}"))
    return [device for kind, number in numbers if (device := _device(domain, kind, number))]


def describe(device: Device) -> Iterator[str]:
    server = "{name} (domain {id})" if device["backend"]["name"] else "domain {id}"
    yield printable(f"{device['name']} from {server.format(**device['backend'])}: {device['state']}")
    if device["error"]:
        yield printable(f"ERROR: {device['error']}")
