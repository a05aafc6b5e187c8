# SPDX-License-Identifier: MIT
"""Reads files up to a limit, and remembers them so that no output replaces one."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from . import XenveilError

STEP = 1 << 20

# The device and inode of each file that this command has read, under whatever name.
_inputs: set[tuple[int, int]] = set()


def _remember(stream: BinaryIO) -> os.stat_result:
    facts = os.fstat(stream.fileno())
    _inputs.add((facts.st_dev, facts.st_ino))
    return facts


def was_read(path: Path) -> bool:
    """Whether this command has read the file, under any name."""
    return path.exists() and ((facts := path.stat()).st_dev, facts.st_ino) in _inputs


def read_stream(stream: BinaryIO, limit: int, what: str, remedy: str) -> bytearray:
    data, too_large = bytearray(), XenveilError(f"{what} is over the limit of {limit >> 20} MiB; {remedy}")
    if _remember(stream).st_size > limit:
        raise too_large
    while piece := stream.read(STEP):
        data += piece
        if len(data) > limit:
            raise too_large
    return data


def read(path: Path, limit: int, what: str, remedy: str) -> bytearray:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, limit, what, remedy)
    except OSError as error:
        raise XenveilError(f"cannot read {what} {str(path)!r}: {error.strerror}; check the path") from None


def read_or_stdin(name: str, limit: int, what: str, remedy: str) -> bytearray:
    """As on most command lines, "-" stands for standard input."""
    return read_stream(sys.stdin.buffer, limit, what, remedy) if name == "-" else read(Path(name), limit, what, remedy)


def read_trusted(path: Path) -> bytes:
    """Reads a file that is installed on this machine, and so needs no limit on its size."""
    with path.open("rb") as stream:
        _remember(stream)
        return stream.read()
