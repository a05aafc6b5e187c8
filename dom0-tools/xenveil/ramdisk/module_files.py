# SPDX-License-Identifier: MIT
"""A kernel's installed modules, as depmod has indexed them."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import XenveilError, files
from ..elf import Elf
from ..kernel import compression
from ..kernel.streams import Reader

MAX_SIZE = 256 << 20
STRIP = "strip its debug information"
COMPRESSED_SUFFIXES = (".gz", ".xz", ".zst")
# These drivers ask for others by name while they run, and a driver domain loads modules only at its boot.
ASKED_FOR = {"iwlwifi": ("iwlmvm", "iwldvm"), "mac80211": ("ctr", "ccm", "ghash-generic", "gcm", "cmac")}
ADELIE_KEYS_SECTION = ".rodata..adelie"


def _name(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0].replace("-", "_")


def read(path: Path) -> bytes:
    """Returns the module unpacked. A guest that unpacked it by itself would keep a readable copy of its code."""
    data = bytes(files.read(path, MAX_SIZE, "the module", STRIP))
    if path.suffix not in COMPRESSED_SUFFIXES:
        return data
    source, module = Reader([data]), bytearray()
    try:
        if not (packed := compression.identify(data)):
            raise ValueError
        while source.skip_zeros():
            for piece in packed.stream(source):
                module += piece
                if len(module) > MAX_SIZE:
                    raise XenveilError(f"{str(path)!r} unpacks to over the limit of {MAX_SIZE >> 20} MiB; {STRIP}")
    except (*compression.DAMAGE, EOFError):
        raise XenveilError(f"the module {str(path)!r} is corrupt; install it again") from None
    return bytes(module)


def facts(module: bytes, key: str) -> list[str]:
    """Returns the values that modinfo would show for this key."""
    section = Elf(module).section(".modinfo")
    text = module[section.offset : section.offset + section.size].decode("latin-1") if section else ""
    return re.findall(f"(?:^|\0){key}=([^\0]*)", text)


def lacks(module: bytes) -> Iterator[tuple[str, str]]:
    """Yields each layer that the module lacks, and why. A kernel that requires the layer refuses the module."""
    if facts(module, "diversified") != ["Y"]:
        yield "diversity", "was built without the compiler plugin"
    elf = Elf(module)
    has_code = any(each.size and each.name.startswith(".text") for each in elf.sections)
    if has_code and not elf.section(ADELIE_KEYS_SECTION):
        yield "adelie", f"cannot move: {next(iter(facts(module, 'adelie_fixed')), 'it was not built to')}"


class ModuleFiles:
    def __init__(self, folder: Path):
        self._folder = folder
        try:
            index, built_in = (
                files.read_trusted(folder / name).decode("latin-1") for name in ("modules.dep", "modules.builtin")
            )
        except OSError as error:
            raise XenveilError(
                f"cannot read {error.filename!r}: {error.strerror}; as root, install the kernel's linux-modules"
                " package, or name its lib/modules/RELEASE with --modules"
            ) from None
        rows = (line.replace(":", " ").split() for line in index.splitlines())
        self._needs = {_name(row[0]): row[::-1] for row in rows if row}
        self._built_in = set(map(_name, built_in.split()))

    def has(self, name: str) -> bool:
        return _name(name) in self._needs or _name(name) in self._built_in

    def _lines(self, index: str) -> list[list[str]]:
        path = self._folder / index
        return [line.split() for line in path.read_text("latin-1").splitlines()] if path.exists() else []

    def for_device(self, modalias: str) -> list[str]:
        """Returns the drivers that udev would load for the device, after those that they want loaded first."""
        bus = modalias.partition(":")[0] + ":"
        aliases = (row for row in self._lines("modules.alias") if len(row) == 3 and row[1].startswith(bus))
        drivers = [name for _, pattern, name in aliases if fnmatch.fnmatchcase(modalias, pattern)]
        wishes = (" ".join(row[2:]) for row in self._lines("modules.softdep") if set(row[1:2]) & set(drivers))
        return [
            *(name for wish in wishes for name in wish.partition("post:")[0].split()[1:] if self.has(name)),
            *drivers,
        ]

    def in_order(self, names: Iterable[str]) -> list[Path]:
        """Returns the files of the named drivers that are not built in, each after those that it depends on."""
        paths = [path for name in names for path in self._needs.get(_name(name), ())]
        for path in paths:
            paths += [
                each
                for name in ASKED_FOR.get(_name(path), ())
                for each in self._needs.get(_name(name), ())
                if each not in paths
            ]
        return [self._folder / path for path in dict.fromkeys(paths)]
