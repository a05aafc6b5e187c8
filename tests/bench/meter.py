# SPDX-License-Identifier: MIT
"""What the emulators count between the marks of marked-work.c."""

import functools
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from support.cache import cached
from xenveil_lab import LabError, Machine
from xenveil_lab.common import tool

# The figures assume a CPU that runs two billion instructions a second. The emulators run one billion, so every time is
# doubled for them.
SLOWDOWN = 2
LOG = "meter.log"


def _compiled(name: str, *flags: str) -> Path:
    source = Path(__file__).with_name(f"{name}.c")
    command = "gcc", "-O2", "-s", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", *flags
    return cached([source, *command], lambda folder: tool(*command, "-o", folder / name, source)) / name


@functools.cache
def marked_work() -> Path:
    return _compiled("marked-work", "-static")


def qemu_options(folder: Path) -> list[str]:
    """With these, QEMU logs into the folder, and its clock runs as Bochs's does, whatever this machine's load."""
    plugin = _compiled("qemu-meter", "-shared", "-fPIC")
    paths = (str(path).replace(",", ",,") for path in (plugin, folder / LOG))
    return ["-icount", "shift=0,sleep=off", "-plugin", "{},log={}".format(*paths)]


class Meter:
    """Reads an emulator's log."""

    def __init__(self, folder: Path):
        self._log = folder / LOG
        # Bochs counts only if the file exists.
        self._log.write_bytes(b"")

    def take(self, cpus: Container[int] = (0,)) -> list[Counter[str]]:
        """Returns the counts of each round since the last call, summed over these CPUs."""
        rounds: list[Counter[str]] = []
        for line in self._log.read_text().splitlines():
            counts = {name: int(value) for name, _, value in (word.partition("=") for word in line.split())}
            if not (cpu := counts.pop("cpu")):
                rounds.append(Counter())
            if cpu in cpus:
                rounds[-1].update(counts)
        if not rounds:
            raise LabError("the emulator has counted nothing: run 'make bochs'")
        self._log.write_bytes(b"")
        return rounds


@dataclass(frozen=True)
class MeteredMachine(Machine):
    def prepare(self, scratch: Path, control_tty: str) -> list[str]:
        return super().prepare(scratch, control_tty) + (qemu_options(scratch) if self.host == "amd" else [])
