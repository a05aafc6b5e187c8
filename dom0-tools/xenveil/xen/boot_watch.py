# SPDX-License-Identifier: MIT
"""Follows a guest's boot past each point at which xenveil may refuse it, and finds the reason if it does."""

import functools
import mmap
import re
import time
from pathlib import Path
from typing import NamedTuple, Self

from .. import XenveilError
from ..kernel import kernel_file, loader
from . import devices, xl
from .console_ring import ConsoleRing
from .domains import Domain
from .hypervisor import STATES, Hypervisor
from .xenstore import store

# The init of our initrd, ramdisk/image/mount-root, writes this key to xenstore once the root is mounted.
ROOT_KEY = "data/xenveil/root"
REASON = re.compile(r"xenveil: (\S+ is required but not in force: .*|initrd: .*)|(Kernel panic - .*)")
PLACEMENT = {"kaslr", "fgkaslr"}
SEE_CONSOLE = "see 'xl console', or raise --timeout"

_xen = functools.cache(Hypervisor)


class Launch(NamedTuple):
    """What the guest's config says about its boot."""

    # The files that the guest boots from. Each is None if dom0 does not know it, or if the guest will not run it.
    kernel: Path | None
    ramdisk: Path | None
    is_hvm: bool
    is_driver_domain: bool


def _image(kernel: Path | None) -> loader.Image | None:
    try:
        return kernel_file.read(kernel).kernel.image if kernel else None
    except XenveilError:
        return None


def _to_report(guest: Domain, launch: Launch) -> tuple[set[str], set[str]]:
    """Returns two sets of layers.

    The first has the required layers for which the guest's report must be awaited. The second has those that are in
    force once there is a report, although no report names them.
    """
    required = guest.required_layers()
    if layout := guest.layout():
        return required - {"kaslr"}, {"fgkaslr"} if layout.units else set()
    image = _image(launch.kernel) if required & PLACEMENT else None
    if required == {"kaslr"} and not (image and (image.layers or image.plan)):
        # Any kernel can have kaslr, and a distribution's kernel never writes a report to wait for.
        return set(), set()
    # Without the builder, kaslr and fgkaslr come from "xenveil randomize", or kaslr from an HVM guest's decompressor.
    return required, PLACEMENT if not image or image.randomized else {"kaslr"} if launch.is_hvm else set()


def _is_our_initrd(ramdisk: Path | None) -> bool:
    if not ramdisk:
        return False
    try:
        with ramdisk.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data.find(rf"{ROOT_KEY}\0mounted".encode()) >= 0
    except (OSError, ValueError):
        return False


class BootWatch:
    """Create this while the guest is still paused, so that it maps the console in time.

    Use it as a context manager, which unmaps the console again.
    """

    def __init__(self, guest: Domain, launch: Launch):
        self.guest = guest
        self._serves, self._mounts_root = launch.is_driver_domain, _is_our_initrd(launch.ramdisk)
        self._required, self._placed = _to_report(guest, launch)
        self._console = ConsoleRing(guest)
        self.started = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._console.close()

    def _reason(self) -> str:
        lines = self._console.lines()
        if reasons := [match[1] or match[2] for line in lines if (match := REASON.search(line))]:
            return ". ".join(reasons)
        if stopped := re.findall(rf"\bd{self.guest.id}: (KHide: stopped.*)", xl.attempt("dmesg")):
            return str(stopped[-1])
        ending = f"its console ends with {lines[-1]!r}" if lines else "it has said nothing on console=hvc0"
        return f"{ending}; see its console's log and 'xl dmesg'"

    def check_running(self) -> None:
        if ending := self.guest.ending():
            raise XenveilError(f"it has {ending}: {self._reason()}")

    def _awaited(self) -> str | None:
        khide = STATES[_xen().khide_status(self.guest.id)["state"]]
        if khide == "waiting":
            return f"its kernel has not sealed its code; {SEE_CONSOLE}"
        if self._required:
            if not (said := self.guest.guest_report()):
                return f"its kernel has not reported on xenveil.require=, which only xenveil's knows; {SEE_CONSOLE}"
            # A kernel may write its report just before it refuses to boot, so the report's contents count too.
            integrity = STATES[_xen().integrity_status(self.guest.id)["state"]]
            said |= {"khide": khide == "sealed", "integrity": integrity == "sealed"}
            in_force = {*self._placed, *(name for name, on in said.items() if on)}
            if lacking := self._required - in_force:
                return f"{', '.join(sorted(lacking))} is required and not in force; see 'xenveil status'"
        if self._mounts_root and not store().read(f"/local/domain/{self.guest.id}/{ROOT_KEY}"):
            return f"its initrd has not mounted the root; {SEE_CONSOLE}"
        if self._serves and (state := devices.backends_state(self.guest)) != devices.READY:
            if state:
                raise XenveilError(f"it says: {state}")
            return f'it has not written "ready" to data/xenveil/backends; {SEE_CONSOLE}'
        return None

    def awaited(self) -> str | None:
        """Says what the boot has yet to reach, or returns None when it is done. Raises an error if it has failed."""
        try:
            return self._awaited()
        finally:
            self.check_running()
