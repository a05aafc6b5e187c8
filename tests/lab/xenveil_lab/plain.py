# SPDX-License-Identifier: MIT
"""A guest on QEMU alone, without Xen: the quick way to boot a kernel."""

import os
import select
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from .agent import Agent
from .common import EMULATED_QEMU, TOOL_PATH, LabError, printable
from .host import die_with_parent


class PlainGuest(Agent):
    """A context manager. QEMU boots a bzImage through its decompressor, and an ELF file through its PVH entry."""

    def __init__(self, kernel: Path, initrd: Path, args: str = "", memory: int = 256, options: Sequence[str] = ()):
        """The options are QEMU's, and override those here."""
        self.name = kernel.name
        self._console = bytearray()
        self._command = [
            *f"{EMULATED_QEMU} -cpu qemu64,+rdrand -m {memory} -display none -monitor none -nic none".split(),
            *("-no-reboot", "-serial", "stdio", "-kernel", str(kernel), "-initrd", str(initrd)),
            *("-append", f"console=ttyS0 quiet panic=-1 {args}"),
            *options,
        ]

    def __enter__(self) -> Self:
        self._qemu = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={**os.environ, "PATH": TOOL_PATH},
            preexec_fn=die_with_parent,
        )
        try:
            self.wait_until_ready()
        except LabError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._qemu:
            self._qemu.kill()

    def _ask(self, word: str, line: str, timeout: float, activity: str = "") -> str:
        assert self._qemu.stdin and self._qemu.stdout
        start, deadline = len(self._console), time.monotonic() + timeout
        if line:
            self._qemu.stdin.write(f"{line}\n".encode())
        while select.select([self._qemu.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (piece := self._qemu.stdout.read(65536)):
                break
            self._console += piece
            if b"\n" in piece and (at := self._console.find(word.encode(), start)) >= 0 and b"\n" in self._console[at:]:
                return self._console[at : self._console.index(b"\n", at)].decode(errors="replace")
        ending = printable(self._console[-6000:].decode(errors="replace"))
        raise LabError(f"{self.name} stopped, or did not answer within {timeout:.0f} s. Its console ends:\n{ending}")
