# SPDX-License-Identifier: MIT
"""Guests of a lab host that take commands on their console."""

import contextlib
import hashlib
import json
import os
import shlex
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from .agent import READY, Agent
from .common import LabError, Result, printable
from .host import GUEST_CONSOLES, Host

# Where dom0 keeps its copies of the files that are named by a Path.
OWN_FILES = "/lab/own"

Setting = str | int | Path | Sequence[str | Path]


class Guest(Agent):
    """A PVH guest. As a context manager it is booted, and destroyed at the end.

    image names a kernel that the host was booted with, and args go on its command line. The other keywords are keys
    of the guest's xl config. A Path among their values is a file of this machine, which is copied to dom0; in the
    list of disks it is a raw image. A guest without the lab's agent takes no commands, and ready is then some text
    that it prints when it has booted.
    """

    def __init__(self, host: Host, name: str, image: str = "xenveil", args: str = "", **settings: Setting):
        self.host = host
        self.name = name
        self.ready = str(settings.pop("ready", READY))
        self.domid = 0
        self._files: dict[str, Path] = {}
        self.settings: dict[str, Setting] = {
            "name": name,
            "type": "pvh",
            "memory": 160,
            "kernel": f"/lab/{image}",
            "ramdisk": f"/lab/{image}-disk.cpio" if "disk" in settings else f"/lab/{image}.cpio",
            "cmdline": f"console=hvc0 quiet {args}",
            **{key: self._in_dom0(key, value) for key, value in settings.items()},
        }

    def copy_of(self, path: Path) -> str:
        """Returns the name in dom0 of this guest's copy of a file.

        It is a hash, so xl's disk syntax cannot misread it.
        """
        return f"{OWN_FILES}/" + hashlib.sha256(os.fsencode(f"{self.name}/{path.absolute()}")).hexdigest()[:16]

    def _in_dom0(self, key: str, value: Setting) -> Setting:
        """The value, with each file of this machine replaced by the name of its copy."""
        if isinstance(value, Path):
            self._files[self.copy_of(value)] = value
            return self.copy_of(value)
        if key == "disk" and isinstance(value, list | tuple):
            return [
                f"{self._in_dom0(key, disk)},raw,xvd{string.ascii_lowercase[n]},rw" if isinstance(disk, Path) else disk
                for n, disk in enumerate(value)
            ]
        return value

    def __enter__(self) -> Self:
        created = self.create()
        if created.status:
            raise LabError(f"xl create failed:\n{printable(created.output)}")
        try:
            self.wait_until_ready()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        # A host that has gone down must not hide the error that it caused.
        with contextlib.suppress(*[LabError] if error else []):
            self.destroy()

    def config(self) -> str:
        """Returns the text of the guest's xl config."""
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.settings.items())

    def create(self, options: str = "") -> Result:
        """Runs 'xl create' with these options, and does not wait for the boot. Each disk starts as a fresh copy."""
        self.host.add(self._files)
        path, name = shlex.quote(f"/lab/{self.name}.cfg"), shlex.quote(self.name)
        # The host may have had an earlier guest of this name.
        stem = shlex.quote(f"{GUEST_CONSOLES}/guest-{self.name}")
        result = self.host.attempt(
            f"printf %s {shlex.quote(self.config())} >{path}\n"
            f'for log in {stem}.log {stem}--incoming.log; do [ ! -e "$log" ] || : >"$log"; done\n'
            f"xl create -q {options} {path} && xl domid {name}"
        )
        if result.status:
            return result
        output, _, domid = result.output.rstrip("\n").rpartition("\n")
        self.domid, self._core_symbols = int(domid), {}
        return Result(0, output)

    def find(self) -> bool:
        """Looks up the guest's id, which changes with every reboot, restore and migration.

        False means that it is gone.
        """
        found = self.host.attempt(f"xl domid {shlex.quote(self.name)}")
        if not found.status:
            self.domid = int(found.output)
            self._core_symbols = {}
        return not found.status

    def xl(self, command: str, arguments: str = "") -> str:
        """The output of 'xl COMMAND NAME ARGUMENTS'."""
        return self.host.run(f"xl {command} {shlex.quote(self.name)} {arguments}")

    def destroy(self) -> None:
        """Does nothing if the guest is gone already, and raises LabError if it is still there afterwards."""
        result = self.host.attempt(f"xl destroy {shlex.quote(self.name)}")
        if result.status and self.find():
            raise LabError(f"cannot destroy {self.name}:\n{printable(result.output)}")

    def console(self) -> str:
        """Returns the last 150 lines that the guest has printed, over all its boots."""
        stem = shlex.quote(f"{GUEST_CONSOLES}/guest-{self.name}")
        return printable(self.host.attempt(f"cat {stem}.log {stem}--incoming.log 2>/dev/null | tail -n 150", 60).output)

    def _ask(self, word: str, line: str, timeout: float, activity: str = "") -> str:
        try:
            if answer := self.host.ask_guest(self.domid, word, line, timeout, activity):
                return answer[answer.index(word) :]
            problem = f"the guest went away; Xen's console ends:\n{self.host.console()[-2000:]}"
        except LabError as error:
            problem = str(error)
        self.host.check_alive()
        raise LabError(f"{problem}\nThe console of {self.name} ends:\n{self.console()}")

    def wait_until_gone(self) -> None:
        """Returns when the present domain has ended."""
        self.host.run(f"while xenstore-exists /local/domain/{self.domid}; do usleep 100000; done")

    def wait_for_next_boot(self) -> None:
        """Returns when the present domain has ended, and the one that xl starts in its place has booted."""
        self.wait_until_gone()
        # xl stores a new domain's config as its last step, so that file shows that the domain is complete.
        self.host.run(
            f"until id=$(xl domid {shlex.quote(self.name)} 2>/dev/null) &&"
            " [ -e /var/lib/xen/userdata-d.$id.*.libxl-json ]; do usleep 200000; done"
        )
        self.find()
        self.wait_until_ready()

    def layers(self) -> dict[str, Any]:
        """Returns what 'xenveil status --json' says of the guest's layers."""
        report = json.loads(self.host.run(f"xenveil status --json -- {shlex.quote(self.name)}"))
        layers: dict[str, Any] = report["domains"][0]["layers"]
        return layers


class HvmGuest(Guest):
    """An HVM guest, which needs a host with hvm=True. With boot="c" it starts from its own disk."""

    def __init__(self, host: Host, name: str, image: str = "xenveil", args: str = "", **settings: Setting):
        defaults: dict[str, Setting] = {"type": "hvm", "vga": "none", "vnc": 0}
        super().__init__(host, name, image, args, **(defaults | settings))
        if "boot" in settings:
            for key in "kernel", "ramdisk", "cmdline":
                del self.settings[key]
