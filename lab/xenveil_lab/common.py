# SPDX-License-Identifier: MIT
"""What all parts of the lab share: its errors, and how it runs programs of this machine."""

import ctypes
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent

# mke2fs is in sbin, which ordinary users do not have on their PATH.
TOOL_PATH = f"{os.environ.get('PATH', '')}:/usr/bin:/bin:/usr/sbin:/sbin"
# QEMU 7.2's cmpxchg16b can leave an operand of an earlier instruction in the flags.
EMULATED_QEMU = "qemu-system-x86_64 -global x86_64-cpu.cx16=off"
INSTALL_HINT = "'make packages' in a checkout of xenveil installs what the lab needs"
# The timeout is in wall-clock seconds.
COMMAND_TIMEOUT = 600
# The agents hand a script to sh as one argument, which Linux limits to 128 KiB.
MAX_COMMAND_SIZE = 120 << 10
PR_SET_PDEATHSIG = 1


class LabError(Exception):
    """The lab failed, as opposed to a command that ran in it."""


@dataclass(frozen=True)
class Result:
    """How a script ended, and what it wrote to its standard output and standard error."""

    status: int
    output: str


def encode_command(script: str) -> bytes:
    encoded = os.fsencode(script)
    if len(encoded) > MAX_COMMAND_SIZE or b"\0" in encoded:
        raise LabError(f"a command may have {MAX_COMMAND_SIZE >> 10} KiB of text at most: add it as a file")
    return encoded


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def tool(*command: str | Path, cwd: Path | None = None, data: bytes = b"", **env: str) -> bytes:
    try:
        done = subprocess.run(
            command, cwd=cwd, input=data, capture_output=True, env={**os.environ, "PATH": TOOL_PATH, **env}
        )
    except FileNotFoundError:
        raise LabError(f"{command[0]} is not installed: {INSTALL_HINT}") from None
    if done.returncode:
        raise LabError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def progress(message: str) -> None:
    print(f"xenveil-lab: {message}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Keeps a console's escape codes away from the user's terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text.replace("\r", ""))
