# SPDX-License-Identifier: MIT
"""What changes when a guest's config becomes a protected one, in words that fit both of its formats."""

import re
import string
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from .. import XenveilError
from ..kernel import command_line
from ..kernel.command_line import MODULES_DISK, REQUIRE
from .guest_config import GuestConfig, names_device, quoted
from .protection import SWITCHES, Protection

MODULES_IMAGE = "modules.img"
# The kernel's initrd finds a root by these names.
KNOWN_ROOTS = re.compile(
    r"(PART)?(UUID|LABEL)=.+|/dev/(xvd[a-z]+[0-9]*|dm-[0-9]+|disk/by-(uuid|label)/.+|(?!disk/|md/)[\w+.-]+/[\w+.-]+)",
    re.A,
)
QUBES_ROOT = "/dev/mapper/dmroot"
NAME_THE_ROOT = "name it with --root, as in --root /dev/xvda1 or --root UUID=..."


class Wishes(NamedTuple):
    """What the operator asks for."""

    protection: Protection
    # The folder with the kernel, its initrd and its modules' disk.
    boot_files: Path
    root: str | None = None
    parameters: str = ""


class Conversion(NamedTuple):
    protection: Protection
    to_pvh: bool
    kernel: str
    ramdisk: str
    modules_image: str
    modules_device: str
    cmdline: str


def _name_of(word: str) -> str:
    return word.removeprefix('"').partition("=")[0]


def _check_root(config: GuestConfig, words: Iterable[str]) -> None:
    roots = [word.replace('"', "").partition("=")[2] for word in words if _name_of(word) == "root"]
    if not roots:
        hidden = "only the guest's own boot menu says" if config.boots_from_disk else "the config does not say"
        raise XenveilError(f"{hidden} which device is its root; {NAME_THE_ROOT}")
    if roots[-1] == QUBES_ROOT:
        raise XenveilError(
            f"only Qubes' own initrd assembles {QUBES_ROOT}; if a partition can be the root, {NAME_THE_ROOT}"
        )
    if not KNOWN_ROOTS.fullmatch(roots[-1]):
        raise XenveilError(
            f"xenveil's initrd cannot find the root {quoted(roots[-1])}; if it is on a disk, LVM or LUKS, "
            f"{NAME_THE_ROOT}"
        )


def _cmdline(config: GuestConfig, wishes: Wishes, device: str) -> str:
    words = command_line.raw_words(config.cmdline.value if config.cmdline else "")
    end = words.index("--") if "--" in words else len(words)
    own, for_init = words[:end], words[end:]

    own += [word for word in command_line.raw_words(wishes.parameters) if word not in own]
    root = f'root="{wishes.root}"' if " " in (wishes.root or "") else f"root={wishes.root}"
    if wishes.root and [word for word in own if _name_of(word) == "root"] != [root]:
        own = [root, *(word for word in own if _name_of(word) != "root")]
    _check_root(config, own)
    # Linux makes hvc0 the console by itself only in a PV guest. The last console is the one that asks for passphrases.
    if "console" not in map(_name_of, own):
        own += ["console=hvc0", "console=tty0"] if config.type == "hvm" else ["console=hvc0"]

    ours = [f"{MODULES_DISK}={device}", *wishes.protection.parameters()]
    stale = {*SWITCHES.values(), *(["pti=off"] if SWITCHES["lazarus"] in own else [])}
    own = [word for word in own if word in ours or not (word in stale or _name_of(word) in (REQUIRE, MODULES_DISK))]
    return " ".join([*own, *(word for word in ours if word not in own), *for_init])


def is_modules_disk(config: GuestConfig, text: str) -> bool:
    """Whether a disk's text names the one that an earlier run has added. Qubes has a modules.img of its own."""
    devices = [value for name, value in config.parameters if name == MODULES_DISK and value]
    return f"/{MODULES_IMAGE}" in text and any(names_device(text, device) for device in devices)


def _free_device(disks: Collection[str]) -> str:
    """Takes a name from the end, where it does not get in the way of the disks that an operator adds."""
    for letter in reversed(string.ascii_lowercase):
        if not any(re.search(rf"\b(xvd|hd|sd){letter}[0-9]*\b", disk) for disk in disks):
            return f"xvd{letter}"
    raise XenveilError("xvda to xvdz are all taken, and the modules need a disk; rename one of them to xvdaa")


def plan(config: GuestConfig, wishes: Wishes, disks: Collection[str]) -> Conversion:
    """disks has the text in which the config names each of the guest's own disks."""
    if config.type != "hvm" and config.has_pci:
        raise XenveilError("a protected guest cannot be PV, and a PVH guest gets no PCI device; make it HVM first")
    device = _free_device(disks)
    files = (str(wishes.boot_files / name) for name in ("vmlinuz", "initrd", MODULES_IMAGE))
    kernel, ramdisk, image = files
    to_pvh = config.type in ("pv", "pvshim")
    return Conversion(wishes.protection, to_pvh, kernel, ramdisk, image, device, _cmdline(config, wishes, device))
