# SPDX-License-Identifier: MIT
"""A Debian server on the intel host, with Debian's kernel or as 'xenveil protect' leaves it."""

import contextlib
import shutil
import subprocess
from pathlib import Path

from support import TOP, release_of
from support.debian_root import make_root, root_archive
from support.probing import SELFTESTS
from support.subjects import full_kernel
from xenveil.xen.releases import KERNELS, NEWEST
from xenveil_lab import Guest
from xenveil_lab.common import tool

HOST = "intel"
FILES = Path(__file__).with_name("server")
STOCK_CONFIG = """\
name = 'server'
type = 'pvh'
memory = 1024
kernel = '/lab/stock/vmlinuz'
ramdisk = '/lab/stock/initrd.img'
extra = 'root=/dev/xvda ro console=hvc0 quiet {args}'
disk = ['/dev/lab-disk,raw,xvda,rw', '/lab/spare.img,raw,xvdb,rw', '/lab/cloud-init.iso,raw,xvdc,ro']
"""


class Server(Guest):
    def __init__(self, host, protected, args=""):
        super().__init__(host, "server")
        self.text = STOCK_CONFIG.format(args=args)
        if protected:
            host.put("stock.cfg", self.text.encode())
            self.text = host.run("xenveil protect stock.cfg 2>/dev/null")

    def config(self):
        return self.text


@contextlib.contextmanager
def server_host(boot_host, folder):
    kernel = full_kernel()
    release = release_of(kernel)
    subprocess.run([TOP / "scripts/build-boot-files", kernel, folder / "ours"], check=True)
    shutil.copytree(FILES / "root", folder / "extra")
    for program in SELFTESTS:
        shutil.copy(program, folder / "extra")
    (folder / "stock").mkdir()
    unpack = "--wildcards", "./boot/vmlinuz-*", "./boot/initrd.img-*", r"--transform=s|.*/\([^-]*\)-.*|\1|"
    tool("tar", "-C", folder / "stock", "-xf", root_archive("server"), *unpack)
    tool("xorriso", "-as", "mkisofs", "-quiet", "-r", "-V", "cidata", "-o", folder / "seed.iso", FILES / "cloud-init")

    files = {
        f"{KERNELS}/{release}": folder / "ours",
        "/lab/stock": folder / "stock",
        "/lab/cloud-init.iso": folder / "seed.iso",
    }
    with boot_host(HOST, disk=make_root(folder, "server", "2G"), files=files, kernels=(), shared=False) as host:
        host.run(f"ln -sfn {release} {NEWEST}; truncate -s 1G spare.img")
        yield host
