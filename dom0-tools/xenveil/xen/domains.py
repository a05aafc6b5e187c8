# SPDX-License-Identifier: MIT
"""The guests of this host: what libxl keeps about them, which they cannot write, and what they report themselves."""

import ctypes
import json
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .. import XenveilError
from ..kernel import command_line
from .layouts import LayoutRecord
from .libraries import open_control
from .xenstore import store

USERDATA = Path("/var/lib/xen")
GUEST_REPORT_VERSION = "1"
GUEST_KEYS = ("diversity", "khide-tables", "lazarus", "flare", "adelie")
MAX_MODULE_PARTS = 256
MIGRATION_SUFFIX = re.compile(r"--(incoming|migratedaway)$")

# These describe struct xen_domctl_getdomaininfo. The tests hold them against Xen's headers.
INFO_ROOM = 256
DYING, SHUT_DOWN, PAUSED, REASON_SHIFT = 1, 4, 8, 16
ENDINGS = {0: "powered off", 1: "rebooted", 3: "crashed", 4: "been stopped by its watchdog"}


class Domain(NamedTuple):
    id: int
    name: str
    uuid: str

    def _userdata_path(self, kind: str) -> Path:
        return USERDATA / f"userdata-d.{self.id}.{self.uuid}.{kind}"

    def _userdata(self, kind: str) -> dict[str, Any] | None:
        path = self._userdata_path(kind)
        try:
            content = json.loads(path.read_bytes().rstrip(b"\0").decode(errors="replace"))
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise XenveilError(f"{path} is corrupt: restart the guest to have it written again")
        return content

    def lasting_name(self, present: Iterable["Domain"]) -> str:
        """Returns the name without what xl adds during a migration, unless a save file has only made it look so."""
        bare = MIGRATION_SUFFIX.sub("", self.name)
        return self.name if any(other.name == bare and other.uuid != self.uuid for other in present) else bare

    def stored_config(self) -> dict[str, Any]:
        """Returns libxl's JSON of the config that the guest was started with."""
        return self._userdata("libxl-json") or {}

    def has_updated_config(self) -> bool:
        """Whether 'xl config-update' has left a config for the next reboot."""
        return self._userdata_path("xl").exists()

    def is_driver_domain(self) -> bool:
        return bool(self.stored_config().get("c_info", {}).get("driver_domain") == "True")

    def is_libvirts(self) -> bool:
        return self._userdata_path("libvirt-xml").exists()

    def modules_release(self) -> str | None:
        """Returns the release of the build whose modules' disk libxl has given the guest."""
        path = self._userdata_path("xenveil-build")
        return path.read_text().partition(" ")[0] if path.exists() else None

    def _build_info(self, key: str) -> Any:
        return self.stored_config().get("b_info", {}).get(key)

    def _flags(self) -> int:
        library, handle = open_control()
        info = ctypes.create_string_buffer(INFO_ROOM)
        if library.xc_domain_getinfolist(handle, self.id, 1, info) < 0:
            raise XenveilError("Xen does not list its domains; run the xenveil that came with the running Xen")
        domid, flags = struct.unpack_from("<H2xI", info)
        return int(flags) if domid == self.id else DYING

    def is_paused(self) -> bool:
        return bool(self._flags() & PAUSED)

    def ending(self) -> str | None:
        """Says how the guest has ended, as in "it has crashed", or returns None if it runs or is only suspended."""
        flags = self._flags()
        if flags & SHUT_DOWN and (ending := ENDINGS.get(flags >> REASON_SHIFT & 0xFF)):
            return ending
        return "been destroyed" if flags & DYING else None

    def has_config(self) -> bool:
        """Whether libxl has the guest's config.

        It has none while the guest is being built, or after rename-restart has given the guest another UUID.
        """
        return self._userdata_path("libxl-json").exists()

    def required_layers(self) -> set[str]:
        """Returns the layers in xenveil.require= on the kernel command line of the guest's config."""
        return set(command_line.required_layers(self._build_info("cmdline") or ""))

    def guest_report(self) -> dict[str, bool]:
        """Which layers the guest says are in force. It can write anything there, and only "on" and "off" count."""
        xenstore, folder = store(), f"/local/domain/{self.id}/data/xenveil"
        if xenstore.read(f"{folder}/version") != GUEST_REPORT_VERSION:
            return {}
        said = {name: xenstore.read(f"{folder}/{name}") for name in GUEST_KEYS}
        return {name: word == "on" for name, word in said.items() if word in ("on", "off")}

    def module_report(self) -> str:
        """Returns the copy of /proc/adelie that the guest keeps in xenstore. The guest may have written anything."""
        xenstore, stem = store(), f"/local/domain/{self.id}/data/xenveil/adelie"
        parts = xenstore.read(f"{stem}-parts") or ""
        count = min(int(parts), MAX_MODULE_PARTS) if re.fullmatch("[0-9]{1,9}", parts) else 0
        return "".join(xenstore.read(f"{stem}-{number}") or "" for number in range(count))

    def wake_modules(self) -> None:
        """Has the guest move its modules once, which it does not do by itself while they are idle."""
        store().write(f"/local/domain/{self.id}/control/xenveil-audit", "")

    def settings(self) -> dict[str, str]:
        """Returns xenveil's keys in the guest's config, and the policy's defaults, without their prefixes."""
        extra = self._build_info("extra") or []
        pairs = (item.removeprefix("xenveil.").partition("=") for item in extra if item.startswith("xenveil."))
        return {key.removeprefix("default."): value for key, _, value in pairs}

    def layout(self) -> LayoutRecord | None:
        record = self._userdata("xenveil-layout")
        try:
            return None if record is None else LayoutRecord.parse(record)
        except ValueError:
            raise XenveilError(f"domain {self.id} has a corrupt layout record: restart the guest") from None

    def kernel(self) -> Path | None:
        path = self._build_info("kernel")
        return Path(path) if path else None

    def ramdisk(self) -> Path | None:
        path = self._build_info("ramdisk")
        return Path(path) if path else None

    def boot_ramdisk(self) -> Path | None:
        """Returns the ramdisk, unless the guest runs another program than its init."""
        return None if "rdinit=" in (self._build_info("cmdline") or "") else self.ramdisk()

    def layout_time(self) -> int:
        """When libxl wrote the layout record, in seconds since the epoch."""
        return int(self._userdata_path("xenveil-layout").stat().st_mtime)


DOM0 = Domain(0, "Domain-0", "")


def guests() -> list[Domain]:
    xenstore = store()
    found = []
    for domid in sorted(int(name) for name in xenstore.children("/local/domain") if name.isdecimal()):
        name, vm = (xenstore.read(f"/local/domain/{domid}/{key}") for key in ("name", "vm"))
        if domid and name is not None and vm:
            found.append(Domain(domid, name, vm.rpartition("/")[2]))
    return found


def named(wanted: str) -> Domain | None:
    """Returns the guest of that name, if there is one. As in xl, a number is a domain's id and not a name."""
    by_id = wanted.isascii() and wanted.isdecimal()
    return next(
        (each for each in guests() if (str(each.id) == wanted.lstrip("0") if by_id else each.name == wanted)), None
    )


def find_running(wanted: str) -> Domain | None:
    """Works like named(), but returns None instead of failing where Xen cannot be asked."""
    try:
        return named(wanted)
    except XenveilError:
        return None


def find(wanted: str) -> Domain:
    if domain := named(wanted):
        return domain
    if wanted in ("0", DOM0.name):
        raise XenveilError("dom0 is trusted and has no layers: name a guest")
    raise XenveilError(f"there is no guest {wanted!r}: 'xl list' shows those that are running")
