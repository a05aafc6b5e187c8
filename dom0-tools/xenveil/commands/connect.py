# SPDX-License-Identifier: MIT
"""xenveil connect: the service that keeps driver domains' clients connected. It sleeps while no domain changes."""

import argparse
import select
import time

from .. import XenveilError, print_error, printable
from ..network import upkeep
from ..xen.devices import Link
from ..xen.xenstore import store

# The wait before another try at a card doubles from the first of these up to the second.
RETRY_SECONDS, MAX_RETRY_SECONDS = 5, 600
# A booting driver domain can fire a watch as often as it likes.
REST_SECONDS = 0.5
# Only dom0 writes /libxl, which has every guest's cards.
WATCHES = ("@introduceDomain", "@releaseDomain", "/libxl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The service has no options."""


class Service:
    def __init__(self) -> None:
        self._watched: set[str] = set()
        # For each card that could not be reconnected, when to try again, and how long that wait is.
        self._retries: dict[Link, tuple[float, float]] = {}

    def _watch(self, booting: set[int]) -> None:
        """A new watch fires at once, so nothing is missed that was written before it."""
        wanted = {*WATCHES, *(f"/local/domain/{domid}/data/xenveil/backends" for domid in booting)}
        for path in wanted - self._watched:
            store().watch(path)
        for path in self._watched - wanted:
            store().unwatch(path)
        self._watched = wanted

    def round(self) -> float | None:
        """Returns in how many seconds another round is due, if any is."""
        resting = {link: retry for link, retry in self._retries.items() if retry[0] > time.monotonic()}
        found = upkeep.Round(resting)
        for line in found.done:
            print(printable(line), flush=True)
        for failure in found.failures:
            print_error(failure)
        for link in found.unfinished:
            wait = min(self._retries[link][1] * 2, MAX_RETRY_SECONDS) if link in self._retries else RETRY_SECONDS
            resting[link] = time.monotonic() + wait, wait
        self._retries = resting
        self._watch(found.booting)
        return min((max(when - time.monotonic(), 0) for when, _ in resting.values()), default=None)


def run(args: argparse.Namespace) -> None:
    service = Service()
    while True:
        store().clear_fired_watches()
        try:
            due = service.round()
        except (XenveilError, OSError) as error:
            print_error(str(error))
            due = RETRY_SECONDS
        time.sleep(REST_SECONDS)
        select.select([store()], [], [], due)
