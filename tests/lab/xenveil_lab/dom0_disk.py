# SPDX-License-Identifier: MIT
"""dom0's disk: a root file system, and a raw partition that serves as a mailbox.

The serial line is slow and drops input when dom0 is busy, so commands and
files go through the mailbox and the line only rings the bell.
"""

import re
import shutil
import struct
from collections.abc import Mapping
from pathlib import Path

from .common import BUILD, BUSYBOX, HERE, LabError, built, tool

MIB = 1 << 20
DISK_ID = 0x78766C62
ROOT_LABEL = "xenveil-lab"
ROOT_START, ROOT_SIZE = MIB, 8192 * MIB
MAILBOX_START, MAILBOX_SIZE = ROOT_START + ROOT_SIZE, 4096 * MIB

LIBRARIES = "usr/lib/x86_64-linux-gnu"
PYTHON = "usr/lib/python3.11"
XEN_PROGRAMS = ("xl", "xenstored", "xenconsoled", "xenconsole", "xen-init-dom0", "libxl-save-helper")
# Xen's hotplug scripts need more than busybox has.
HOST_PROGRAMS = ("bash", "flock", "losetup", "stat", "python3.11", "addr2line")
# pthread_cancel() and xenveil open these by themselves.
HOST_LIBRARIES = ("libgcc_s.so.1", "liblz4.so.1", "liblzo2.so.2", "libzstd.so.1")
DEVICE_MODEL = "usr/libexec/xen-qemu-system-i386"
HVMLOADER = "usr/lib/xen-4.17/boot/hvmloader"
ROMS = ("usr/share/seabios/*.bin", "usr/share/qemu/*.bin", "usr/share/qemu/keymaps", "usr/lib/ipxe/qemu/efi-*.rom")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_symlink():
        target.unlink()
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)
    else:
        shutil.copy2(source, target)


def _find(name: str, path: str) -> Path:
    found = shutil.which(name, path=path)
    if not found:
        raise LabError(f"{name} is missing: run 'make' first")
    return Path(found)


def add_busybox(root: Path) -> None:
    """Starts a root with Debian's merged /usr, and all of busybox in it."""
    for folder in "usr/bin", "usr/lib", "dev", "proc", "sys", "tmp", "run", "mnt", "etc":
        (root / folder).mkdir(parents=True)
    for link, target in {"bin": "usr/bin", "sbin": "usr/bin", "lib": "usr/lib", "usr/sbin": "bin"}.items():
        (root / link).symlink_to(target)
    _copy(built(BUSYBOX), root / "usr/bin/busybox")
    for applet in set(tool(BUSYBOX, "--list").decode().split()) - {"busybox"}:
        (root / "usr/bin" / applet).symlink_to("busybox")


def _add_hvm(root: Path) -> None:
    """Debian's own, which the packaged toolstack uses too."""
    _copy(built(BUILD / "lab/device-model" / DEVICE_MODEL), root / DEVICE_MODEL)
    _copy(built(BUILD / "lab/stock-xen" / HVMLOADER), root / HVMLOADER)
    for path in (path for pattern in ROMS for path in Path("/").glob(pattern)):
        _copy(path, root / path.relative_to("/"))


def _add_programs(root: Path, xen: Path, hvm: bool) -> None:
    xen_path = ":".join(str(xen / d) for d in ("usr/lib/xen-4.17/bin", "usr/sbin", "usr/bin"))
    programs = [_find(name, "/usr/bin:/usr/sbin:/bin:/sbin") for name in HOST_PROGRAMS]
    programs += [_find(name, xen_path) for name in (*XEN_PROGRAMS, "xenstore")]
    for program in programs:
        _copy(program, root / "usr/bin" / program.name)
    for verb in "chmod", "exists", "list", "ls", "read", "rm", "watch", "write":
        (root / f"usr/bin/xenstore-{verb}").symlink_to("xenstore")
    (root / "usr/bin/python3").symlink_to("python3.11")
    (root / "usr/lib/xen-4.17").mkdir()
    (root / "usr/lib/xen-4.17/bin").symlink_to("../../bin")
    if hvm:
        _add_hvm(root)
        programs.append(root / DEVICE_MODEL)

    unused = shutil.ignore_patterns("test", "config-*", "lib2to3", "pydoc_data", "idlelib", "ensurepip", "_tkinter*")
    shutil.copytree(Path("/") / PYTHON, root / PYTHON, ignore=unused, ignore_dangling_symlinks=True)

    linked = tool("ldd", *programs, *(root / PYTHON).glob("lib-dynload/*.so"), LD_LIBRARY_PATH=str(xen / LIBRARIES))
    needed = {*re.findall(r"=> (/.*) \(0x", linked.decode()), *(f"/{LIBRARIES}/{name}" for name in HOST_LIBRARIES)}
    for library in map(Path, needed):
        _copy(library, root / LIBRARIES / library.name)
    _copy(Path("/lib64/ld-linux-x86-64.so.2"), root / "lib64/ld-linux-x86-64.so.2")


def _stage(root: Path, stock: bool, hvm: bool, files: Mapping[str, Path]) -> None:
    add_busybox(root)
    _add_programs(root, built(BUILD / ("lab/stock-xen" if stock else "xen")), hvm)
    for folder in "lab", "root", "var/lib/xen", "var/lib/xenstored", "var/lock", "var/log/xen/console":
        (root / folder).mkdir(parents=True)
    (root / "var/run").symlink_to("../run")
    for source, target in {
        HERE / "dom0": "",
        BUILD / "xen/etc/xen/scripts": "etc/xen/scripts",
        BUILD / "guest/lib/modules": "usr/lib/modules",
        BUILD / "guest/vmlinuz": "lab/vmlinuz",
        BUILD / "bin/xenveil": "usr/bin/xenveil",
    }.items():
        _copy(built(source), root / target)
    (root / "usr/lib/xenveil/kernels").mkdir(parents=True)
    (root / "usr/lib/xenveil/kernels/vmlinuz-lab").hardlink_to(root / "lab/vmlinuz")
    (root / "usr/bin/init").unlink()
    (root / "usr/bin/init").symlink_to("/init")
    for name, source in files.items():
        try:
            _copy(source, root / name.lstrip("/"))
        except OSError as error:
            raise LabError(f"cannot add {str(source)!r}: {error.strerror or error}") from None


def _partition(start: int, size: int) -> bytes:
    return struct.pack("<4xB3xII", 0x83, start // 512, size // 512)


def create(image: Path, stock: bool, hvm: bool, files: Mapping[str, Path]) -> None:
    """files maps absolute names in dom0 to files or folders here."""
    root = image.with_name("root")
    _stage(root, stock, hvm, files)
    with image.open("wb") as disk:
        disk.truncate(MAILBOX_START + MAILBOX_SIZE)
        disk.seek(440)
        disk.write(struct.pack("<I2x", DISK_ID))
        disk.write(_partition(ROOT_START, ROOT_SIZE) + _partition(MAILBOX_START, MAILBOX_SIZE))
        disk.write(bytes(32) + b"\x55\xaa")
    tool(
        *"mke2fs -q -F -t ext4 -O ^has_journal,^metadata_csum -N 32768 -d root".split(),
        *("-L", ROOT_LABEL, "-E", f"offset={ROOT_START},nodiscard,lazy_itable_init=0"),
        *(image.name, f"{ROOT_SIZE // MIB}M"),
        cwd=image.parent,
    )
    # What an added folder's modes protect goes with the scratch folder.
    shutil.rmtree(root, ignore_errors=True)
