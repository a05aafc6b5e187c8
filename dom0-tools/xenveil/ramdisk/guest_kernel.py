# SPDX-License-Identifier: MIT
"""The kernel that an image is made for, and its drivers."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import LAYERS, XenveilError
from ..kernel import kernel_file, loader
from . import firmware, installation, module_files
from .initramfs import Initramfs


def _release(path: Path, layers: Sequence[str]) -> str:
    kernel, bzimage = kernel_file.read(path)
    if not bzimage or not bzimage.release:
        raise XenveilError(f"{str(path)!r} does not say which release it is; use the bzImage (vmlinuz)")
    if "kaslr" in layers:
        kernel.check_relocatable()
    lacks = [name for name, bit in loader.DECLARED_LAYERS.items() if not kernel.image.layers & bit]
    # If the user drops LAZARUS as advised, the image asks for FLARE. So the advice must cover a lack of FLARE too.
    wanted = {*layers, "flare"} if "lazarus" in layers and "lazarus" in lacks else layers
    lacks += [] if kernel.image.plan else ["fgkaslr"]
    if missing := [name for name in LAYERS if name in wanted and name in lacks]:
        raise XenveilError(
            f"the kernel lacks {', '.join(missing)}; use xenveil's guest kernel, or add --without {','.join(missing)}"
        )
    return bzimage.release


class GuestKernel:
    """The named kernel, or else the newest of xenveil's. The kernel and its drivers must have the given layers."""

    def __init__(self, path: Path | None, modules: Path | None, layers: Sequence[str] = ()):
        self.path, self._layers = path or installation.newest_kernel(), layers
        self.release = _release(self.path, layers)
        self._modules = module_files.ModuleFiles(modules or installation.modules_of(self.path, self.release))
        # The drivers that were added to an image, and of whose firmware this machine has no file.
        self.lacking_firmware: list[str] = []

    def has(self, driver: str) -> bool:
        return self._modules.has(driver)

    def drivers_for(self, modalias: str) -> list[str]:
        return self._modules.for_device(modalias)

    def drivers(self, needed: Sequence[str], optional: Sequence[str] = ()) -> list[Path]:
        """Returns the files of the drivers that are not built in, in the order in which to load them."""
        for name in needed:
            if not self._modules.has(name):
                raise XenveilError(
                    f"Linux {self.release} has no driver {name!r}; check the name, or build the kernel with it"
                )
        return self._modules.in_order([*optional, *needed])

    def _read(self, path: Path, name: str) -> bytes:
        module = module_files.read(path)
        if [magic.partition(" ")[0] for magic in module_files.facts(module, "vermagic")] != [self.release]:
            raise XenveilError(f"{str(path)!r} is not for Linux {self.release}; name that kernel's own with --modules")
        for layer, reason in module_files.lacks(module):
            if layer in self._layers:
                raise XenveilError(f"{name} {reason}; leave that driver out, or add --without {layer}")
        return module

    def add_drivers(self, image: Initramfs, folder: str, paths: Iterable[Path]) -> None:
        for number, path in enumerate(paths):
            name = path.name.partition(".")[0]
            module = self._read(path, name)
            image.file(f"{folder}/{number:03}-{name}.ko", module, 0o600)
            wanted = module_files.facts(module, "firmware")
            found = dict(each for pattern in wanted for each in firmware.files_for(pattern))
            for file, source in found.items():
                image.file(f"/usr/lib/firmware/{file}", module_files.read(source))
            self.lacking_firmware += [f"{name} (such as {wanted[0]})"] if wanted and not found else []
