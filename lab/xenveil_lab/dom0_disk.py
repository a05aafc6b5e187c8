# SPDX-License-Identifier: MIT
"""dom0's disk: a root file system, and a raw partition that serves as a mailbox.

The serial line is slow and drops input when dom0 is busy, so commands and
files go through the mailbox and the line only rings the bell.
"""

import shutil
import struct
from collections.abc import Mapping
from pathlib import Path

from xenveil.ramdisk.initramfs import LINKER, libraries_of
from xenveil.xen.releases import KERNELS, NEWEST

from .build import built, built_like
from .common import HERE, INSTALL_HINT, LabError, tool
from .initrd import add_busybox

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
# "xenveil driver-domain" copies these into its images.
NETWORK_PROGRAMS = ("nft", "dhcpcd", "wpa_supplicant", "wpa_cli")
# pthread_cancel() loads this library at run time, so no program lists it as a dependency.
HOST_LIBRARIES = ("libgcc_s.so.1",)
PYTHON_PACKAGES = "usr/lib/python3/dist-packages"
# The xenveil command imports these third-party packages.
PYTHON_IMPORTS = ("charset_normalizer", "decorator.py", "lz4", "lzo.*.so", "prometheus_client", "zstandard")
DEVICE_MODEL = "usr/libexec/xen-qemu-system-i386"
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
        raise LabError(f"{name} is missing: {INSTALL_HINT}")
    return Path(found)


def size_of(path: Path) -> int:
    """The bytes in a file, or in all files of a folder."""
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def _add_hvm(root: Path) -> None:
    """Debian's QEMU, hvmloader and ROMs, which the packaged toolstack uses too."""
    _copy(built(f"lab/device-model/{DEVICE_MODEL}"), root / DEVICE_MODEL)
    hvmloader = built_like("lab/stock-xen/usr/lib/xen-*/boot/hvmloader")
    _copy(hvmloader, root / hvmloader.relative_to(built("lab/stock-xen")))
    for path in (path for pattern in ROMS for path in Path("/").glob(pattern)):
        _copy(path, root / path.relative_to("/"))


def _add_python(root: Path) -> None:
    (root / "usr/bin/python3").symlink_to("python3.11")
    unused = shutil.ignore_patterns("test", "config-*", "lib2to3", "pydoc_data", "idlelib", "ensurepip", "_tkinter*")
    shutil.copytree(Path("/", PYTHON), root / PYTHON, ignore=unused, ignore_dangling_symlinks=True)
    for path in (path for pattern in PYTHON_IMPORTS for path in Path("/", PYTHON_PACKAGES).glob(pattern)):
        _copy(path, root / PYTHON_PACKAGES / path.name)


def _add_programs(root: Path, xen: Path, hvm: bool) -> None:
    network = built("lab/network-tools")
    private = next(xen.glob("usr/lib/xen-*/bin"))
    xen_path = ":".join(map(str, (private, xen / "usr/sbin", xen / "usr/bin")))
    programs = {name: _find(name, "/usr/bin:/usr/sbin:/bin:/sbin") for name in HOST_PROGRAMS}
    programs |= {name: _find(name, xen_path) for name in (*XEN_PROGRAMS, "xenstore")}
    programs |= {name: _find(name, f"{network}/sbin:{network}/usr/sbin") for name in NETWORK_PROGRAMS}
    programs["xenveil-usb"] = built("usb/bin/xenveil-usb")
    programs["lab-agent"] = built("lab/agents/dom0-agent")
    for name, program in programs.items():
        _copy(program, root / "usr/bin" / name)
    for verb in "chmod", "exists", "list", "ls", "read", "rm", "watch", "write":
        (root / f"usr/bin/xenstore-{verb}").symlink_to("xenstore")
    (root / private.relative_to(xen).parent).mkdir()
    (root / private.relative_to(xen)).symlink_to("../../bin")
    _add_python(root)
    if hvm:
        _add_hvm(root)

    needed = {name: Path("/", LIBRARIES, name) for name in HOST_LIBRARIES}
    for program in *programs.values(), *root.glob(DEVICE_MODEL), *root.glob("usr/lib/python3*/**/*.so"):
        needed |= libraries_of(
            program, [xen / LIBRARIES, network / LIBRARIES, network / LIBRARIES.removeprefix("usr/")]
        )
    for name, library in needed.items():
        _copy(library, root / LIBRARIES / name)
    _copy(Path(LINKER), root / LINKER.lstrip("/"))


def _stage(root: Path, stock: bool, hvm: bool, files: Mapping[str, Path]) -> None:
    add_busybox(root)
    _add_programs(root, built("lab/stock-xen" if stock else "xen"), hvm)
    for folder in "lab", "root", "var/cache", "var/lib/xen", "var/lib/xenstored", "var/lock", "var/log/xen/console":
        (root / folder).mkdir(parents=True)
    (root / "var/run").symlink_to("../run")
    for source, target in {
        HERE / "dom0/etc": "etc",
        HERE / "dom0/init": "init",
        Path("/etc/services"): "etc/services",
        Path("/etc/protocols"): "etc/protocols",
        built("xen/etc/xen/scripts"): "etc/xen/scripts",
        built("guest/lib/modules"): "usr/lib/modules",
        built("guest/vmlinuz"): "lab/vmlinuz",
        built("bin/xenveil"): "usr/bin/xenveil",
    }.items():
        _copy(source, root / target)
    (root / "init").chmod(0o755)
    kernels = root / KERNELS.relative_to("/")
    (kernels / "lab").mkdir(parents=True)
    (kernels / "vmlinuz-lab").hardlink_to(root / "lab/vmlinuz")
    (kernels / "lab/vmlinuz").symlink_to("../vmlinuz-lab")
    (kernels / NEWEST.name).symlink_to("lab")
    (root / "usr/bin/init").unlink()
    (root / "usr/bin/init").symlink_to("/init")
    for name, source in files.items():
        try:
            _copy(Path(source), root / name.lstrip("/"))
        except OSError as error:
            raise LabError(f"cannot add {str(source)!r}: {error.strerror or error}") from None


def _partition(start: int, size: int) -> bytes:
    return struct.pack("<4xB3xII", 0x83, start // 512, size // 512)


def create(image: Path, stock: bool, hvm: bool, files: Mapping[str, Path]) -> None:
    """Writes dom0's disk image. `files` maps absolute names in dom0 to files or folders of this machine."""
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
    # An added folder may be read-only. Whatever cannot be removed now goes later, with the scratch folder.
    shutil.rmtree(root, ignore_errors=True)
