# SPDX-License-Identifier: MIT
"""Keeps the tests' costly inputs between runs, by the content of all that they are made from."""

import contextlib
import fcntl
import hashlib
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from . import CACHE

FOLDER = CACHE / "test-inputs"
UNUSED_SECONDS = 7 * 24 * 3600


def cached(inputs: Iterable[bytes | str | Path], make: Callable[[Path], object]) -> Path:
    """A folder that make() has filled, now or for the same inputs before. Tests must not change what is in it."""
    digest = hashlib.sha256()
    for each in inputs:
        data = each.read_bytes() if isinstance(each, Path) else each.encode() if isinstance(each, str) else each
        digest.update(hashlib.sha256(data).digest())
    folder = FOLDER / digest.hexdigest()[:32]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".done").exists():
            _remove_unused()
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".done").touch()
    return folder


def _remove_unused() -> None:
    """Opening a lock for writing renews its time, so that time tells when its folder was last used."""
    for lock in FOLDER.glob("*.lock"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - lock.stat().st_mtime > UNUSED_SECONDS:
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                lock.unlink()
