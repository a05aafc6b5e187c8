# SPDX-License-Identifier: MIT
"""Where things are, and how the lab fails."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOP = HERE.parents[2]
BUILD = TOP / "build"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xenveil"
BUSYBOX = BUILD / "lab/busybox/bin/busybox"

# mke2fs is in sbin, which ordinary users do not have on their PATH.
TOOL_PATH = f"{os.environ.get('PATH', '')}:/usr/bin:/bin:/usr/sbin:/sbin"
# QEMU 7.2's cmpxchg16b can leave an operand of an earlier instruction in the flags.
EMULATED_QEMU = "qemu-system-x86_64 -global x86_64-cpu.cx16=off"


class LabError(Exception):
    """The lab failed, as opposed to a command that ran in it."""


def built(path: Path) -> Path:
    if not path.exists():
        raise LabError(f"{path} is missing: run 'make' first")
    return path


def tool(*command: str | Path, cwd: Path | None = None, data: bytes = b"", **env: str) -> bytes:
    try:
        done = subprocess.run(
            command, cwd=cwd, input=data, capture_output=True, env={**os.environ, "PATH": TOOL_PATH, **env}
        )
    except FileNotFoundError:
        raise LabError(f"{command[0]} is not installed: run 'make' first") from None
    if done.returncode:
        raise LabError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def progress(message: str) -> None:
    print(f"xenveil-lab: {message}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Keeps a console's escape codes away from the user's terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text.replace("\r", ""))
