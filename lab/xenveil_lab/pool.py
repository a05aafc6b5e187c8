# SPDX-License-Identifier: MIT
"""Hosts that outlive a test, for the next test that asks for the same machine."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from . import consoles
from .common import LabError
from .dom0_disk import MIB, size_of
from .guest import OWN_FILES
from .host import GUEST_CONSOLES, Host
from .machine import Machine

# Copying more than this into a running dom0 takes longer than booting a new host that has it on its disk.
MAX_LATE_BYTES = 96 * MIB
# An idle host can hold as much of this machine's memory as it emulates, so few are kept.
MAX_IDLE_HOSTS = 3


class HostPool:
    def __init__(self) -> None:
        self._idle: list[Host] = []

    @contextlib.contextmanager
    def lend(self, machine: Machine, files: Mapping[str, Path]) -> Iterator[Host]:
        """Lends a host that has these files and no guests. Other changes that earlier tests made to its dom0 remain."""
        with contextlib.ExitStack() as on_error:
            host = self._take(machine, files)
            if host:
                on_error.push(host)
                consoles.opened(host)
                host.add(host.lacking(files))
            else:
                host = on_error.enter_context(Host(machine, files))
            yield host
            host.destroy_guests()
            host.run(f"rm -rf {OWN_FILES} {GUEST_CONSOLES}/*")
            on_error.pop_all()
            self._keep(host)

    def _take(self, machine: Machine, files: Mapping[str, Path]) -> Host | None:
        host = next((host for host in self._idle if host.machine == machine), None)
        if host:
            self._idle.remove(host)
            with contextlib.suppress(LabError):
                host.check_alive()
                if sum(map(size_of, host.lacking(files).values())) <= MAX_LATE_BYTES:
                    return host
            host.__exit__()
        return None

    def _keep(self, host: Host) -> None:
        consoles.closing(host)
        host.pause()
        self._idle.append(host)
        if len(self._idle) > MAX_IDLE_HOSTS:
            self._idle.pop(0).__exit__()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().__exit__()
