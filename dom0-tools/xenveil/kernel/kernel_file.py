# SPDX-License-Identifier: MIT
"""Opens a kernel as users have it: a bzImage or a vmlinux. The file is untrusted."""

from pathlib import Path
from typing import NamedTuple

from .. import XenveilError, files
from ..elf import Elf
from . import compression, loader, relocations
from .bzimage import BzImage

XEN_PHYS32_ENTRY = 18


class KernelFile(NamedTuple):
    kernel: loader.LoadableKernel
    bzimage: BzImage | None


def supports_pvh(kernel: loader.LoadableKernel) -> bool:
    return any(note[:2] == (b"Xen", XEN_PHYS32_ENTRY) for note in Elf(kernel.payload).notes())


def read(path: Path) -> KernelFile:
    remedy = "use the bzImage, or strip the debug information"
    data = files.read(path, loader.MAX_IMAGE_SIZE, "the kernel", remedy)
    if payload := loader.find_payload(data):
        bzimage = BzImage(data, payload)
        return KernelFile(loader.LoadableKernel(bzimage.unpack()), bzimage)
    if packed := compression.identify(data):
        raise XenveilError(f"the file is compressed with {packed.name}, and is no bzImage; unpack it first")

    kernel = loader.LoadableKernel(data)
    if any(kernel.relocations()):
        relocations.check_complete(kernel)
    elif lists := relocations.from_sections(vmlinux := Elf(data)):
        kernel = loader.LoadableKernel(data[: vmlinux.end] + lists)
    return KernelFile(kernel, None)
