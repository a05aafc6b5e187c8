# SPDX-License-Identifier: MIT
"""A running Xen host, and the commands that go to its dom0."""

import contextlib
import os
import re
import secrets
import select
import shlex
import shutil
import signal
import subprocess
import tarfile
import tempfile
import time
import tty
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from . import consoles, dom0_disk
from .common import (
    COMMAND_TIMEOUT,
    INSTALL_HINT,
    TOOL_PATH,
    LabError,
    Result,
    die_with_parent,
    encode_command,
    printable,
    progress,
)
from .dom0_disk import MAILBOX_SIZE, MAILBOX_START, MIB
from .machine import Machine

BOOT_TIMEOUT = 600
PROGRESS_INTERVAL = 30
GUEST_CONSOLES = "/var/log/xen/console"
# A request to dom0's agent has the first MiB of the mailbox, and a file on its way in or out has the rest.
PARCEL_START, PARCEL_SIZE = MAILBOX_START + MIB, MAILBOX_SIZE - MIB

Sink = Callable[[bytes], object]


class LabTimeoutError(LabError):
    pass


def _version_of(path: Path) -> list[tuple[Path, int, int]]:
    found = ((each, each.stat()) for each in (path, *path.rglob("*")) if each.exists())
    return [(each, status.st_size, status.st_mtime_ns) for each, status in found]


class Host:
    """A context manager: the emulator and its scratch folder last as long as the block.

    Timeouts are in wall-clock seconds, as time inside an emulator has a pace of its own.
    """

    def __init__(self, machine: Machine, files: Mapping[str, Path] | None = None, timeout: float = BOOT_TIMEOUT):
        self.machine = machine
        self._files = {name: Path(path) for name, path in (files or {}).items()}
        self._versions = {name: _version_of(path) for name, path in self._files.items()}
        self._boot_timeout = timeout
        self._cleanup = contextlib.ExitStack()
        self._unread = b""
        self._answers = self._needs_nudges = False
        self._keyboards: list[int] = []

    def __enter__(self) -> Self:
        self.machine.check()
        with contextlib.ExitStack() as cleanup:
            self.scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="xenveil-lab.")))
            self._start(cleanup)
            self._read_until(b"lab-ready", self._boot_timeout, lambda _: None, "booting")
            self._answers = True
            if self.machine.devices:
                # With the IOMMU, an idle Xen has been seen to sleep through its timers until another interrupt came.
                # So a silent host gets carriage returns, which dom0's terminal drops.
                self.run("stty -F /dev/ttyS1 igncr")
                self._needs_nudges = True
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        with self._cleanup:
            consoles.closing(self, error)
            if self.machine.disk and self._answers:
                with contextlib.suppress(LabError):
                    self.run("sync", 120)

    def _start(self, cleanup: contextlib.ExitStack) -> None:
        progress(f"booting the {self.machine.host} host (about {self.machine.boot_estimate} s)")
        self.control, far_end = os.openpty()
        cleanup.callback(os.close, self.control)
        cleanup.callback(os.close, far_end)
        tty.setraw(far_end)
        hvm = self.machine.hvm or bool(self.machine.devices)
        dom0_disk.create(self.scratch / "dom0.img", self.machine.stock, hvm, self._files)
        self._mailbox = cleanup.enter_context((self.scratch / "dom0.img").open("r+b", buffering=0))
        program, *arguments = self.machine.prepare(self.scratch, os.ttyname(far_end))
        found = shutil.which(program, path=TOOL_PATH)
        if not found:
            raise LabError(f"{program} is not installed: {INSTALL_HINT}")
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
        consoles.opened(self)
        cleanup.push(lambda error, *_: consoles.closing(self, error))

    def pause(self) -> None:
        """Stops Bochs until the next command, as it keeps a core busy even when idle.

        QEMU needs no pause, and would not survive one: its clocks follow this machine's.
        """
        if self.machine.host == "intel":
            self._emulator.send_signal(signal.SIGSTOP)

    def console(self) -> str:
        """What Xen and dom0's kernel have printed."""
        return printable((self.scratch / "console.log").read_bytes().decode(errors="replace"))

    def consoles(self) -> dict[str, str]:
        """Xen's console, and as far as dom0 still answers, the last 64 KiB of the 20 newest guests' consoles."""
        found = {"xen": self.console()}
        with contextlib.suppress(LabError):
            script = f'cd {GUEST_CONSOLES}; ls -t | head -n 20 | while read -r f; do printf "\\0%s\\0" "$f";'
            script += ' tail -c 65536 "$f" | tr -d "\\0"; done'
            parts = self.attempt(script, 120).output.split("\0")[1:] if self._answers else []
            for name, text in zip(parts[::2], parts[1::2], strict=True):
                found[name.removesuffix(".log")] = printable(text)
        return found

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
            if self._needs_nudges:
                os.write(self.control, b"\r")

    def _ring(self, bell: str, script: str) -> bytes:
        token, body = f"@{secrets.token_hex(8)}".encode(), encode_command(script)
        self._emulator.send_signal(signal.SIGCONT)
        os.pwrite(self._mailbox.fileno(), b"%s %d\n%s" % (token, len(body), body), MAILBOX_START)
        os.write(self.control, f"{bell}\n".encode())
        return token

    def _request(self, bell: str, request: str, sink: Sink, timeout: float, activity: str) -> int:
        token = self._ring(bell, request)
        try:
            status = int(self._read_until(token, timeout, sink, activity))
        except BaseException:
            # The script is stopped even if pytest interrupts the test, or the next command would get its output.
            os.write(self.control, b"stop\n")
            self._answers = False
            with contextlib.suppress(LabError):
                self._read_until(token, 20, lambda _: None)
                self._answers = True
            raise
        self._answers = True
        return status

    def stream(self, script: str, sink: Sink, timeout: float = COMMAND_TIMEOUT, activity: str = "") -> int:
        """Runs a script with sh in /lab, and returns its status. It is stopped when it takes too long."""
        return self._request("run", script, sink, timeout, activity)

    def attempt(self, script: str, timeout: float = COMMAND_TIMEOUT, activity: str = "") -> Result:
        """Runs a script with sh in /lab, whatever its status. An activity is named in reports of progress."""
        output = bytearray()
        status = self.stream(script, output.extend, timeout, activity)
        return Result(status, output.decode(errors="replace"))

    def ask_guest(self, domid: int, word: str, line: str, timeout: float, activity: str = "") -> str | None:
        """Types a line on a guest's console, and returns the next line that has the word. None if the guest goes."""
        output = bytearray()
        status = self._request("ask", f"{domid}\t{word}\t{line}", output.extend, timeout, activity)
        return None if status else output.decode(errors="replace")

    def run(self, script: str, timeout: float = COMMAND_TIMEOUT, activity: str = "") -> str:
        """The output of a script. LabError is raised if any of its commands fails."""
        result = self.attempt(f"set -e\n{script}", timeout, activity)
        if result.status:
            raise LabError(f"in dom0, {script!r} exited with {result.status}:\n{printable(result.output)}")
        return result.output

    def destroy_guests(self) -> None:
        """Destroys every guest, and returns when Xen has freed all of them."""
        # An xl that watches a guest may be restarting it just now, and ends only when the guest is gone for good.
        self.run(
            "until [ $(xl list | wc -l) = 2 ] && ! ps | grep -qE '[ /]xl (create|restore|migrate-receive)'; do\n"
            'for id in $(xenstore-list /local/domain); do [ "$id" = 0 ] || xl destroy "$id" || true; done\n'
            "usleep 100000; done",
            120,
        )

    def shell(self, keyboard: int, sink: Sink, timeout: float) -> int:
        token = self._ring("shell", "PS1='dom0:\\w# ' exec sh -i")
        # dom0's agent would take input that comes before the prompt for a request, or discard it.
        deadline = time.monotonic() + COMMAND_TIMEOUT
        while b"# " not in self._unread and time.monotonic() < deadline:
            self._wait_for_output()
        self._keyboards.append(keyboard)
        try:
            return int(self._read_until(token, timeout, sink))
        except (LabTimeoutError, SystemExit):
            # The shell must give the serial line back to the agent, so that the disk can still be synced.
            self._keyboards.clear()
            os.write(self.control, b"\x03\nexit\n")
            with contextlib.suppress(LabError):
                self._read_until(token, 20, sink)
            raise
        finally:
            self._keyboards.clear()

    def put(self, name: str, data: bytes, timeout: float = COMMAND_TIMEOUT) -> None:
        """Writes a file in dom0. A relative name counts from /lab."""
        self._check_size(name, len(data))
        os.pwrite(self._mailbox.fileno(), data, PARCEL_START)
        self._versions.pop(str(Path("/lab", name)), None)
        self.run(f"{self._read_parcel(len(data))} >{shlex.quote(name)}", timeout)

    def add(self, files: Mapping[str, Path], timeout: float = 3600) -> None:
        """Copies files and folders of this machine into dom0, by their absolute names there."""
        if not files:
            return
        paths = {name: Path(path) for name, path in files.items()}
        try:
            self._check_size(", ".join(paths), sum(dom0_disk.size_of(path) + MIB for path in paths.values()))
            self._mailbox.seek(PARCEL_START)
            with tarfile.open(fileobj=self._mailbox, mode="w|", dereference=True) as archive:
                for name, path in paths.items():
                    archive.add(path, name)
        except OSError as error:
            raise LabError(f"cannot add {error.filename!r}: {error.strerror}") from None
        self.run(f"{self._read_parcel(self._mailbox.tell() - PARCEL_START)} | tar -xo -C /", timeout, "adding files")
        self._versions |= {name: _version_of(path) for name, path in paths.items()}

    def lacking(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """Returns those of the files that dom0 was never given, or that have changed since."""
        return {name: path for name, path in files.items() if self._versions.get(name) != _version_of(Path(path))}

    @staticmethod
    def _read_parcel(size: int) -> str:
        return f"dd if=/dev/lab-mailbox bs=1M skip=1 count={size} iflag=count_bytes status=none"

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
            # The file may be a saved guest, which holds secrets.
            partial.touch(0o600)
            with partial.open("wb") as out:
                for done in range(0, size, MIB):
                    out.write(os.pread(self._mailbox.fileno(), min(MIB, size - done), PARCEL_START + done))
            partial.replace(target)

    @staticmethod
    def _check_size(name: str, size: int) -> None:
        if size > PARCEL_SIZE:
            raise LabError(f"{name!r} is over the limit of {PARCEL_SIZE // MIB} MiB: use --disk, or a Machine's disk")
