# SPDX-License-Identifier: MIT
"""Runs xl."""

import os
import subprocess

from .. import XenveilError


def _call(arguments: tuple[object, ...], output: int | None, timeout: float | None) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PATH": f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/bin"}
    return subprocess.run(
        ["xl", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT if output else None,
        env=environment,
        errors="replace",
        timeout=timeout,
    )


def run(*arguments: object) -> None:
    if _call(arguments, None, None).returncode:
        raise XenveilError(f"'xl {arguments[0]}' failed, and has said why")


def attempt(*arguments: object, timeout: float | None = None) -> str:
    """Runs xl and returns its output, whether or not it succeeded."""
    return _call(arguments, subprocess.PIPE, timeout).stdout
