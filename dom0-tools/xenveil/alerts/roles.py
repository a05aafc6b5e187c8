# SPDX-License-Identifier: MIT
"""The watcher and the self-test each run at most once on a host, and other commands can tell whether they do."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from .. import XenveilError

WATCHER, SELFTEST = Path("/run/xenveil-watch.lock"), Path("/run/xenveil-selftest.lock")
SELFTEST_PREFIX = "xenveil-selftest-"


def claim(role: Path, complaint: str) -> BinaryIO:
    """This process has the role for as long as the result stays open."""
    lock = os.fdopen(os.open(role, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        raise XenveilError(complaint) from None
    return lock


def is_taken(role: Path) -> bool:
    try:
        with role.open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def is_selftest_guest(name: str) -> bool:
    """The name alone would not do, as a save file can choose it."""
    return name.startswith(SELFTEST_PREFIX) and is_taken(SELFTEST)
