# SPDX-License-Identifier: MIT
"""The kernels of the build, and initrds for them."""

import lzma
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .common import BUILD, BUSYBOX, HERE, built, tool
from .dom0_disk import add_busybox

DISK_DRIVERS = ("xen-blkfront", "ext4")


def make_initrd(target: Path, drivers: Iterable[Path] = (), files: Iterable[Path] = ()) -> Path:
    """The drivers are loaded at boot, in this order; the files appear in /. With root= it boots from that."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        add_busybox(root)
        for path in HERE / "guest/init", HERE / "guest/agent", *files:
            shutil.copy(built(path), root)
        (root / "drivers").mkdir()
        for number, driver in enumerate(drivers):
            data = lzma.decompress(driver.read_bytes()) if driver.suffix == ".xz" else driver.read_bytes()
            (root / f"drivers/{number:02}-{driver.stem}").write_bytes(data)
        names = tool("find", ".", cwd=root)
        target.write_bytes(tool(BUSYBOX, "cpio", "-o", "-H", "newc", "-R", "0:0", cwd=root, data=names))
    return target


@dataclass(frozen=True)
class Kernel:
    """A kernel of the build: the guest kernel, one that was built on the side, or one of Debian's."""

    name: str = "xenveil"

    @property
    def folder(self) -> Path:
        side = BUILD / "kernels" / self.name
        return built(
            BUILD / "guest" if self.name == "xenveil" else side if side.exists() else BUILD / "lab" / self.name
        )

    def modules(self, name: str) -> list[Path]:
        return list(self.folder.glob(f"lib/modules/**/{name}.ko*"))

    def drivers(self, *names: str) -> list[Path]:
        """Those that are modules, each after what it depends on."""
        needs = {
            index.parent / module: [index.parent / name for name in reversed(others.split())]
            for index in self.folder.glob("lib/modules/*/modules.dep")
            for module, _, others in (line.partition(":") for line in index.read_text().splitlines())
        }
        wanted = (path for name in names for path in self.modules(name))
        return list(dict.fromkeys(each for path in wanted for each in (*needs.get(path, ()), path)))

    def files(self, scratch: Path, extras: Iterable[Path] = ()) -> dict[str, Path]:
        """What a host needs in order to boot this kernel, with a disk or without."""
        found = {f"/lab/{self.name}": self.folder / "vmlinuz"}
        for name, drivers in (f"{self.name}.cpio", []), (f"{self.name}-disk.cpio", self.drivers(*DISK_DRIVERS)):
            found[f"/lab/{name}"] = make_initrd(scratch / name, drivers, extras)
        return found
