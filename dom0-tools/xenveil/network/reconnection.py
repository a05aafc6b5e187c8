# SPDX-License-Identifier: MIT
"""Gives a client's network card to the driver domain that has taken the place of its backend's."""

import time
from collections.abc import Iterator
from typing import Any

from ..xen import xl
from ..xen.devices import Link
from ..xen.domains import Domain
from ..xen.xenstore import store

# The names of a card's settings in libxl's JSON, and in xl's syntax.
SETTINGS = {
    "backend_domname": "backend",
    "ifname": "vifname",
    **{name: name for name in ("mac", "mtu", "bridge", "gatewaydev", "ip", "script")},
}
REMOVAL_SECONDS = 2
ATTACH_SECONDS = 60


def config_of(client: Domain, link: Link) -> dict[str, Any]:
    cards = client.stored_config().get("nics", [])
    return next((card for card in cards if card.get("devid") == int(link.number)), {})


def _arguments(config: dict[str, Any]) -> Iterator[str]:
    yield from ("type=vif", f"devid={config['devid']}")
    yield from (f"{key}={config[name]}" for name, key in SETTINGS.items() if name in config)
    if config.get("trusted") == "False":
        yield "untrusted"
    if interval := config.get("rate_interval_usecs"):
        yield f"rate={config['rate_bytes_per_interval'] * 1_000_000 // interval}B/s@{interval}us"


def reconnect(client: Domain, link: Link) -> bool:
    """Returns False if that has to wait. The card keeps its number and its MAC address."""
    record, frontend = (
        f"/libxl/{client.id}/device/vif/{link.number}",
        f"/local/domain/{client.id}/device/vif/{link.number}",
    )
    # xenveil's kernel follows the new backend. Any other has to see the card go, and gives no sign that it has.
    if store().read(f"{frontend}/feature-new-backend") != "1":
        if client.is_paused():
            return False
        store().remove(frontend)
        time.sleep(REMOVAL_SECONDS)

    kept = {key: store().read(f"{record}/{key}") or "" for key in store().children(record)}
    store().remove(record)
    try:
        xl.output("network-attach", client.id, *_arguments(config_of(client, link)), timeout=ATTACH_SECONDS)
    finally:
        # Without its record the card would pass for one that was detached, and never be tried again.
        if not store().children(record) and not client.ending():
            for key, value in kept.items():
                store().write(f"{record}/{key}", value)
    return True
