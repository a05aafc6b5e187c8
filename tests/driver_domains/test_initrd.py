# SPDX-License-Identifier: MIT
"""The ramdisk of 'xenveil initrd' starts a root's init, or says why not and powers off. On QEMU alone, for speed."""

import shutil
import subprocess

import pytest

from support import BUILD
from support.probing import make_disk
from xenveil_lab.common import EMULATED_QEMU, tool
from xenveil_lab.initrd import add_busybox

pytestmark = pytest.mark.qemu

INIT = "#!/bin/sh\n[ ! -c /dev/console ] || echo init has its devices\npoweroff -f\n"


@pytest.fixture(scope="module")
def initrd(tmp_path_factory):
    """Makes an initrd that takes xen-blkfront for built in, because that module loads only on Xen."""
    folder = tmp_path_factory.mktemp("initrd")
    (source,) = BUILD.glob("guest/lib/modules/*")
    modules = shutil.copytree(source, folder / "modules", symlinks=True)
    index = (modules / "modules.dep").read_text().splitlines(keepends=True)
    (modules / "modules.dep").write_text("".join(line for line in index if "xen-blkfront" not in line))
    with (modules / "modules.builtin").open("a") as builtin:
        builtin.write("kernel/drivers/block/xen-blkfront.ko\n")
    tool(BUILD / "bin/xenveil", "initrd", "-o", folder / "initrd", "--modules", modules)
    return folder / "initrd"


def long_case(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("missing", "args", "words"),
    [
        long_case("dev", 'rw a="b init=/absent" init="/linked"', "init has its devices"),
        ("dev", "init=/linked", "has no folder /dev (Read-only file system); make it there, or add rw"),
        long_case("run", "init=/linked", "init has its devices"),
        long_case("run", "init=/as-systemd", "has no folder /run"),
        long_case("tmp", "init=/dangling", "has no /dangling that can be run"),
        long_case("tmp", "init=/usr", "has no /usr that can be run"),
    ],
)
def test_root_boots_or_the_reason_is_said(initrd, tmp_path, missing, args, words):
    root = tmp_path / "root"
    add_busybox(root)
    (root / missing).rmdir()
    for name in "script", "systemd":
        (root / "etc" / name).write_text(INIT)
        (root / "etc" / name).chmod(0o755)
    for link, target in {"linked": "/etc/script", "as-systemd": "/etc/systemd", "dangling": "/absent"}.items():
        (root / link).symlink_to(target)
    command = [
        *f"{EMULATED_QEMU} -m 256 -nographic -no-reboot -nic none -monitor none".split(),
        *("-kernel", BUILD / "guest/vmlinuz", "-initrd", initrd),
        *("-drive", f"format=raw,file={make_disk(tmp_path / 'disk', root)}"),
        *("-append", f"console=ttyS0 quiet panic=-1 adelie.period_ms=0 root=/dev/sda {args}"),
    ]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=300)
    assert (words in done.stdout, "Power down" in done.stdout) == (True, True), done.stdout
