# SPDX-License-Identifier: MIT
"""The audit's view of a kernel on QEMU alone, which boots several times faster than on Xen."""

import dataclasses
import os
import re
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from xenveil.paging.survey import Survey
from xenveil.xen.guest_state import PAGE, Cpu
from xenveil_lab import PlainGuest

# Kernel command lines.
LAZARUS_ALONE = ""
BOTH = "flare=on"
FLARE_ALONE = "lazarus=off pti=off"
STOCK_PTI = "lazarus=off flare=off pti=on"
UNPROTECTED = "lazarus=off flare=off pti=off"

# Beyond this much, QEMU would put RAM at addresses other than its offsets in the file.
LOW_MEMORY = 3 << 30


class Surveyed(PlainGuest):
    def __init__(self, kernel: Path, initrd: Path, args: str = "", memory: int = 256, options: tuple[str, ...] = ()):
        self._folder = tempfile.TemporaryDirectory(prefix="xenveil-survey.")
        self._size, folder = memory << 20, self._folder.name.replace(",", ",,")
        ram = f"memory-backend-file,id=ram,size={memory}M,share=on,mem-path={folder}/ram"
        monitor = f"socket,id=monitor,server=on,wait=off,path={folder}/monitor"
        shared = ("-object", ram, "-machine", "memory-backend=ram", "-chardev", monitor, "-mon", "monitor")
        super().__init__(kernel, initrd, args, memory, (*shared, *options))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._folder.cleanup()

    def monitor(self, command: str) -> str:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            connection.connect(f"{self._folder.name}/monitor")
            connection.sendall(f"{command}\n".encode())
            answer = b""
            while answer.count(b"(qemu) ") < 2 and (piece := connection.recv(65536)):
                answer += piece
            return answer.decode()

    def read(self, frames: Sequence[int]) -> list[bytes | None]:
        gap = (4 << 30) - LOW_MEMORY if self._size > LOW_MEMORY else 0
        with Path(self._folder.name, "ram").open("rb") as ram:
            offsets = (frame * PAGE - (gap if frame * PAGE >= LOW_MEMORY else 0) for frame in frames)
            return [os.pread(ram.fileno(), PAGE, offset) or None for offset in offsets]

    def survey(self) -> Survey:
        """Surveys the guest's page tables. The system-call MSRs count as 0, as QEMU's monitor does not show them."""
        self.monitor("stop")
        try:
            registers = dict(re.findall(r"(\w+)= *([0-9a-f]+)", self.monitor("info registers")))
            names = {"cr3": "CR3", "cr4": "CR4", "idtr_base": "IDT", "gdtr_base": "GDT", "msr_efer": "EFER"}
            values = {
                field.name: int(registers.get(names.get(field.name, ""), "0"), 16) for field in dataclasses.fields(Cpu)
            }
            return Survey([Cpu(**values)], self.read)
        finally:
            self.monitor("cont")
