# SPDX-License-Identifier: MIT
"""Finds events in Xen, in xenstore and in the guests' consoles. It sleeps until Xen or dom0 has something to say."""

import re
import select
import time
from collections.abc import Iterator
from typing import NoReturn

from ..xen import domains, history, hypervisor, moving_modules
from ..xen.console_ring import ConsoleRing
from ..xen.domains import Domain
from ..xen.event_channel import Virq
from ..xen.xenstore import Xenstore, store
from . import Event, delivery

# libxl_xenveil_refusal.c writes a key here for each guest that it does not start.
REFUSALS = "/libxl/xenveil/refusals"
# A guest that is refused by its kernel or its initrd powers off, with such a line on its console.
OWN_REFUSAL = re.compile(r"xenveil: (\S+ is required but not in force|initrd: .*; )|Kernel panic - .*KHide: ")
CRASHES = ("crashed", "been stopped by its watchdog")
UNSEALED = "Xen powered it off, as its kernel did not seal its code within khide-deadline"
# After Xen has had events, it is left alone for this long. It goes on counting meanwhile.
REST_SECONDS = 1
MAX_NAMES = 10_000


def _late_moves(domain: Domain) -> dict[str, int]:
    modules = moving_modules.parse(domain.module_report())["modules"]
    return {name: module.get("late_moves", 0) for name, module in modules.items() if module["moving"] is True}


class Watched:
    """A guest whose console is mapped. That also makes Xen keep how the domain ended until we have looked."""

    def __init__(self, domain: Domain, is_new: bool):
        self.domain = domain
        self.console = ConsoleRing(domain)
        self.has_ended = False
        # What a guest has counted before, for an earlier watcher or on another host, is not news.
        self._late = {} if is_new else _late_moves(domain)

    def new_late_moves(self) -> int:
        before, self._late = self._late, _late_moves(self.domain) or self._late
        return min(sum(max(count - before.get(name, 0), 0) for name, count in self._late.items()), 1 << 32)


class Watcher:
    def __init__(self, poll_seconds: int):
        self._poll_seconds = poll_seconds
        self._xen = hypervisor.Hypervisor()
        self._watched: dict[int, Watched] = {}
        # Xen may tell of a domain that has gone. Its id is used again later, and its UUID may be another guest's too.
        self._names: dict[tuple[int, str], str] = {}
        self._virq = Virq(hypervisor.VIRQ)
        self._has_events = self._xen.khide_support() == "ready"
        for path in "@introduceDomain", "@releaseDomain", REFUSALS:
            store().watch(path)

    def _name(self, domid: int, uuid: str) -> str:
        if (domid, uuid) in self._names:
            return self._names[domid, uuid]
        boots = [boot for boot in history.by_id(history.FOLDER, domid) if boot.time >= history.host_boot_time()]
        successors = (name for (_, other), name in self._names.items() if other == uuid)
        return boots[0].name if boots else next(successors, uuid)

    def _event(self, kind: str, domain: Domain) -> Event:
        return Event(kind, self._name(domain.id, domain.uuid), domain.id, int(time.time()))

    def _ending(self, guest: Watched) -> Iterator[Event]:
        if guest.has_ended or not (ending := guest.domain.ending()):
            return
        guest.has_ended, lines = True, tuple(guest.console.lines())
        guest.console.close()
        if ending in CRASHES:
            yield self._event("crash", guest.domain)._replace(console=lines)
        elif ending == "powered off" and any(map(OWN_REFUSAL.search, lines)):
            yield self._event("refusal", guest.domain)._replace(console=lines)

    def _look_at_domains(self, is_first: bool) -> Iterator[Event]:
        present = {domain.id: domain for domain in domains.guests()}
        for domain in present.values():
            self._names.pop((domain.id, domain.uuid), None)
            self._names[domain.id, domain.uuid] = domain.lasting_name(present.values())
            # xenstore announces the end only of a domain that it has been introduced to, once that was built.
            if domain.id not in self._watched and store().is_introduced(domain.id):
                self._watched[domain.id] = Watched(domain, not is_first)
        for domid, guest in list(self._watched.items()):
            yield from self._ending(guest)
            if guest.has_ended and domid not in present:
                del self._watched[domid]
        while len(self._names) > MAX_NAMES:
            del self._names[next(iter(self._names))]

    def _refusals(self) -> Iterator[Event]:
        for key in store().children(REFUSALS):
            text = store().read(f"{REFUSALS}/{key}") or ""
            store().remove(f"{REFUSALS}/{key}")
            if found := re.fullmatch(r"([0-9]+)\n([^\n]*)\n(.*)", text, re.S):
                yield Event("refusal", domains.MIGRATION_SUFFIX.sub("", found[3]), None, int(found[1]), detail=found[2])

    def _blocked(self) -> Iterator[Event]:
        """Takes one round of Xen's queue. A guest that goes on is queued again, behind all others."""
        seen = set()
        try:
            while self._has_events and (taken := self._xen.take_event()):
                guest, since = self._name(taken.domid, taken.uuid), int(time.time() - taken.age_seconds)
                for kind, (count, address) in taken.kinds.items():
                    if count and kind == "unsealed":
                        yield Event("refusal", guest, taken.domid, since, detail=UNSEALED)
                    elif count:
                        yield Event(kind, guest, taken.domid, since, count, address=address)
                if taken.domid in seen:
                    break
                seen.add(taken.domid)
        except hypervisor.NoEventsError as error:
            self._has_events = False
            delivery.log(delivery.ERROR, str(error))

    def _late(self) -> Iterator[Event]:
        for guest in self._watched.values():
            if not guest.has_ended and (count := guest.new_late_moves()):
                yield self._event("late_move", guest.domain)._replace(occurrences=count)

    def run(self, courier: delivery.Courier) -> NoReturn:
        events = [*self._look_at_domains(True), *self._refusals(), *self._blocked()]
        delivery.log(delivery.INFO, f"watching {len(self._watched)} guests")
        next_poll, rest_until = time.monotonic() + self._poll_seconds, 0.0
        while True:
            for event in events:
                courier.add(event)
            now = time.monotonic()
            waits = [courier.send_what_is_due(), rest_until - now if rest_until > now else None]
            # Guests write their counts of late moves themselves, so a watch there would let them keep us awake.
            waits.append(max(next_poll - now, 0) if self._watched else None)
            sources: list[Xenstore | Virq] = [store()] if rest_until > now else [store(), self._virq]
            ready = select.select(sources, [], [], min((each for each in waits if each is not None), default=None))[0]

            events = []
            if store() in ready:
                store().clear_fired_watches()
                events += [*self._look_at_domains(False), *self._refusals()]
            if self._virq in ready:
                self._virq.acknowledge()
                events += self._blocked()
                rest_until = time.monotonic() + REST_SECONDS
            if time.monotonic() >= next_poll:
                events += self._late()
                next_poll = time.monotonic() + self._poll_seconds
