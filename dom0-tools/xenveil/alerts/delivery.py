# SPDX-License-Identifier: MIT
"""Takes events to the journal and the hooks, at a pace that no guest can choose."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

from .. import XenveilError, printable
from ..kernel.booted_kernel import BootedKernel, Build
from ..xen import history
from . import KINDS, Event, records

HOOKS = Path("/etc/xenveil/hooks.d")
HOOK_SECONDS = 60
# Editors and dpkg leave files with such names behind.
NO_HOOK = re.compile(r"^\.|~$|\.(dpkg-\w+|bak|orig|disabled)$|^README")
# After an alert, further events of its kind in its guest are summed up for this long.
QUIET_SECONDS = 60
BUSY_SECONDS = 1
ERROR, INFO = 3, 6

# A kernel takes much memory while its symbols are read, so only one is read at a time.
_reading_kernel = threading.Lock()


def log(priority: int, message: str) -> None:
    # systemd sets this variable if the output goes to the journal, which takes such a prefix as the line's priority.
    prefix = f"<{priority}>" if "JOURNAL_STREAM" in os.environ else ""
    os.write(sys.stdout.fileno(), f"{prefix}{printable(message)}\n".encode())


def _function(event: Event) -> str | None:
    boots = [boot for boot in history.by_name(history.FOLDER, event.guest) if event.domid in boot.domids]
    for boot in boots[-1:]:
        for path in boot.kernel_files():
            try:
                with _reading_kernel:
                    kernel = BootedKernel(
                        Build(path, boot.layout.build_id), boot.layout.virtual_offset, boot.layout.seed
                    )
                    place = kernel.place(event.address)
            except XenveilError:
                continue
            return place.function if place else "a module, or generated code"
    return None


def _line(event: Event, function: str | None) -> str:
    domain = "" if event.domid is None else f" (domain {event.domid})"
    when = time.strftime("%F %T", time.localtime(event.time))
    when = f"at {when}" if event.occurrences == 1 else f"{event.occurrences} times since {when}"
    source = f", from {function or 'an unknown function'}" if event.address else ""
    detail = (
        f": {event.detail}"
        if event.detail
        else f"; {records.path_of(event.guest)} has its last words"
        if event.console
        else ""
    )
    return f"{event.guest}{domain}: {KINDS[event.kind][1]} {when}{source}{detail}"


def _run_hook(hook: Path, environment: dict[str, str]) -> str | None:
    """Returns what went wrong."""
    try:
        status = subprocess.run([hook], env=environment, stdin=subprocess.DEVNULL, timeout=HOOK_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return f"was ended after {HOOK_SECONDS} s"
    except OSError as error:
        return f"cannot run ({error.strerror}); it needs 'chmod +x', a first line with #!, and no CRLF or BOM"
    return f"exited with {status}" if status else None


def _alert(event: Event) -> None:
    function = None
    try:
        if event.address and (function := _function(event)):
            records.add_function(event, function)
    except (XenveilError, OSError) as error:
        log(ERROR, f"{event.guest}: {error}")
    finally:
        log(KINDS[event.kind][0], line := _line(event, function))

    facts = {
        "EVENT": event.kind,
        "GUEST": event.guest,
        "DOMID": "" if event.domid is None else event.domid,
        "TIME": event.time,
        "COUNT": event.occurrences,
        "FUNCTION": function or "",
        "MESSAGE": line,
        "RECORD": records.path_of(event.guest),
    }
    environment = {**os.environ, **{f"XENVEIL_{name}": printable(str(value)) for name, value in facts.items()}}
    for hook in sorted(HOOKS.glob("*")):
        if not NO_HOOK.search(hook.name) and not hook.is_dir() and (fault := _run_hook(hook, environment)):
            log(ERROR, f"the hook {hook} {fault}")


class Courier:
    """Each guest's alerts of one kind go out in a thread of their own, so a slow hook holds up no others."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str], Event] = {}
        self._sent: dict[tuple[str, str], tuple[float, threading.Thread]] = {}

    def add(self, event: Event) -> None:
        try:
            records.add(event)
        except (XenveilError, OSError) as error:
            event = event._replace(detail=f"{event.detail} (not recorded: {error})".lstrip())
        if first := self._waiting.get(key := (event.guest, event.kind)):
            event = first._replace(occurrences=first.occurrences + event.occurrences)
        self._waiting[key] = event

    def _send(self, key: tuple[str, str]) -> None:
        thread = threading.Thread(target=_alert, args=[self._waiting.pop(key)])
        self._sent[key] = time.monotonic() + QUIET_SECONDS, thread
        thread.start()

    def send_what_is_due(self) -> float | None:
        """Returns in how many seconds more will be due, or None if nothing waits."""
        now = time.monotonic()
        self._sent = {
            key: (until, thread) for key, (until, thread) in self._sent.items() if until > now or thread.is_alive()
        }
        for key in self._waiting.keys() - self._sent.keys():
            self._send(key)
        return min((max(self._sent[key][0] - now, BUSY_SECONDS) for key in self._waiting), default=None)

    def send_everything(self) -> None:
        for key in list(self._waiting):
            self._send(key)
