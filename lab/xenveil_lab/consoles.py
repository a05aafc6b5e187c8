# SPDX-License-Identifier: MIT
"""Keeps track of running machines, so that their consoles can be saved when a test fails."""

from typing import Protocol


class Source(Protocol):
    def consoles(self) -> dict[str, str]:
        """The text of each console, by a name for its file."""


# Only the pytest plugin sets this. Asking a dom0 that hangs takes minutes, which nobody else should wait for.
wanted = False
_running: list[Source] = []
_left_by_errors: list[dict[str, str]] = []


def opened(source: Source) -> None:
    _running.append(source)


def closing(source: Source, error: object = None) -> None:
    """Stops tracking a machine.

    If an error has ended it, its consoles are read now, as pytest hears of that too late.
    """
    if source in _running:
        _running.remove(source)
        if wanted and error not in (None, KeyboardInterrupt, SystemExit):
            _left_by_errors.append(source.consoles())


def collect() -> list[dict[str, str]]:
    """Returns the consoles of the machines that still run, and of those that an error has ended since forget()."""
    return [*_left_by_errors, *(source.consoles() for source in _running)]


def forget() -> None:
    _left_by_errors.clear()
