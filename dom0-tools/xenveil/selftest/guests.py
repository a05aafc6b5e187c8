# SPDX-License-Identifier: MIT
"""Starts a guest that answers the self-test's questions, and leaves nothing of it behind."""

import contextlib
import os
import pkgutil
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from .. import XenveilError, files, outputs
from ..alerts.roles import SELFTEST_PREFIX
from ..config.conversion import MODULES_IMAGE
from ..config.protection import Protection
from ..config.xl_syntax import string
from ..ramdisk.initramfs import Initramfs
from ..xen import domains, history, policy, xl
from ..xen.console_ring import ConsoleRing
from ..xen.xenstore import store

MEMORY_MB = 320
POLL_SECONDS = 0.25
LOGS = Path("/var/log/xen")
ADDRESS = re.compile(r"(0x)?[0-9a-f]{8,}")


def write_ramdisk(boot_files: Path, target: Path) -> None:
    """The kernel's own initrd has busybox and the drivers, and Linux unpacks our init on top of it."""
    image = Initramfs([])
    image.file("/selftest", pkgutil.get_data(__package__, "init") or b"", 0o755)
    outputs.write_secret(target, [files.read_trusted(boot_files / "initrd"), *image.pack()])


class Throwaway:
    def __init__(self, role: str, protection: Protection, boot_files: Path, scratch: Path, timeout: int):
        self.name, self._scratch, self._timeout, self._asked = f"{SELFTEST_PREFIX}{role}", scratch, timeout, 0
        keys = {
            "name": self.name,
            "type": "pvh",
            "kernel": str(boot_files / "vmlinuz"),
            "ramdisk": str(scratch / "initrd"),
            "cmdline": " ".join(["console=hvc0 quiet rdinit=/selftest", *protection.parameters()]),
            "kaslr": protection.kaslr,
            "on_crash": "preserve",
            "on_poweroff": "preserve",
        }
        disk = string(f"vdev=xvdz,format=raw,access=ro,target={boot_files / MODULES_IMAGE}")
        lines = [f"{key} = {string(value)}" for key, value in keys.items()]
        lines += [f"khide = {protection.khide}", f"integrity = {protection.integrity}"]
        self._config = "\n".join([*lines, f"memory = {MEMORY_MB}", f"disk = [{disk}]\n"])

    def _xl(self, *arguments: object) -> None:
        # A control is unprotected on purpose, which the host's policy may forbid.
        os.environ[policy.VARIABLE] = os.devnull
        try:
            xl.output(*arguments, timeout=self._timeout)
        except subprocess.TimeoutExpired:
            raise XenveilError(f"'xl {arguments[0]}' took over {self._timeout} s; raise --timeout") from None

    def _answer(self) -> list[str]:
        guest, deadline = domains.find(self.name), time.monotonic() + self._timeout
        with contextlib.closing(ConsoleRing(guest)) as console:
            while not (ending := guest.ending()) and time.monotonic() < deadline:
                for line in console.lines():
                    if found := re.fullmatch(rf"answer {self._asked} (.*)\.", line):
                        return found[1].split()
                time.sleep(POLL_SECONDS)
            last_words = ADDRESS.sub(
                "ADDRESS", " | ".join(each for each in console.lines()[-3:] if "Code:" not in each)
            )
        fault = f"has {ending}" if ending else f"has not answered in {self._timeout} s"
        raise XenveilError(f"{self.name} {fault}; its console ends with {last_words!r}")

    def ask(self, question: str) -> list[str]:
        self._asked += 1
        terminal = store().read(f"/local/domain/{domains.find(self.name).id}/console/tty") or ""
        if not re.fullmatch(r"/dev/pts/[0-9]+", terminal):
            raise XenveilError(f"{self.name} has no console; start xenconsoled")
        with os.fdopen(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), "w") as console:
            print(self._asked, question, file=console, flush=True)
            return self._answer()

    def save_and_restore(self) -> None:
        saved = self._scratch / "saved"
        self._xl("save", self.name, saved)
        self._xl("restore", "-e", saved)
        saved.unlink()

    @contextlib.contextmanager
    def running(self) -> Iterator[float]:
        """Yields the seconds that the guest's kernel took to boot."""
        if domains.named(self.name):
            raise XenveilError(f"{self.name} is left from an earlier run; 'xl destroy' it")
        (self._scratch / "guest.cfg").write_text(self._config)
        try:
            self._xl("create", "-q", "-e", "-f", self._scratch / "guest.cfg")
            yield int(self._answer()[0]) / 100
        finally:
            xl.attempt("destroy", self.name)
            logs = *LOGS.glob(f"xl-{self.name}.log*"), LOGS / f"console/guest-{self.name}.log"
            for path in *logs, history.FOLDER / f"{self.name}.jsonl":
                path.unlink(missing_ok=True)
