# SPDX-License-Identifier: MIT
"""Which layers a config and its kernel would put in force. The rules are the toolstack's own."""

import os
from pathlib import Path
from typing import NamedTuple

from .. import XenveilError
from ..kernel import kernel_file, loader
from ..kernel.command_line import REQUIRE
from ..kernel.kernel_file import KernelFile
from ..xen import rules
from ..xen.host import Host
from .guest_config import Findings, GuestConfig, Text, quoted
from .kernel_parameters import KernelParameters
from .root_mount import RootMount

GZIP_MAGIC = b"\x1f\x8b"
MAX_UNZIPPED = 1 << 30
MAX_RAM = 512 << 30
# The builder leaves this much to hvmloader at the end of RAM.
HVM_MARGIN_MB = 2
PAGE = 4096
# With integrity, even the small kernel's constants take this much of khide_memory.
LEAST_CONSTANTS_MB = 4


class Verdict(NamedTuple):
    result: str
    detail: str = ""


YES = Verdict("yes")
KERNEL_UNSEEN = Verdict("unknown", "it depends on the kernel")


def _no(reason: object) -> Verdict:
    return Verdict("no", str(reason))


def _image_with_every_layer() -> loader.Image:
    """Stands in for a kernel that cannot be seen, so that only the config can rule a layer out."""
    image = loader.Image(layers=0xFFFFFFFF)
    image.relocs[-1].count = 1
    return image


class Forecast:
    def __init__(
        self, config: GuestConfig, asked: rules.Settings, parameters: KernelParameters, findings: Findings, host: Host
    ):
        self._config, self._facts, self._parameters = config, config.for_rules(), parameters
        self._asked, self._settings = asked, rules.complete_settings(asked, self._facts)
        self._findings, self._host = findings, host
        self._file: KernelFile | None = None
        self._refusal: XenveilError | None = None
        self._ramdisk_size = 0

    def _find(self, what: str, named: Text) -> Path | None:
        path = Path(named.value)
        if not path.is_absolute():
            self._findings.warning(f"the {what} is looked for where the toolstack runs; give its full path", named.line)
        # Path's methods would raise for a name that is too long, or a folder that we may not enter.
        is_file = os.path.isfile(path)  # noqa: PTH113
        if is_file and os.access(path, os.R_OK):
            return path
        if os.path.exists(path) and not is_file:  # noqa: PTH110
            self._findings.error(f"the {what} {quoted(named.value)} is not a file; check the path", named.line)
        elif os.geteuid() and (is_file or self._host.is_dom0):
            self._findings.unknown(f"the {what} {quoted(named.value)} cannot be read; use sudo", named.line)
        elif self._host.is_dom0:
            self._findings.error(f"there is no {what} {quoted(named.value)}; check the path", named.line)
        else:
            remedy = "name a copy with --kernel" if what == "kernel" else "run this on the host"
            self._findings.unknown(f"the {what} {quoted(named.value)} is not on this machine; {remedy}", named.line)
        return None

    def _measure_ramdisk(self, path: Path) -> None:
        """The builder unpacks a ramdisk that is in gzip, unless the guest is HVM, so the larger size counts."""
        with path.open("rb") as file:
            magic = file.read(len(GZIP_MAGIC))
            self._ramdisk_size = file.seek(0, os.SEEK_END)
            file.seek(max(self._ramdisk_size - 4, 0))
            unzipped = int.from_bytes(file.read(4), "little")
        if magic == GZIP_MAGIC and unzipped <= MAX_UNZIPPED and self._config.type != "hvm":
            self._ramdisk_size = max(self._ramdisk_size, unzipped)

    def _check_hvm_disk_boot(self) -> None:
        for lost in filter(None, (self._config.ramdisk, self._config.cmdline)):
            self._findings.error(
                "libxl refuses a ramdisk or a command line without a kernel; put them in the guest's boot menu",
                lost.line,
            )
        if self._settings.khide:
            self._findings.warning(
                "its boot loader leaves a readable copy of the kernel in memory; name the kernel in the config instead"
            )

    def _read_kernel(self, path: Path, given: bool) -> None:
        try:
            self._file = kernel_file.read(path)
        except XenveilError as refusal:
            if given:
                raise
            self._refusal = refusal
            if self._settings.layers:
                return
            if isinstance(refusal, loader.LoaderError) and refusal.is_unbootable and self._config.type != "hvm":
                self._findings.error(str(refusal), self._config.kernel.line if self._config.kernel else None)
            else:
                self._findings.unknown(f"what the kernel does: {refusal}")
            return
        if obstacle := rules.entry_obstacle(self._facts, kernel_file.supports_pvh(self._file.kernel)):
            self._findings.error(obstacle)
        if self._parameters.required and not self.obeys_require:
            self._findings.warning(f"this kernel ignores {REQUIRE}=, so nothing stops it on a stock Xen; use xenveil's")

    def _check_ramdisk(self) -> None:
        named = self._config.ramdisk
        root = RootMount(self._config, self._parameters, self._file.kernel if self._file else None, self._findings)
        root.check_modules_disk()
        if not named or not named.value:
            root.check_without_ramdisk()
        elif path := self._find("ramdisk", named):
            self._measure_ramdisk(path)
            # If the kernel is not Linux, its ramdisk need not be a cpio archive.
            if not self._refusal:
                root.check_with_ramdisk(path, named.line)

    def _check_room_as_linked(self, file: KernelFile) -> None:
        """The stock builder puts the kernel at its own address, then the ramdisk, and then a page of its own."""
        end, memory_mb = file.kernel.image.span.end, self._config.memory_mb
        needed = sum(-(-size // PAGE) * PAGE for size in (end, self._ramdisk_size, PAGE))
        if needed <= (memory_mb - self._config.video_mb) << 20:
            return
        # For a randomized kernel we name no size, as that would give its address away.
        remedy = f"raise memory= above {needed >> 20}"
        if file.kernel.image.randomized and not file.bzimage:
            remedy = f"raise memory=, or run 'xenveil randomize --memory {memory_mb}', which says what fits"
        beside = " beside its ramdisk" if end < memory_mb << 20 and self._ramdisk_size else ""
        self._findings.error(f"the guest's {memory_mb} MiB have no room for the kernel{beside}; {remedy}")

    def open_kernel(self, given: Path | None) -> None:
        config = self._config
        if config.type == "hvm" and not config.kernel:
            self._check_hvm_disk_boot()
        if config.starts_grub and (self._settings.layers or self._parameters.required):
            self._refusal = loader.error("GRUB")
        elif (config.bootloader and config.type != "hvm") or not config.kernel:
            unseen = "the parameters that its boot menu adds" if given else "its kernel; name a copy with --kernel"
            self._findings.unknown(f"the guest boots from its own disk, which hides {unseen}")
            if given:
                self._read_kernel(given, True)
        else:
            if path := given or self._find("kernel", config.kernel):
                self._read_kernel(path, bool(given))
            self._check_ramdisk()
            if self._file and not self._settings.kaslr:
                self._check_room_as_linked(self._file)

    @property
    def obeys_require(self) -> bool:
        return not self._file or bool(self._file.kernel.image.layers)

    def _by_builder(self, layer: str) -> Verdict:
        """Judges a layer that the settings turn on. The obstacles come in the order in which libxl looks for them."""
        if obstacle := rules.settings_obstacle(self._settings, layer) or rules.config_obstacle(self._facts, layer):
            return _no(obstacle)
        if self._host.is_dom0 and (obstacle := self._host.obstacle(layer)):
            return _no(obstacle)
        if self._refusal:
            return _no(self._refusal)
        if self._file and (obstacle := rules.kernel_obstacle(self._file.kernel.image, layer)):
            return _no(obstacle)
        try:
            if layer not in rules.ON_KHIDE:
                return self._randomized(layer == "fgkaslr")
            if self._settings.kaslr and not self._asked.kaslr:
                # KHide alone has made the builder draw a base, so it fails if that does.
                self._randomized(False)
            return self._khide(layer == "integrity")
        except loader.LoaderError as refusal:
            return _no(refusal)

    def _randomized(self, shuffled: bool) -> Verdict:
        taken_mb = self._config.video_mb + HVM_MARGIN_MB if self._config.type == "hvm" else 0
        ram_end = max(min((self._config.memory_mb - taken_mb) << 20, MAX_RAM), 0)
        memory = loader.guest_memory(ram_end, self._ramdisk_size, self._parameters.raw)
        if not self._file:
            return KERNEL_UNSEEN
        kernel, seed = self._file.kernel, bytes(loader.SEED_SIZE)
        if not self._file.bzimage and not kernel.image.randomized:
            raise loader.error("NOT_BZIMAGE")
        kernel.check_relocatable()
        kernel.load(0, loader.draw_order(kernel.plan(), seed) if shuffled else None)
        kernel.place_in(memory, seed)
        return YES

    def _khide(self, with_constants: bool) -> Verdict:
        for name in "retbleed", "indirect_target_selection":
            if "stuff" in self._parameters.values(name):
                return Verdict("unknown", f"the guest panics on a CPU that needs {name}=stuff; remove that parameter")
        if not self._file:
            return KERNEL_UNSEEN
        if self._file.kernel.image.plan:
            code = sum(loader.unit_sizes(self._file.kernel.plan()))
            if code > self._settings.khide_mb << 20:
                return _no(f"the kernel alone has over {code >> 20} MiB of code, so it panics; raise khide_memory")
            if with_constants and code > (self._settings.khide_mb - LEAST_CONSTANTS_MB) << 20:
                needed = (code >> 20) + LEAST_CONSTANTS_MB
                return _no(f"the kernel has over {needed} MiB of code and constants, so it panics; raise khide_memory")
        return YES

    def _without_builder(self, layer: str) -> Verdict:
        """Judges a layer that the settings leave off. The kernel may bring it, or 'xenveil randomize' may have."""
        # libxl grants a required layer only to a kernel that the loader can read.
        if layer in self._parameters.required and isinstance(self._refusal, loader.LoaderError):
            return _no(self._refusal)
        file, demands = self._file, self._parameters.demands
        image = file.kernel.image if file else _image_with_every_layer()
        if obstacle := rules.layer_obstacle(layer, demands, self._facts, self._settings, image):
            return _no(obstacle)
        if layer == "kaslr":
            if image.randomized:
                return Verdict("yes", "by 'xenveil randomize', and the same at every boot")
            return Verdict("unknown", "only by the kernel's own decompressor")
        if not file:
            return KERNEL_UNSEEN
        if layer == "fgkaslr" and not file.bzimage:
            return Verdict("unknown", "it depends on the mode of 'xenveil randomize'")
        if layer == "flare" and not self._parameters.turns_on(layer) and self.of("lazarus") == YES:
            return _no("lazarus leaves it nothing to hide")
        return YES

    def of(self, layer: str) -> Verdict:
        return self._by_builder(layer) if layer in self._settings.layers else self._without_builder(layer)
