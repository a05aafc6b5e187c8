# SPDX-License-Identifier: MIT
"""What a config hands to libxl, whichever format it came in, and what was found wrong with it."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import LAYERS, XenveilError
from ..kernel import command_line
from ..xen import rules

PREFIX = "xenveil."
OWN_KEYS = ("kaslr", "khide", "khide_memory", "integrity")
# libxl gives this much to a guest whose config names no memory.
DEFAULT_MEMORY_MB = 32
MAX_QUOTED = 80
SMART_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
LIBVIRT_SPELLINGS = {
    r'\b(kaslr|khide|integrity) = "?(\w+)"?': rf"<xen:arg value='{PREFIX}\1=\2'/>",
    r'\btype = "pvh"(,? without pvshim)?': "<os><type>xenpvh</type>",
    r"\bhap = 0": "<hap state='off'/>",
    r"\bkernel=": "<kernel>",
}


class ConfigError(XenveilError):
    """A fault after which nothing more can be read from the config."""

    def __init__(self, line: int | None, message: str):
        super().__init__(message)
        self.line = line


class Finding(NamedTuple):
    kind: str
    line: int | None
    message: str


class Findings(list[Finding]):
    def error(self, message: str, line: int | None = None) -> None:
        self.append(Finding("error", line, message))

    def warning(self, message: str, line: int | None = None) -> None:
        self.append(Finding("warning", line, message))

    def unknown(self, message: str, line: int | None = None) -> None:
        self.append(Finding("unknown", line, message))


class Text(NamedTuple):
    value: str
    line: int | None


@dataclass
class GuestConfig:
    format: str
    name: str
    type: str
    memory_mb: int
    kernel: Text | None
    ramdisk: Text | None
    cmdline: Text | None
    bootloader: Text | None
    # Whether firmware= names GRUB in place of a kernel.
    starts_grub: bool = False
    # The device model's arguments, libxl's b_info->extra, among which the settings travel.
    extra: list[Text] = field(default_factory=list)
    # These four rule out KHide.
    no_hap: bool = False
    nested_hvm: bool = False
    altp2m: bool = False
    altp2mhvm: bool = False
    # How much of an HVM guest's memory its display takes.
    video_mb: int = 0
    # The words by which an HVM guest asks for other firmware than SeaBIOS.
    firmware: str | None = None
    # The domains that serve its devices, and whether it serves any itself. Only an xl config gives these.
    backends: list[str] = field(default_factory=list)
    serves: bool = False
    has_pci: bool = False
    # Without this device an HVM guest finds none of Xen's disks.
    has_platform_pci: bool = True
    # For each disk, the text that has its name in the guest.
    disks: list[str] = field(default_factory=list)

    @property
    def boots_from_disk(self) -> bool:
        """Whether pygrub, GRUB or the firmware takes the kernel and its parameters from the guest's own disk."""
        return bool(self.bootloader) or not self.kernel or "grub" in self.kernel.value.rpartition("/")[2]

    @property
    def parameters(self) -> list[command_line.Parameter]:
        return command_line.parameters(self.cmdline.value if self.cmdline else "")

    def has_disk(self, name: str) -> bool:
        return any(names_device(disk, name) for disk in self.disks)

    def for_rules(self) -> rules.Config:
        conflicts = self.no_hap, self.nested_hvm, self.altp2m, self.altp2mhvm
        firmware = self.firmware.encode() if self.firmware else None
        return rules.Config(rules.TYPES.index(self.type), bool(self.kernel), *conflicts, firmware)

    def respell(self, message: str) -> str:
        """Rewrites the keys that a message spells in xl's syntax, if this config is libvirt's XML."""
        if self.format == "libvirt":
            for pattern, element in LIBVIRT_SPELLINGS.items():
                message = re.sub(pattern, element, message)
        return message


def quoted(text: str) -> str:
    return f'"{text[:MAX_QUOTED]}{"..." if len(text) > MAX_QUOTED else ""}"'


def closest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known word that a misspelt one was probably meant to be."""
    return next(iter(difflib.get_close_matches(word[:MAX_QUOTED].lower(), known, 1, 0.75)), None)


def names_device(disk: str, device: str) -> bool:
    return bool(re.search(rf"\b{re.escape(device)}\b", disk))


def names_protection(word: str) -> bool:
    return bool(re.search(f"(?<![a-z])(xenveil|{'|'.join(LAYERS)})", word, re.I))


def foreign_character(text: str) -> str | None:
    """Names the first character that an editor or a web page may have slipped in."""
    found = next((c for c in text if not " " <= c <= "~" and c not in "\t\r\n"), None)
    if found is None:
        return None
    if found == "\ufeff":
        return "there is a byte order mark (BOM); save the file as UTF-8 without one"
    if "\udc80" <= found <= "\udcff":
        return f"the byte {ord(found) & 0xFF:#x} is not UTF-8; save the file as UTF-8, with plain quotes and spaces"
    name = f"U+{ord(found):04X} ({unicodedata.name(found, 'a control character').lower()})"
    if found in SMART_QUOTES:
        return f"{name} is a smart quote; type a plain \" or ' instead"
    return f"there is a {name}; " + ("type a plain space instead" if found.isspace() else "remove or retype it")
