# SPDX-License-Identifier: MIT
"""The kernels of the build, and initrds for them."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from xenveil.ramdisk import module_files

from .build import build_folder, built
from .common import HERE, LabError, tool

BUSYBOX = "lab/busybox/bin/busybox"
GUEST_AGENT = "lab/agents/guest-agent"
DISK_DRIVERS = ("xen-blkfront", "ext4")


def add_busybox(root: Path) -> None:
    """Starts a root with Debian's merged /usr, and all of busybox in it."""
    for folder in "usr/bin", "usr/lib", "dev", "proc", "sys", "tmp", "run", "mnt", "etc":
        (root / folder).mkdir(parents=True)
    for link, target in {"bin": "usr/bin", "sbin": "usr/bin", "lib": "usr/lib", "usr/sbin": "bin"}.items():
        (root / link).symlink_to(target)
    shutil.copy(built(BUSYBOX), root / "usr/bin")
    for applet in set(tool(built(BUSYBOX), "--list").decode().split()) - {"busybox"}:
        (root / "usr/bin" / applet).symlink_to("busybox")


def make_initrd(target: Path, drivers: Iterable[Path] = (), files: Iterable[Path] = ()) -> Path:
    """Writes an initrd with busybox and the lab's agent. If the guest has root=, it boots from that instead.

    The drivers are loaded at boot, in this order, and the files appear in /.
    """
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        add_busybox(root)
        shutil.copy(built(GUEST_AGENT), root)
        shutil.copyfile(HERE / "guest/init", root / "init")
        (root / "init").chmod(0o755)
        for path in files:
            if not Path(path).is_file():
                raise LabError(f"cannot put {str(path)!r} into an initrd: name an existing file")
            shutil.copy(path, root)
        (root / "drivers").mkdir()
        for number, driver in enumerate(drivers):
            (root / f"drivers/{number:02}-{driver.stem}").write_bytes(module_files.read(driver))
        names = tool("find", ".", cwd=root)
        target.write_bytes(tool(built(BUSYBOX), "cpio", "-o", "-H", "newc", "-R", "0:0", cwd=root, data=names))
    return target


@dataclass(frozen=True)
class Kernel:
    """A kernel with its modules. The build has "xenveil", "debian-6.1" and "debian-6.12".

    For a kernel of your own, root is a folder with vmlinuz and, if it has modules, lib/modules/RELEASE/.
    """

    name: str = "xenveil"
    root: Path | None = None

    @property
    def folder(self) -> Path:
        if self.root:
            return self.root
        side = build_folder() / "kernels" / self.name
        return built("guest" if self.name == "xenveil" else side if side.exists() else f"lab/{self.name}")

    def modules(self, name: str) -> list[Path]:
        """Returns a list with that module's file, or an empty list if the module is built in."""
        return self.drivers(name)[-1:]

    def drivers(self, *names: str) -> list[Path]:
        """Returns the files of the named drivers that are modules, each after the modules that it depends on."""
        indexes = (module_files.ModuleFiles(folder) for folder in self.folder.glob("lib/modules/*"))
        return [path for index in indexes for path in index.in_order(names)]

    def files(self, scratch: Path, extras: Iterable[Path] = ()) -> dict[str, Path]:
        """What dom0 needs in order to boot this kernel, with a disk or without. The initrds are written to scratch."""
        found = {f"/lab/{self.name}": self.folder / "vmlinuz"}
        for name, drivers in (f"{self.name}.cpio", []), (f"{self.name}-disk.cpio", self.drivers(*DISK_DRIVERS)):
            found[f"/lab/{name}"] = make_initrd(scratch / name, drivers, extras)
        return found
