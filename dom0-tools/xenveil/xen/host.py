# SPDX-License-Identifier: MIT
"""What this machine is, and what keeps it from running a layer."""

import os
from functools import cached_property
from pathlib import Path

from . import rules
from .hypervisor import Hypervisor

XENFEAT_DOM0 = 1 << 11
LIBRARY_FOLDERS = ("usr/local/lib", "usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib")
# Our xl and libxl contain the prefix of the settings, and the stock ones do not.
MARK = b"xenveil."
PACKAGED_XEN = "boot/xenveil/xen.gz"
TOOLSTACK_LAYERS = ("kaslr", "fgkaslr", "khide", "integrity")


class Host:
    def __init__(self, root: Path = Path("/")):
        self.root = root

    def read(self, path: str) -> str:
        """Returns an empty string if the file is missing or unreadable."""
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return ""

    @cached_property
    def is_dom0(self) -> bool:
        return bool(int(self.read("sys/hypervisor/properties/features") or "0", 16) & XENFEAT_DOM0)

    @cached_property
    def series(self) -> str:
        return ".".join(self.read(f"sys/hypervisor/version/{part}") for part in ("major", "minor"))

    @cached_property
    def cpu(self) -> dict[str, str]:
        first = self.read("proc/cpuinfo").partition("\n\n")[0]
        return {name.strip(): value.strip() for name, _, value in (row.partition(":") for row in first.splitlines())}

    @cached_property
    def khide_support(self) -> str | None:
        """Xen's answer, one of rules.HOSTS. It is None if Xen cannot be asked, which takes root in dom0."""
        return Hypervisor().khide_support() if self.is_dom0 and os.geteuid() == 0 else None

    @cached_property
    def integrity_support(self) -> str | None:
        """Xen's answer for integrity, in the same terms."""
        return Hypervisor().integrity_support() if self.khide_support else None

    def _first(self, *paths: str) -> Path | None:
        return next((self.root / path for path in paths if (self.root / path).is_file()), None)

    @cached_property
    def libxl(self) -> Path | None:
        return self._first(*(f"{folder}/libxenlight.so.{self.series}" for folder in LIBRARY_FOLDERS))

    @cached_property
    def xl(self) -> Path | None:
        # On Debian, /usr/sbin/xl is a wrapper around the one of the running series.
        return self._first("usr/local/sbin/xl", f"usr/lib/xen-{self.series}/bin/xl", "usr/sbin/xl")

    @cached_property
    def toolstack_obstacle(self) -> str | None:
        for name, path in ("libxl", self.libxl), ("xl", self.xl):
            if not path:
                return f"there is no {name} for Xen {self.series}; install xenveil-toolstack"
            if MARK not in path.read_bytes():
                return f"{name} is stock Xen's, which ignores xenveil's settings; install xenveil-toolstack"
        return None

    def _support_by_cpu(self) -> str | None:
        """Returns what Xen would say of KHide, if the CPU's description alone rules KHide out."""
        if self.cpu.get("vendor_id") in ("AuthenticAMD", "HygonGenuine"):
            return "no_vmx"
        features = self.cpu.get("vmx flags", "").split()
        return "no_exec_only" if features and "ept_x_only" not in features else None

    def _with_install_step(self, obstacle: str) -> str:
        """GRUB has an entry for xenveil only when the hypervisor is installed."""
        installed = (self.root / PACKAGED_XEN).exists()
        return obstacle if installed else f"{obstacle}, after you install xenveil-hypervisor"

    def _integrity_obstacle(self) -> str | None:
        features = self.cpu.get("vmx flags", "").split()
        if not self.is_dom0 and "ept_x_only" in features and "ept_mode_based_exec" not in features:
            return rules.host_obstacle("no_mbec", "integrity")
        if (obstacle := self.obstacle("khide")) or not self.integrity_support:
            return obstacle
        return rules.host_obstacle(self.integrity_support, "integrity")

    def obstacle(self, layer: str) -> str | None:
        """Returns why a guest of this host cannot have the layer, and what to change."""
        if layer == "integrity":
            return self._integrity_obstacle()
        if layer == "khide" and self.khide_support != "ready" and (support := self._support_by_cpu()):
            return rules.host_obstacle(support, layer)
        if not self.is_dom0:
            if self.read("sys/hypervisor/type") == "xen":
                return "this is a guest of Xen; run the command in its host's dom0"
            return self._with_install_step('this machine is not running Xen; reboot into GRUB\'s entry "with xenveil"')
        if "hvm-" not in self.read("sys/hypervisor/properties/capabilities"):
            return "Xen can run only PV guests here; turn VT-x or AMD-V on in the firmware"
        if layer not in TOOLSTACK_LAYERS:
            return None
        if self.toolstack_obstacle or not self.khide_support:
            return self.toolstack_obstacle
        obstacle = rules.host_obstacle(self.khide_support, layer)
        return self._with_install_step(obstacle) if obstacle and self.khide_support == "stock_xen" else obstacle
