# SPDX-License-Identifier: MIT
"""A Qubes-style system on a lab host: an application guest behind a network domain and a storage domain.

dom0 stands for the outside world. It has a web server on its bridge, and the file that is the storage domain's disk.
"""

import hashlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from support import BUILD
from xenveil import LAYERS
from xenveil_lab import Guest, Host, Kernel, make_initrd
from xenveil_lab.common import tool
from xenveil_lab.guest import Setting

SERVER, CLIENT = "192.0.2.1", "192.0.2.2"
DOMAINS = ("net", "storage", "app")
DEVICES = {
    "net": ("--vif", "bridge=xenbr0"),
    "storage": ("--disk", "vdev=xvda,backendtype=phy,target=/lab/disk.img"),
}
APP_DRIVERS = ("xen-blkfront", "xen-netfront", "ext4")
# The bridge gets its own MAC address. Otherwise it would take its port's, which all backends' ports share.
SET_UP_DOM0 = f"""
modprobe -a bridge xen-netback
brctl addbr xenbr0; ip link set xenbr0 address 02:00:00:00:00:01
ip address add {SERVER}/24 dev xenbr0; ip link set xenbr0 up
httpd -h /lab/www
"""
SET_UP_APP = f"""
ip address add {CLIENT}/24 dev eth0; ip link set eth0 up
for _ in 1 2 3 4 5; do ping -c 1 -W 1 {SERVER} >/dev/null && break; done
mount /dev/xvda /mnt
"""
# Dropping the caches makes the checksum that of what comes back from the disk.
FETCH = (
    "timeout 20 wget -q -O /mnt/{0} http://"
    + SERVER
    + "/file; sync; echo 3 >/proc/sys/vm/drop_caches; md5sum </mnt/{0}"
)


class Desktop:
    """Writes the three domains into a folder, which dom0 gets under the same name.

    args go on the command line of each domain's kernel.
    """

    def __init__(
        self,
        folder: Path,
        without: Sequence[str] = (),
        period_ms: int | None = None,
        kernel: str = "xenveil",
        size_kib: int = 1024,
        args: str = "",
    ):
        self.folder, self._kernel = folder, Kernel(kernel)
        self.layers = [layer for layer in LAYERS if layer not in without]
        options = ["--kernel", str(self._kernel.folder / "vmlinuz"), "--memory", "192"]
        options += ["--without", ",".join(without)] if without else []
        options += ["--period", str(period_ms)] if period_ms else []
        for kind, device in DEVICES.items():
            tool(BUILD / "bin/xenveil", "driver-domain", kind, "-o", folder, *device, *options)
            if args:
                config = folder / f"{kind}.cfg"
                config.write_text(config.read_text().replace('cmdline = "', f'cmdline = "{args} '))

        # The client copies these keys from the network domain, so that it has the same layers.
        lines = (line.partition(" = ") for line in (folder / "net.cfg").read_text().splitlines())
        shared = "kernel", "cmdline", "kaslr", "khide", "integrity"
        self._settings: dict[str, Setting] = {
            **{key: value.strip('"') for key, _, value in lines if key in shared},
            "ramdisk": str(make_initrd(folder / "app.initrd", self._kernel.drivers(*APP_DRIVERS))),
            "vif": ["backend=net"],
            "disk": ["backend=storage,vdev=xvda,target=/dev/xvda"],
        }
        data = os.urandom(size_kib << 10)
        (folder / "file").write_bytes(data)
        self.checksum = f"{hashlib.md5(data).hexdigest()}  -"
        # Otherwise ext4 would zero the inode tables some seconds after the mount, in the middle of a measurement.
        tool("mke2fs", "-q", "-F", "-t", "ext4", "-b", "4096", "-E", "lazy_itable_init=0", folder / "disk", "64M")

    @property
    def files(self) -> dict[str, Path]:
        found = {str(path): path for path in self.folder.glob("*.*")}
        return found | {"/lab/www/file": self.folder / "file", "/lab/disk.img": self.folder / "disk"}

    def client(self, host: Host, name: str = "app", **settings: Setting) -> Guest:
        """Returns a client of the driver domains, and writes its config into dom0's copy of the folder."""
        guest = Guest(host, name)
        guest.settings |= self._settings | settings
        host.put(f"{self.folder}/{name}.cfg", guest.config().encode())
        return guest

    def command(self, verb: str) -> str:
        return f"xenveil {verb} {shlex.quote(str(self.folder))}"

    def start(self, app: Guest) -> str:
        output = app.host.run(self.command("start"), 1200, "starting three domains")
        app.find()
        app.wait_until_ready()
        app.run(SET_UP_APP)
        return output
