# SPDX-License-Identifier: MIT
"""What xl makes of a config's keys, as far as it bears on the protection."""

import os
import re

from .. import LAYERS
from ..kernel import loader
from ..xen import rules
from . import xl_devices, xl_syntax
from .guest_config import (
    DEFAULT_MEMORY_MB,
    OWN_KEYS,
    PREFIX,
    ConfigError,
    Findings,
    GuestConfig,
    Text,
    closest,
    names_protection,
    quoted,
)
from .xl_keys import XL_KEYS

KNOWN_KEYS = XL_KEYS | set(OWN_KEYS)
# With a longer name, xl's log, xl-NAME.log.10, would exceed the 255 bytes of a file's name.
MAX_NAME = 245
# xl reads a number with strtol() in base 0.
NUMBER = re.compile(r"\s*([+-]?)(?:0[xX]0*([0-9a-fA-F]{1,16})|0+([0-7]{0,22})|([1-9][0-9]{0,18}))", re.A)
ALTP2M_MODES = ("disabled", "mixed", "external", "limited")
VIDEO_MB = {"none": 0, "cirrus": 8, "stdvga": 16, "qxl": 128}
BIOSES = ("unknown", "rombios", "seabios", "ovmf")


def to_number(text: str) -> int | None:
    match = NUMBER.fullmatch(text)
    if not match:
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    number = int(sign + (hexadecimal or decimal or octal or "0"), 16 if hexadecimal else 10 if decimal else 8)
    return number if -(2**63) <= number < 2**63 else None


def _remedy_for_key(key: str) -> str | None:
    """Returns the remedy for a key that xl ignores, or None if the key looks like a note for another tool."""
    if meant := closest(key, XL_KEYS):
        return f'did you mean "{meant}"?'
    if closest(key, ("require", *(name for name in LAYERS if name not in OWN_KEYS))) or names_protection(key):
        return f"the keys are {', '.join(OWN_KEYS)}; other layers are asked for by {PREFIX}require= in cmdline"
    return None


class _Reader:
    def __init__(self, data: bytes, findings: Findings):
        self._findings = findings
        self._assignments = xl_syntax.parse(data)
        self._keys = xl_syntax.resolve(self._assignments)

    def _text(self, key: str) -> Text | None:
        if key not in self._keys:
            return None
        value, line = self._keys[key].value, self._keys[key].line
        if isinstance(value, str):
            return Text(value, line)
        outcome = "refuses" if key in OWN_KEYS else "ignores"
        self._findings.error(f"{key} is a list, which xl {outcome}; give it a single value", line)
        return None

    def _number(self, key: str) -> int | None:
        if not (text := self._text(key)):
            return None
        number = None if self._keys[key].appends else to_number(text.value)
        if number is None:
            self._findings.error(
                f"xl ignores {key} = {quoted(text.value)}; give it a plain number, without a unit or +=", text.line
            )
        return number

    def _strings(self, key: str) -> list[Text]:
        if key not in self._keys:
            return []
        value, line = self._keys[key].value, self._keys[key].line
        if isinstance(value, str):
            self._findings.error(f"xl needs a list for {key}; put the value in [ ]", line)
            return []
        # xl's list ends at the first item that is no string.
        count = next((at for at, item in enumerate(value) if not isinstance(item, str)), len(value))
        if count < len(value):
            self._findings.error(f"xl ignores {key} from its nested list on; give it only strings", line)
        return [Text(str(item), line) for item in value[:count]]

    def _check_keys(self) -> None:
        seen: dict[str, int] = {}
        for key, _, line, appends, *_ in self._assignments:
            if key not in KNOWN_KEYS:
                if remedy := loader.near_miss(key):
                    self._findings.error(f"xl refuses the key {quoted(key)}; {remedy}", line)
                elif remedy := _remedy_for_key(key):
                    self._findings.error(f"xl ignores the key {quoted(key)}; {remedy}", line)
                else:
                    self._findings.warning(f"xl ignores the key {quoted(key)}; remove it, if no tool reads it", line)
            elif key in seen and not appends:
                self._findings.warning(f"this replaces the {key} of line {seen[key]}; keep only one", line)
            seen[key] = line

    def _choice(self, key: str, meanings: dict[str, str]) -> str | None:
        """xl accepts an abbreviation, and takes the first name that starts with it."""
        if not (text := self._text(key)):
            return None
        for name, meaning in meanings.items():
            if name.startswith(text.value):
                return meaning
        raise ConfigError(text.line, f"xl refuses {key} = {quoted(text.value)}; choose from {', '.join(meanings)}")

    def _type(self) -> str:
        kind = self._choice("type", {"hvm": "hvm", "pv": "pv", "pvh": "pvh"})
        builder = self._choice("builder", {"hvm": "hvm", "generic": "pv"})
        if kind and builder and kind != builder:
            raise ConfigError(self._keys["builder"].line, "builder contradicts type; remove builder")
        return "pvshim" if kind == "pvh" and self._number("pvshim") else kind or builder or "pv"

    def _cmdline(self) -> Text | None:
        whole, root, extra = self._text("cmdline"), self._text("root"), self._text("extra")
        if whole:
            for key, lost in ("root", root), ("extra", extra):
                if lost:
                    report = self._findings.error if names_protection(lost.value) else self._findings.warning
                    report(f"xl ignores {key} because there is a cmdline; move its text there", lost.line)
            return whole
        parts = [part for part in (root and Text(f"root={root.value}", root.line), extra) if part]
        return Text(" ".join(part.value for part in parts), parts[-1].line) if parts else None

    def _extra(self) -> list[Text]:
        extra = self._strings("device_model_args")
        for key in OWN_KEYS:
            if text := self._text(key):
                setting = f"{PREFIX}{key}={text.value}"
                extra.insert(0 if rules.setting_is_off(setting) else len(extra), Text(setting, text.line))
        for key in "device_model_args_pv", "device_model_args_hvm":
            for text in self._strings(key):
                if text.value.startswith(PREFIX):
                    self._findings.error(f"{key} goes to QEMU; put {quoted(text.value)} in its own key", text.line)
        return extra

    def _uses_altp2m(self) -> bool:
        if not (text := self._text("altp2m")):
            return False
        mode = dict(enumerate(ALTP2M_MODES)).get(number) if (number := to_number(text.value)) is not None else None
        mode = mode or text.value.lower()
        if mode not in ALTP2M_MODES:
            self._findings.error(f"xl refuses this altp2m; choose from {', '.join(ALTP2M_MODES)}", text.line)
        return mode in ALTP2M_MODES[1:]

    def _backends(self, disks: list[Text]) -> list[str]:
        cards = self._strings("vif")
        for card in cards:
            xl_devices.check_vif(card, self._findings)
        for disk in disks:
            xl_devices.check_disk(disk, self._findings)
        return [name for spec in cards + disks if (name := xl_devices.backend(spec.value))]

    def _memory_mb(self) -> int:
        memory, most = self._number("memory"), self._number("maxmem")
        if memory and most and memory > most:
            self._findings.warning("maxmem is below memory; raise it", self._keys["maxmem"].line)
            return most
        return next(size for size in (memory, most, DEFAULT_MEMORY_MB) if size is not None)

    def _video_mb(self) -> int:
        card, size = self._text("vga"), self._number("videoram")
        name = card.value if card else "stdvga" if self._number("stdvga") else "cirrus"
        return VIDEO_MB.get(name, 0) if size is None else size

    def _firmware(self) -> str | None:
        """Returns the key that chooses other firmware than SeaBIOS. As in xl, firmware= overrides bios=."""
        bios, firmware = self._text("bios"), self._text("firmware")
        chosen = named = bios.value.lower() if bios else "seabios"
        if bios and named not in BIOSES:
            self._findings.error(f"xl refuses bios = {quoted(bios.value)}; choose seabios or ovmf", bios.line)
        if firmware and firmware.value.lower() in BIOSES:
            chosen = firmware.value.lower()
        elif firmware and "uefi".startswith(firmware.value):
            chosen = "ovmf"
        if chosen in ("unknown", "seabios"):
            return "bios_path_override=" if self._text("bios_path_override") else None
        return "bios=" if chosen == named else "firmware="

    def _starts_grub(self, kernel: Text | None, bootloader: Text | None) -> bool:
        """For a guest that is not HVM, firmware= names a build of GRUB that takes the place of the kernel."""
        firmware = self._text("firmware")
        if not firmware and not kernel and not bootloader:
            self._findings.error("xl refuses a guest with neither kernel nor bootloader; add one")
        elif firmware and kernel:
            self._findings.error("xl refuses firmware beside kernel; remove one", firmware.line)
        elif firmware and not any(name.startswith(firmware.value) for name in ("pvgrub32", "pvgrub64")):
            self._findings.error('xl refuses this firmware; choose pvgrub64, or set type = "hvm"', firmware.line)
        return bool(firmware and not kernel and not bootloader)

    def _kernel(self, kind: str) -> Text | None:
        kernel = self._text("kernel")
        if kernel and kind == "hvm" and kernel.value.rpartition("/")[2] == "hvmloader":
            self._findings.warning("xl ignores this kernel, and boots the guest from its disk; remove it", kernel.line)
            return None
        return kernel

    def read(self) -> GuestConfig:
        self._check_keys()
        kind, name = self._type(), self._text("name")
        if not name:
            self._findings.error('xl refuses a guest without a name; add name = "..."')
        elif "/" in name.value or len(os.fsencode(name.value)) > MAX_NAME:
            remedy = f'use at most {MAX_NAME} bytes, and no "/"'
            self._findings.error(f"xl makes the domain, and then fails to name its log after it; {remedy}", name.line)
        kernel, bootloader = self._kernel(kind), self._text("bootloader")
        disks, devices = self._strings("disk"), self._strings("pci")
        if kind == "pvh" and devices:
            self._findings.error('Xen passes no PCI device to a PVH guest; use type = "hvm"', devices[0].line)
        return GuestConfig(
            format="xl",
            name=name.value if name else "",
            type=kind,
            memory_mb=self._memory_mb(),
            kernel=kernel,
            ramdisk=self._text("ramdisk"),
            cmdline=self._cmdline(),
            bootloader=bootloader,
            starts_grub=kind != "hvm" and self._starts_grub(kernel, bootloader),
            extra=self._extra(),
            no_hap=self._number("hap") == 0,
            nested_hvm=bool(self._number("nestedhvm")),
            altp2m=self._uses_altp2m(),
            altp2mhvm=kind == "hvm" and bool(self._number("altp2mhvm")),
            video_mb=self._video_mb() if kind == "hvm" else 0,
            firmware=self._firmware() if kind == "hvm" else None,
            backends=self._backends(disks),
            serves=bool(self._number("driver_domain")),
            disks=[spec.value for spec in disks],
            has_platform_pci=kind != "hvm" or self._number("xen_platform_pci") != 0,
            has_pci=bool(devices),
        )


def read(data: bytes, findings: Findings) -> GuestConfig:
    return _Reader(data, findings).read()
