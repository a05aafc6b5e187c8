# SPDX-License-Identifier: MIT
"""Opens a kernel as users have it: a bzImage or a vmlinux. It is untrusted."""

from pathlib import Path
from typing import NamedTuple

from . import XenveilError, compression, files, loader, relocations
from .bzimage import BzImage
from .elf import Elf


class KernelFile(NamedTuple):
    kernel: loader.Kernel
    bzimage: BzImage | None


def read(path: Path) -> KernelFile:
    remedy = "use the bzImage, or strip the debug information"
    data = files.read(path, loader.MAX_IMAGE_SIZE, "the kernel", remedy)
    if payload := loader.find_payload(data):
        bzimage = BzImage(data, payload)
        return KernelFile(loader.Kernel(bzimage.unpack()), bzimage)
    if packed := compression.identify(data):
        raise XenveilError(f"the file is compressed with {packed.name}, and is no bzImage; unpack it first")

    kernel = loader.Kernel(data)
    if any(kernel.relocations()):
        relocations.check_complete(kernel)
    elif lists := relocations.from_sections(vmlinux := Elf(data)):
        kernel = loader.Kernel(data[: vmlinux.end] + lists)
    return KernelFile(kernel, None)
