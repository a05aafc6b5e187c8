# SPDX-License-Identifier: MIT
"""A guest on QEMU alone, without Xen: the quick way to boot a kernel."""

import os
import select
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from . import consoles
from .agent import Agent
from .common import EMULATED_QEMU, INSTALL_HINT, TOOL_PATH, LabError, die_with_parent, printable

PIPE_SIZE = 1 << 16


class PlainGuest(Agent):
    """A context manager. QEMU boots a bzImage through its decompressor, and an ELF file through its PVH entry."""

    def __init__(self, kernel: Path, initrd: Path, args: str = "", memory: int = 256, options: Sequence[str] = ()):
        """args go on the kernel's command line, and options on QEMU's, where they override the defaults."""
        self.name = kernel.name
        self._console = bytearray()
        self._command = [
            *f"{EMULATED_QEMU} -cpu qemu64,+rdrand -m {memory} -display none -monitor none -nic none".split(),
            *("-no-reboot", "-serial", "stdio", "-kernel", str(kernel), "-initrd", str(initrd)),
            *("-append", f"console=ttyS0 quiet panic=-1 {args}"),
            *options,
        ]

    def __enter__(self) -> Self:
        if not shutil.which(self._command[0], path=TOOL_PATH):
            raise LabError(f"{self._command[0]} is not installed: {INSTALL_HINT}")
        self._qemu = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={**os.environ, "PATH": TOOL_PATH},
            preexec_fn=die_with_parent,
        )
        consoles.opened(self)
        try:
            self.wait_until_ready()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        consoles.closing(self, error)
        with self._qemu:
            self._qemu.kill()

    def console(self) -> str:
        """What the guest has printed."""
        assert self._qemu.stdout
        if not self._qemu.stdout.closed and select.select([self._qemu.stdout], [], [], 0)[0]:
            self._console += self._qemu.stdout.read(PIPE_SIZE)
        return printable(self._console.decode(errors="replace"))

    def consoles(self) -> dict[str, str]:
        return {self.name: self.console()}

    def _ask(self, word: str, line: str, timeout: float, activity: str = "") -> str:
        assert self._qemu.stdin and self._qemu.stdout
        start, deadline = len(self._console), time.monotonic() + timeout
        untyped = f"{line}\n".encode() if line else b""
        while (left := deadline - time.monotonic()) > 0:
            readable, writable, _ = select.select([self._qemu.stdout], [self._qemu.stdin] * bool(untyped), [], left)
            if writable and self._qemu.poll() is None:
                untyped = untyped[self._qemu.stdin.write(untyped[: select.PIPE_BUF]) :]
            if not readable:
                continue
            if not (piece := self._qemu.stdout.read(PIPE_SIZE)):
                break
            self._console += piece
            if b"\n" in piece and (at := self._console.find(word.encode(), start)) >= 0 and b"\n" in self._console[at:]:
                return self._console[at : self._console.index(b"\n", at)].decode(errors="replace")
        ending = self.console()[-6000:]
        raise LabError(f"{self.name} stopped, or did not answer within {timeout:.0f} s. Its console ends:\n{ending}")
