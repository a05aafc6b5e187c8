# SPDX-License-Identifier: MIT
"""Runs xl."""

import os
import subprocess

from .. import XenveilError


def _call(
    arguments: tuple[object, ...], output: int | None, errors: int | None, timeout: float | None
) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PATH": f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/bin"}
    return subprocess.run(
        ["xl", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=errors,
        env=environment,
        errors="replace",
        timeout=timeout,
    )


def run(*arguments: object) -> None:
    if _call(arguments, None, None, None).returncode:
        raise XenveilError(f"'xl {arguments[0]}' failed, and has said why")


def output(*arguments: object, timeout: float | None = None) -> str:
    done = _call(arguments, subprocess.PIPE, subprocess.PIPE, timeout)
    if done.returncode:
        raise XenveilError(f"'xl {arguments[0]}' failed: {' | '.join(done.stderr.splitlines()[:5])}")
    return done.stdout


def attempt(*arguments: object, timeout: float | None = None) -> str:
    """Runs xl and returns its output, whether or not it succeeded."""
    return _call(arguments, subprocess.PIPE, subprocess.STDOUT, timeout).stdout
