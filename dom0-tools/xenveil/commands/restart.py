# SPDX-License-Identifier: MIT
"""xenveil restart --outdated: brings guests over to the newest build of the guest kernel, one at a time."""

import argparse
import graphlib
import json
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import XenveilError, outputs, print_error, printable
from ..kernel import kernel_file
from ..xen import devices, domains, layers, libraries, policy, releases, rules, xl
from ..xen.domains import Domain
from ..xen.host import Host
from ..xen.hypervisor import Hypervisor
from . import driver_domain, options, sequencer

KEPT_CONFIGS = Path("/var/lib/xenveil")
POLL_SECONDS = 1


def _live_config(guest: Domain) -> dict[str, Any]:
    """Returns the config with which xl would reboot the guest, so with the devices that it has now."""
    try:
        config: dict[str, Any] = json.loads(xl.output("list", "-l", guest.id))[0]["config"]
    except (ValueError, LookupError):
        raise XenveilError("xl does not show its config; see 'xl list -l'") from None
    config["c_info"].pop("domid", None)
    # A driver domain has another id after its restart.
    names = {each.id: each.name for each in domains.guests()}
    for device in (each for listed in config.values() if isinstance(listed, list) for each in listed):
        if backend := device.pop("backend_domid", None):
            device["backend_domname"] = names.get(backend, str(backend))
    return config


def _release_in(kernel: Path) -> str | None:
    bzimage = kernel_file.read(kernel).bzimage
    return bzimage.release if bzimage else None


def _facts(config: dict[str, Any]) -> rules.Config:
    """Reads libxl's JSON, which leaves out what has its default value."""
    kind, info = config["c_info"]["type"], config["b_info"]
    own = info.get(f"type.{kind}", {})
    has_firmware = own.get("bios", "seabios") != "seabios" or "system_firmware" in own
    return rules.Config(
        type=rules.TYPES.index("pvshim" if own.get("pvshim") == "True" else kind),
        names_kernel="kernel" in info,
        no_hap=config["c_info"].get("hap") == "False",
        nested_hvm=info.get("nested_hvm") == "True",
        altp2m=info.get("altp2m", "disabled") != "disabled",
        altp2mhvm=own.get("altp2m") == "True",
        firmware=b"the firmware" if has_firmware else None,
    )


def _check_new_layer(guest: Domain, facts: rules.Config, layer: str) -> None:
    if obstacle := rules.config_obstacle(facts, layer) or Host().obstacle(layer):
        raise XenveilError(obstacle)
    if not (path := guest.kernel()):
        raise XenveilError(f"the policy now asks for {layer}, which its own kernel may lack; reboot it by hand")
    kernel = kernel_file.read(path).kernel
    if obstacle := rules.kernel_obstacle(kernel.image, layer):
        raise XenveilError(obstacle)
    kernel.check_relocatable()
    if layer == "fgkaslr" and not kernel.image.plan:
        raise XenveilError("the policy now asks for fgkaslr, which its kernel lacks; set kaslr in its config")


def _settings(arguments: Iterable[str], facts: rules.Config) -> rules.Settings:
    settings = rules.default_settings()
    for argument in arguments:
        rules.apply_setting(settings, argument)
    return rules.complete_settings(settings, facts)


def _refusal(guest: Domain) -> str | None:
    """Says why libxl would refuse the guest today, as it may under a policy that is newer than its boot."""
    config = guest.stored_config()
    facts, booted_with = _facts(config), config["b_info"].get("extra", [])
    own = [each for each in booted_with if not each.startswith(policy.DEFAULT_PREFIX)]
    try:
        today = policy.read(guest.name)
        settings = _settings([*own, *today.defaults_for(own)], facts)
        for layer in settings.layers:
            if layer not in _settings(booted_with, facts).layers:
                _check_new_layer(guest, facts, layer)
    except XenveilError as error:
        return str(error)
    return today.obstacle(settings)


class Rollout:
    def __init__(self, timeout: int, folder: Path):
        self._timeout, self._folder, self._xen = timeout, folder, Hypervisor()
        if not (newest := releases.newest()):
            raise XenveilError(f"there is no guest kernel in {releases.NEWEST}; install xenveil-guest-kernel-RELEASE")
        self.newest = newest
        self._guests = {guest.name: guest for guest in domains.guests() if guest.has_config() and not guest.ending()}
        self._backends = {guest.name: devices.servers_of(guest) for guest in (domains.DOM0, *self._guests.values())}
        try:
            self._order = list(graphlib.TopologicalSorter(self._backends).static_order())
        except graphlib.CycleError as error:
            raise XenveilError(
                f"the backends of {', '.join(error.args[1][1:])} go round in a circle; detach one"
            ) from None

    def outdated(self, wanted: Collection[str]) -> dict[str, str | None]:
        """Returns those of the wanted guests, or of all, that are outdated, each with what keeps it from a restart."""
        found: dict[str, str | None] = {}
        for name in (each for each in self._order if each in self._guests and (each in wanted or not wanted)):
            try:
                if self._is_outdated(self._guests[name]):
                    found[name] = self._obstacle(name)
            except XenveilError as error:
                found[name] = str(error)
        return found

    def _is_outdated(self, guest: Domain) -> bool:
        return bool(releases.report(guest, self.newest)["outdated"])

    def _with_clients(self, name: str) -> list[str]:
        """Returns the guest, and then all that lose a device without it, each after its own backends."""
        family = [name]
        for other in self._order:
            if not set(family).isdisjoint(self._backends.get(other, ())):
                family.append(other)
        return family

    def _gets_newest(self, guest: Domain) -> bool:
        kernel = guest.kernel()
        if not kernel or not kernel.is_file():
            return False
        return (
            kernel.parent == releases.NEWEST
            or bool(driver_domain.image_of(guest))
            or _release_in(kernel) == self.newest
        )

    def _obstacle(self, name: str) -> str | None:
        """Says why a restart would not bring the guest over, or would leave a guest down."""
        if not self._gets_newest(self._guests[name]):
            return (
                "its config names one build; run 'xenveil protect' on that, and then shut the guest down and start it"
            )
        family = self._with_clients(name)
        for other in family:
            if not (guest := self._guests.get(other)):
                return f"{other} has a device from it; detach that first"
            if other.isdecimal():
                return f"{other} has a number for a name, which xl takes for an id; 'xl rename' it"
            if guest.has_updated_config():
                return f"'xl config-update' has left {other} a config that may not start; 'xl reboot' it"
            if refusal := _refusal(guest):
                return f"{other} would not start again: {refusal}"
            if guest.is_paused():
                return f"{other} is paused, and so cannot shut down; unpause it"
            if guest.is_libvirts() and len(family) > 1:
                return f"{other} is libvirt's, and would have to stay down for a while; shut it down first"
            if not all(path.is_file() for path in (guest.kernel(), guest.ramdisk()) if path):
                return f"{other} would not start again, as its kernel or ramdisk is gone; install them"
            if guest.is_libvirts() and guest.stored_config().get("on_reboot") != "restart":
                return "libvirt would not start it again; set <on_reboot> to restart"
        return None

    def _member(self, guest: Domain) -> sequencer.Member:
        # The config stays in this file until the guest runs again, so that a failure loses nothing.
        path = self._folder / f"{guest.id}.cfg"
        outputs.write_secret(path, [json.dumps(_live_config(guest), indent=2).encode()])
        return sequencer.running_member(guest, path)

    def _active(self, guest: Domain) -> set[str]:
        return {name for name, layer in layers.by_name(layers.of(guest, self._xen)).items() if layer["active"]}

    def _wait(self, awaited: Callable[[], str | None]) -> None:
        deadline = time.monotonic() + self._timeout
        while complaint := awaited():
            if time.monotonic() > deadline:
                raise XenveilError(f"after {self._timeout} s {complaint}; see 'xenveil status'")
            time.sleep(POLL_SECONDS)

    def _wait_until_protected(self, old: Domain, had: set[str], expects_newest: bool) -> None:
        def awaited() -> str | None:
            guest = domains.named(old.name)
            if not guest or guest == old or not guest.has_config():
                return f"{old.name} has not started again"
            if expects_newest and self._is_outdated(guest):
                raise XenveilError(f"{old.name} has started with its old kernel again; see 'xl list -l'")
            lacking = had - self._active(guest)
            return f"{old.name} runs without {', '.join(sorted(lacking))}" if lacking else None

        self._wait(awaited)

    def _run(self, step: sequencer.Sequencer, lines: Iterable[str]) -> Iterator[str]:
        yield from lines
        if step.failures:
            raise XenveilError("; ".join(step.failures))

    def _start(self, member: sequencer.Member) -> Iterator[str]:
        step = sequencer.Sequencer([member], self._timeout)
        try:
            yield from self._run(step, step.start())
        except XenveilError as error:
            if domains.named(member.name):
                raise
            raise XenveilError(f"{error}. 'xl create {member.path}' starts it with the config that it had") from None
        member.path.unlink()

    def restart(self, name: str) -> Iterator[str]:
        """A guest with clients takes them down with it, as their devices would not survive."""
        family = [domains.find(each) for each in self._with_clients(name)]
        had = {guest: self._active(guest) for guest in family}
        renewed = [guest for guest in family if self._is_outdated(guest) and self._gets_newest(guest)]
        if family[0].is_libvirts():
            xl.run("reboot", "-F", family[0].id)
            self._wait_until_protected(family[0], had[family[0]], True)
            yield f"Restarted {name}."
            return

        for guest in renewed:
            if image := driver_domain.image_of(guest):
                driver_domain.remake(image)
                yield f"Remade the image of {guest.name}."

        members = {guest: self._member(guest) for guest in family}
        failures, stuck = [], []
        for guest in reversed(family):
            try:
                step = sequencer.Sequencer([members[guest]], self._timeout)
                yield from self._run(step, step.stop(force=False))
            except XenveilError as error:
                # It may yet power off, so its config is kept, and its clients stay down.
                stuck = self._with_clients(guest.name)
                failures.append(str(error))
                break
        # Whatever has failed, no guest stays down that can run.
        for guest in (each for each in family if each.name not in stuck):
            try:
                if domains.named(guest.name) != guest:
                    yield from self._start(members[guest])
                    self._wait_until_protected(guest, had[guest], guest in renewed)
                members[guest].path.unlink(missing_ok=True)
            except XenveilError as error:
                failures.append(str(error))
        if failures:
            raise XenveilError("; ".join(failures))

    def steps(self, names: list[str], dry_run: bool) -> Iterator[str]:
        done: set[str] = set()
        for name in names:
            if name not in done:
                done.update(family := self._with_clients(name))
                yield from [f"Would restart {', '.join(family)}."] if dry_run else self.restart(name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--outdated", action="store_true", required=True, help="the guests that run another build than the newest")
    add("guests", nargs="*", metavar="DOMAIN", help="only these, with their clients")
    add("--dry-run", action="store_true", help="only say which guests would be restarted")
    options.add_timeout(parser)


def run(args: argparse.Namespace) -> None:
    libraries.check_dom0()
    KEPT_CONFIGS.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="restart.", dir=KEPT_CONFIGS))
    try:
        rollout = Rollout(args.timeout, folder)
        outdated = rollout.outdated([domains.find(each).name for each in args.guests])
        obstacles = {name: obstacle for name, obstacle in outdated.items() if obstacle}
        for name, obstacle in obstacles.items():
            print_error(f"{name} is left as it is: {obstacle}")
        for line in rollout.steps([name for name in outdated if name not in obstacles], args.dry_run):
            print(printable(line), flush=True)
    finally:
        if kept := sorted(map(str, folder.iterdir())):
            print_error(f"for 'xl create', the configs of guests that may be down are {', '.join(kept)}")
        else:
            folder.rmdir()
    if obstacles:
        raise XenveilError(f"still outdated: {', '.join(obstacles)}")
    if not args.dry_run and not args.guests:
        print(f"No guest is outdated; the newest kernel is {rollout.newest}.")
