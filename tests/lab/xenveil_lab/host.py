# SPDX-License-Identifier: MIT
"""A running Xen host, and the commands that go to its dom0."""

import contextlib
import ctypes
import os
import re
import secrets
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import tty
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from . import dom0_disk
from .common import TOOL_PATH, LabError, printable, progress
from .dom0_disk import MAILBOX_SIZE, MAILBOX_START, MIB
from .machine import Machine

BOOT_TIMEOUT = 600
COMMAND_TIMEOUT = 600
PROGRESS_INTERVAL = 30
PR_SET_PDEATHSIG = 1

Sink = Callable[[bytes], object]


class LabTimeoutError(LabError):
    pass


@dataclass(frozen=True)
class Result:
    status: int
    output: str


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class Host:
    """A context manager: the emulator and its scratch folder last as long as the block.

    Timeouts are in wall-clock seconds, as time inside an emulator has a pace of its own.
    """

    def __init__(self, machine: Machine, files: Mapping[str, Path] | None = None, timeout: float = BOOT_TIMEOUT):
        self.machine = machine
        self._files = files or {}
        self._boot_timeout = timeout
        self._cleanup = contextlib.ExitStack()
        self._unread = b""
        self._keyboards: list[int] = []

    def __enter__(self) -> Self:
        self.machine.check()
        with contextlib.ExitStack() as cleanup:
            self.scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="xenveil-lab.")))
            self._start(cleanup)
            self._read_until(b"lab-ready", self._boot_timeout, lambda _: None, "booting")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start(self, cleanup: contextlib.ExitStack) -> None:
        progress(f"booting the {self.machine.host} host (about {self.machine.boot_estimate} s)")
        self.control, far_end = os.openpty()
        cleanup.callback(os.close, self.control)
        cleanup.callback(os.close, far_end)
        tty.setraw(far_end)
        dom0_disk.create(self.scratch / "dom0.img", self.machine.stock, self.machine.hvm, self._files)
        self._mailbox = cleanup.enter_context((self.scratch / "dom0.img").open("r+b", buffering=0))
        program, *arguments = self.machine.prepare(self.scratch, os.ttyname(far_end))
        found = shutil.which(program, path=TOOL_PATH)
        if not found:
            raise LabError(f"{program} is not installed: run 'make' first")
        (self.scratch / "console.log").touch()
        with (self.scratch / "emulator.log").open("wb") as log:
            self._emulator = subprocess.Popen(
                [found, *arguments],
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        cleanup.callback(self._emulator.wait)
        cleanup.callback(self._emulator.kill)

    def console(self) -> str:
        """What Xen and dom0's kernel have printed."""
        return printable((self.scratch / "console.log").read_bytes().decode(errors="replace"))

    def _with_console(self, message: str) -> str:
        return "\n".join([f"{message}; Xen's console ends:", *self.console().splitlines()[-40:]])

    def check_alive(self) -> None:
        if self._emulator.poll() is not None:
            log = printable((self.scratch / "emulator.log").read_text(errors="replace"))[-1000:]
            raise LabError(self._with_console(f"the emulator stopped: {log}"))
        if re.search(r"Reboot disabled|Manual reset required|Hardware Dom0 (crashed|halted)", self.console()[-4096:]):
            raise LabError(self._with_console("the host went down"))

    def _read_until(self, token: bytes, timeout: float, sink: Sink, activity: str = "") -> bytes:
        """Passes on all that comes before the token, and returns the rest of its line."""
        start = reported = time.monotonic()
        while True:
            before, found, after = self._unread.partition(token)
            # Hold back what may turn out to be the start of the token.
            held = 0 if found else max(n for n in range(len(token)) if before.endswith(token[:n]))
            sink(before[: len(before) - held])
            self._unread = self._unread[len(before) - held :]
            if b"\n" in after:
                line, self._unread = after.split(b"\n", 1)
                return line
            now = time.monotonic()
            if now - start > timeout:
                raise LabTimeoutError(self._with_console(f"dom0 did not finish within {timeout:.0f} s"))
            if activity and now - reported > PROGRESS_INTERVAL:
                progress(f"{activity}: {now - start:.0f} s so far")
                reported = now
            self._wait_for_output()

    def _wait_for_output(self) -> None:
        ready = select.select([self.control, *self._keyboards], [], [], 0.5)[0]
        for fd in ready:
            if fd == self.control:
                self._unread += os.read(fd, 65536)
            elif typed := os.read(fd, 8):
                os.write(self.control, typed)
            else:
                self._keyboards.clear()
                os.write(self.control, b"\nexit\n")
        if not ready:
            self.check_alive()

    def _ring(self, bell: str, script: str) -> bytes:
        token, body = f"@{secrets.token_hex(8)}".encode(), os.fsencode(script)
        if len(body) > MIB - 64:
            raise LabError("a command may have 1 MiB at most: add it as a file")
        os.pwrite(self._mailbox.fileno(), b"%s %d\n%s" % (token, len(body), body), MAILBOX_START)
        os.write(self.control, f"{bell}\n".encode())
        return token

    def stream(self, script: str, sink: Sink, timeout: float = COMMAND_TIMEOUT, activity: str = "") -> int:
        """Runs a script with sh in /lab, and returns its status. It is stopped when it takes too long."""
        token = self._ring("run", script)
        try:
            return int(self._read_until(token, timeout, sink, activity))
        except LabTimeoutError:
            os.write(self.control, b"stop\n")
            with contextlib.suppress(LabError):
                self._read_until(token, 20, sink)
            raise

    def attempt(self, script: str, timeout: float = COMMAND_TIMEOUT, activity: str = "") -> Result:
        output = bytearray()
        status = self.stream(script, output.extend, timeout, activity)
        return Result(status, output.decode(errors="replace"))

    def run(self, script: str, timeout: float = COMMAND_TIMEOUT, activity: str = "") -> str:
        """The output of a script, all of whose commands must succeed."""
        result = self.attempt(f"set -e\n{script}", timeout, activity)
        if result.status:
            raise LabError(f"in dom0, {script!r} exited with {result.status}:\n{printable(result.output)}")
        return result.output

    def shell(self, keyboard: int, sink: Sink, timeout: float) -> int:
        token = self._ring("shell", "PS1='dom0:\\w# ' exec sh -i")
        # What is typed before the prompt would be taken for a bell, or thrown away.
        deadline = time.monotonic() + COMMAND_TIMEOUT
        while b"# " not in self._unread and time.monotonic() < deadline:
            self._wait_for_output()
        self._keyboards.append(keyboard)
        try:
            return int(self._read_until(token, timeout, sink))
        except (LabTimeoutError, SystemExit):
            # Get the line back, so that the disk can still be synced.
            self._keyboards.clear()
            os.write(self.control, b"\x03\nexit\n")
            with contextlib.suppress(LabError):
                self._read_until(token, 20, sink)
            raise
        finally:
            self._keyboards.clear()

    def put(self, name: str, data: bytes, timeout: float = COMMAND_TIMEOUT) -> None:
        self._check_size(name, len(data))
        os.pwrite(self._mailbox.fileno(), data, MAILBOX_START + MIB)
        blocks = -(-len(data) // 4096)
        quoted = shlex.quote(name)
        self.run(
            f"dd if=/dev/lab-mailbox bs=4k skip={MIB // 4096} count={blocks} >{quoted} 2>/dev/null\n"
            f"truncate -s {len(data)} {quoted}",
            timeout,
        )

    def get(self, name: str, target: Path) -> None:
        """Copies a file out of dom0. The target appears only when it is whole."""
        quoted = shlex.quote(name)
        found = self.attempt(f"test -f {quoted} && stat -L -c %s -- {quoted}")
        if found.status:
            raise LabError(f"dom0 has no file {name!r}: have the script leave it in /lab")
        size = int(found.output)
        self._check_size(name, size)
        self.run(f"dd of=/dev/lab-mailbox bs=1M seek=1 conv=fsync <{quoted} 2>/dev/null", 3600, f"fetching {name!r}")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".xenveil-lab.") as folder:
            partial = Path(folder) / "file"
            # It may be a saved guest.
            partial.touch(0o600)
            with partial.open("wb") as out:
                for done in range(0, size, MIB):
                    out.write(os.pread(self._mailbox.fileno(), min(MIB, size - done), MAILBOX_START + MIB + done))
            partial.replace(target)

    @staticmethod
    def _check_size(name: str, size: int) -> None:
        if size > MAILBOX_SIZE - MIB:
            raise LabError(f"{name!r} is over the limit of {MAILBOX_SIZE // MIB - 1} MiB: use --disk")
