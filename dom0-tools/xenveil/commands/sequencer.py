# SPDX-License-Identifier: MIT
"""Starts and stops guests so that each driver domain is up before its clients, and goes down after them."""

import graphlib
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import XenveilError
from ..config import folders
from ..config.guest_config import ConfigError, Findings, GuestConfig
from ..network import upkeep
from ..xen import boot_watch, devices, domains, xl
from . import check

POLL_SECONDS, MONITOR_SECONDS = 0.25, 15
GIVEN_UP = "its backend has given it up; see /var/log/xen/xldevd.log in that domain"


class Member(NamedTuple):
    path: Path
    name: str
    backends: list[str]
    launch: boot_watch.Launch
    mistake: str | None


def _launch(config: GuestConfig) -> boot_watch.Launch:
    # A bootloader takes the files from the guest's own disk, and rdinit= runs another program than our init.
    kernel, ramdisk = (
        Path(each.value) if each and not config.bootloader else None for each in (config.kernel, config.ramdisk)
    )
    has_other_init = config.cmdline and "rdinit=" in config.cmdline.value
    return boot_watch.Launch(kernel, None if has_other_init else ramdisk, config.type == "hvm", config.serves)


def read_member(path: Path) -> Member:
    findings = Findings()
    try:
        config = check.read_config(path, findings)
    except ConfigError as error:
        raise XenveilError(f"{path}:{error.line or 1}: {error}") from None
    if config.format != "xl":
        raise XenveilError(f"{path} is libvirt's; start it with virsh")
    if config.name.isdecimal():
        raise XenveilError(f"{path} has a number for a name, which xl takes for an id; change it")
    mistakes = (f"{path}:{each.line or 1}: {each.message}" for each in findings if each.kind == "error")
    backends = [name for name in config.backends if name not in ("0", domains.DOM0.name)]
    return Member(path, config.name, backends, _launch(config), next(mistakes, None))


def running_member(guest: domains.Domain, path: Path) -> Member:
    is_hvm = guest.stored_config().get("c_info", {}).get("type") == "hvm"
    launch = boot_watch.Launch(guest.kernel(), guest.boot_ramdisk(), is_hvm, guest.is_driver_domain())
    return Member(path, guest.name, devices.servers_of(guest), launch, None)


def _faults(guest: domains.Domain) -> list[str]:
    return [f"{device['name']} has failed: {device['error']}" for device in devices.of(guest) if device["error"]]


class Sequencer:
    """Starts or stops a set of guests in order.

    What goes wrong with one guest is added to `failures`, and holds up only the guests that depend on it.
    """

    def __init__(self, members: Iterable[Member], timeout: float, notes: Sequence[str] = ()):
        self.failures: list[str] = []
        self._timeout, self._notes = timeout, notes
        self._reconnections: list[str] = []
        self._members = {member.name: member for member in members}
        self._booting: dict[str, boot_watch.BootWatch] = {}

    def add_driver_domains(self) -> None:
        """Adds every running driver domain and client that has no config here. They can only be stopped."""
        for guest in (each for each in domains.guests() if not each.name.isdecimal()):
            if (member := running_member(guest, Path())).launch.is_driver_domain or member.backends:
                self._members.setdefault(guest.name, member)

    def order(self) -> list[str]:
        """Returns the guests' names, each after its backends.

        Guests whose backends form a circle come in any order, and get a mistake that keeps them from starting.
        """
        graph = {name: member.backends for name, member in self._members.items()}
        while True:
            try:
                return [name for name in graphlib.TopologicalSorter(graph).static_order() if name in self._members]
            except graphlib.CycleError as error:
                cycle = error.args[1][1:]
                mistake = f"the backends of {', '.join(sorted(cycle))} go round in a circle; change one"
                for name in cycle:
                    graph[name] = [each for each in graph[name] if each not in cycle]
                    self._members[name] = self._members[name]._replace(mistake=mistake)

    def _wait(self, done: Callable[[], object], complaint: str) -> None:
        deadline = time.monotonic() + self._timeout
        while not done():
            if time.monotonic() > deadline:
                raise XenveilError(f"after {self._timeout} s {complaint}")
            time.sleep(POLL_SECONDS)

    def _wait_for_backends(self, name: str) -> None:
        def is_ready() -> bool:
            if not (server := domains.named(name)):
                raise XenveilError(f"the driver domain {name} is not running; name its config too, or see its console")
            if (state := devices.backends_state(server)) not in (None, devices.READY):
                raise XenveilError(f"the driver domain {name} says: {state}")
            return bool(state)

        remedy = "see 'xl console', or start it afresh if it was restored"
        self._wait(is_ready, f'{name} has not written "ready" to data/xenveil/backends; {remedy}')

    def _wait_for_devices(self, guest: domains.Domain) -> None:
        def are_set_up() -> bool:
            served = [device for device in devices.of(guest) if device["backend"]["id"]]
            for device in served:
                if device["error"] or device["state"] == "closed":
                    raise XenveilError(f"{device['name']}: {device['error'] or GIVEN_UP}")
            return all(device["set_up"] for device in served)

        self._wait(are_set_up, "its devices are not set up; see /var/log/xen/xldevd.log in their driver domains")

    def _connect(self) -> None:
        """Does what the service xenveil-connect does, which may not be running."""
        found = upkeep.Round()
        self._reconnections += found.done
        self.failures += found.failures

    def _start(self, name: str) -> None:
        member = self._members[name]
        if member.mistake:
            raise XenveilError(member.mistake)
        for backend in member.backends:
            self._wait_for_backends(backend)
        # The guest stays paused until its devices are set up. xl itself waits only for the devices that dom0 serves.
        xl.run("create", "-q", "-p", "-f", member.path)
        if not (guest := domains.named(name)):
            raise XenveilError("it has gone again; see 'xl dmesg'")
        try:
            if member.backends:
                self._connect()
            self._wait_for_devices(guest)
            watch = boot_watch.BootWatch(guest, member.launch)
            xl.run("unpause", guest.id)
        except BaseException:
            xl.run("destroy", guest.id)
            raise
        self._booting[name] = watch

    def _see_it_boot(self, name: str) -> Iterator[str]:
        """Waits for a started guest to finish its boot.

        A guest that is only late, or has lost a device, is left running, as it may have written to its disks.
        """
        if not (watch := self._booting.pop(name, None)):
            return
        try:
            with watch:
                while (awaited := watch.awaited()) and time.monotonic() < watch.started + self._timeout:
                    time.sleep(POLL_SECONDS)
                faults = _faults(watch.guest)
                # A guest that has just stopped loses its devices too. Its stop is then the failure to report.
                watch.check_running()
            faults += [f"after {self._timeout} s {awaited}"] if awaited else []
        except XenveilError as error:
            self.failures.append(f"{name} did not start: {error}")
            return
        self.failures += [f"{name} is left running, but {fault}" for fault in faults]
        if not faults:
            yield f"Started {name}."

    def _look_at(self, name: str, guest: domains.Domain) -> Iterator[str]:
        if ending := guest.ending():
            raise XenveilError(f"its last domain has {ending}, and is still there; 'xl destroy' it first")
        yield f"{name} is running already."
        if self._members[name].backends:
            self._connect()
        self.failures += [f"{name} is left running, but {fault}" for fault in _faults(guest)]

    def start(self) -> Iterator[str]:
        """Guests that do not depend on each other boot side by side."""
        yield from self._notes
        servers = []
        for name in self.order():
            for backend in self._members[name].backends:
                yield from self._see_it_boot(backend)
            try:
                if guest := domains.named(name):
                    yield from self._look_at(name, guest)
                    servers += [name] if self._members[name].launch.is_driver_domain else []
                else:
                    self._start(name)
            except XenveilError as error:
                self.failures.append(f"{name} did not start: {error}")
        for name in list(self._booting):
            yield from self._see_it_boot(name)
        # A driver domain that was running already must be ready too, even if no client has waited for it.
        for name in servers:
            try:
                self._wait_for_backends(name)
            except XenveilError as error:
                self.failures.append(str(error))
        if any(member.launch.is_driver_domain for member in self._members.values()):
            self._connect()
        yield from self._reconnections

    def _shut_down(self, guest: domains.Domain) -> None:
        try:
            said = xl.attempt("shutdown", "-F", "-w", guest.id, timeout=self._timeout)
        except subprocess.TimeoutExpired:
            said = ""
        if guest in domains.guests() and "has been" not in said:
            raise XenveilError("it has not powered off; see 'xl console', or add --force")
        # xl's monitor process removes the domain, unless that process ended with the login that started it.
        deadline = time.monotonic() + MONITOR_SECONDS
        while guest in domains.guests() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._destroy(guest)
        if re.search("reason code [^0]", said):
            raise XenveilError("it has rebooted or crashed instead, and may run again; see 'xl list'")

    def _destroy(self, guest: domains.Domain) -> None:
        if guest in domains.guests():
            xl.attempt("destroy", guest.id)
            self._wait(lambda: guest not in domains.guests(), "it is still there; see 'xl dmesg'")

    def _stop(self, guest: domains.Domain, force: bool) -> Iterator[str]:
        for other in domains.DOM0, *domains.guests():
            if other != guest and any(device["backend"]["id"] == guest.id for device in devices.of(other)):
                if not force or other.name not in self._members:
                    raise XenveilError(f"{other.name} still uses it; stop that first, or detach its device")
                self._destroy(other)
                yield f"Destroyed {other.name}."
        try:
            self._shut_down(guest)
            yield f"Stopped {guest.name}."
        except XenveilError:
            if not force:
                raise
            self._destroy(domains.named(guest.name) or guest)
            yield f"Destroyed {guest.name}."

    def stop(self, force: bool) -> Iterator[str]:
        yield from self._notes
        for name in reversed(self.order()):
            try:
                if guest := domains.named(name):
                    yield from self._stop(guest, force)
            except XenveilError as error:
                self.failures.append(f"{name} was not stopped: {error}")


def of_configs(paths: Sequence[Path], timeout: float) -> Sequencer:
    configs, empty = folders.expand(paths, [".cfg"])
    members: dict[str, Member] = {}
    failures = []
    for path in dict.fromkeys(map(Path, map(os.path.abspath, configs))):
        try:
            member = read_member(path)
        except XenveilError as error:
            failures.append(str(error))
            continue
        if (other := members.setdefault(member.name, member)) is not member:
            failures.append(f"{path} has the same name as {other.path}; change one")
    sequencer = Sequencer(members.values(), timeout, [f"{folder} has no *.cfg." for folder in empty])
    sequencer.failures += failures
    return sequencer
