# SPDX-License-Identifier: MIT
"""What this machine is, and what keeps it from running a layer."""

import os
from functools import cached_property
from pathlib import Path

from .hypervisor import Hypervisor

XENFEAT_DOM0 = 1 << 11
LIBRARY_FOLDERS = ("usr/local/lib", "usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib")
# Both of the patched files spell out the prefix of the settings.
MARK = b"xenveil."
PACKAGED_XEN = "boot/xenveil/xen.gz"
TOOLSTACK_LAYERS = ("kaslr", "fgkaslr", "khide")

NO_EXECUTE_ONLY = "this CPU has no execute-only EPT entries; use another Intel host (the other layers work here)"
NOT_INTEL = "it needs Intel VT-x with EPT, as AMD's nested paging has no execute-only pages; use an Intel host"
KHIDE_OBSTACLES = {
    "no_vmx": "it needs Intel VT-x with EPT; turn VT-x on in the firmware",
    "no_hap": "EPT is off; remove hap=0 from Xen's command line, and reboot",
    "no_exec_only": NO_EXECUTE_ONLY,
    "no_altp2m": "altp2m is off; add altp2m=1 to Xen's command line, and reboot",
}


class Host:
    def __init__(self, root: Path = Path("/")):
        self.root = root

    def read(self, path: str) -> str:
        """Empty if it is missing or closed to us."""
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
        """None if Xen cannot be asked."""
        return Hypervisor().khide_support() if self.is_dom0 and os.geteuid() == 0 else None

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

    def _cpu_obstacle(self) -> str | None:
        """What can be told without Xen's help."""
        if self.cpu.get("vendor_id") in ("AuthenticAMD", "HygonGenuine"):
            return NOT_INTEL
        features = self.cpu.get("vmx flags", "").split()
        return NO_EXECUTE_ONLY if features and "ept_x_only" not in features else None

    def _boot_remedy(self) -> str:
        installed = (self.root / PACKAGED_XEN).exists()
        return f"{'' if installed else 'install xenveil-hypervisor, and '}reboot into GRUB's entry \"with xenveil\""

    def obstacle(self, layer: str) -> str | None:
        """Why a guest of this host cannot have the layer, and what to change."""
        if layer == "khide" and self.khide_support != "ready" and (reason := self._cpu_obstacle()):
            return reason
        if not self.is_dom0:
            if self.read("sys/hypervisor/type") == "xen":
                return "this is a guest of Xen; run the command in its host's dom0"
            return f"this machine is not running Xen; {self._boot_remedy()}"
        if "hvm-" not in self.read("sys/hypervisor/properties/capabilities"):
            return "Xen can run only PV guests here; turn VT-x or AMD-V on in the firmware"
        if layer in TOOLSTACK_LAYERS and self.toolstack_obstacle:
            return self.toolstack_obstacle
        if layer in TOOLSTACK_LAYERS and self.khide_support == "stock_xen":
            return f"the running Xen is not xenveil's; {self._boot_remedy()}"
        return KHIDE_OBSTACLES.get(self.khide_support or "") if layer == "khide" else None
