# SPDX-License-Identifier: MIT
"""xenveil metrics: the host's guests and their events, in Prometheus's text format. It never shows an address."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import XenveilError, dependencies, outputs, print_error, printable
from ..alerts import KINDS, records, roles
from ..xen import domains, layers, releases
from ..xen.hypervisor import Hypervisor

# For each metric, its labels and its meaning.
METRICS = {
    "watcher_up": ((), "Whether 'xenveil watch' runs."),
    "guest_readable": (("guest",), "Whether dom0's records of a running guest could be read."),
    "guest_info": (("guest", "release"), "The release of a running guest's kernel, if dom0 knows it."),
    "guest_outdated": (("guest",), "Whether the guest runs another build of xenveil's kernel than the newest."),
    "layer_requested": (("guest", "layer"), "Whether the guest's config or the policy asks for the layer."),
    "layer_active": (("guest", "layer"), "Whether the layer is in force."),
    "khide_memory_bytes": (("guest",), "How much of khide_memory is in use."),
    "khide_memory_limit_bytes": (("guest",), "The guest's khide_memory."),
    "events_total": (("guest", "kind"), "Events that the watcher has recorded, over all boots of the guest."),
    "last_event_timestamp_seconds": (("guest", "kind"), "When the last such event was."),
}

# A metric's name, the values of its labels, and its value.
Sample = tuple[str, tuple[str, ...], float]


def _of_guest(domain: domains.Domain, xen: Hypervisor, newest: str | None) -> Iterator[Sample]:
    guest, found, kernel = domain.name, layers.of(domain, xen), releases.report(domain, newest)
    yield "guest_info", (guest, kernel["release"] or ""), 1
    if kernel["outdated"] is not None:
        yield "guest_outdated", (guest,), kernel["outdated"]
    for name, layer in layers.by_name(found).items():
        yield "layer_requested", (guest, name), layer["requested"]
        yield "layer_active", (guest, name), layer["active"]
    if "memory_bytes" in found["khide"]:
        yield "khide_memory_bytes", (guest,), found["khide"]["memory_bytes"]
        yield "khide_memory_limit_bytes", (guest,), found["khide"]["memory_limit_bytes"]
    # Prometheus sees no increase in a counter that first appears with its event in it.
    yield from (("events_total", (guest, kind), 0) for kind in KINDS)


def collect() -> Iterator[Sample]:
    xen, newest = Hypervisor(), releases.newest()
    yield "watcher_up", (), roles.is_taken(roles.WATCHER)
    for domain in (each for each in domains.guests() if not roles.is_selftest_guest(each.name)):
        try:
            yield from _of_guest(domain, xen, newest)
            yield "guest_readable", (domain.name,), True
        except XenveilError as error:
            print_error(str(error))
            yield "guest_readable", (domain.name,), False
    for record in records.every():
        for kind, seen in record["kinds"].items():
            yield "events_total", (record["name"], kind), seen["total"]
            yield "last_event_timestamp_seconds", (record["name"], kind), seen["last_time"]


class _Registry:
    """This is all that prometheus_client needs of a registry. Of two samples with the same labels, the last counts."""

    def __init__(self, samples: Iterator[Sample]):
        self._values = {(name, tuple(map(printable, labels))): value for name, labels, value in samples}

    def collect(self) -> list[Any]:
        core = dependencies.load("prometheus_client.core")
        families = {
            name: (core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily)(
                f"xenveil_{name}", meaning, labels=labels
            )
            for name, (labels, meaning) in METRICS.items()
        }
        for (name, labels), value in self._values.items():
            families[name].add_metric(labels, value)
        return list(families.values())


def render(samples: Iterator[Sample]) -> bytes:
    return bytes(dependencies.load("prometheus_client").generate_latest(_Registry(samples)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="replace this file, which anyone may read")


def run(args: argparse.Namespace) -> None:
    text = render(collect())
    if args.output:
        outputs.write(args.output, [text], 0o644)
    else:
        sys.stdout.buffer.write(text)
