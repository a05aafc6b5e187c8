# SPDX-License-Identifier: MIT
"""xenveil driver-domain: writes a driver domain's kernel, ramdisk and xl config."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import LAYERS, XenveilError, driver_image, files, installation, kernel_file, loader
from .module_files import ModuleFiles

DEFAULT_MEMORY_MB = 256
SWITCHES = {"lazarus": "lazarus=off", "flare": "flare=off", "adelie": "adelie.period_ms=0"}
# xl's key for what dom0 gives to each kind, and how it is written.
DEVICE_KEYS = {"net": ("vif", "bridge=xenbr0"), "storage": ("disk", "vdev=xvda,target=/dev/vg/guests")}


@dataclass(frozen=True)
class Options:
    kind: str
    name: str
    kernel: Path | None = None
    modules: Path | None = None
    drivers: Sequence[str] = ()
    pci: Sequence[str] = ()
    vif: Sequence[str] = ()
    disk: Sequence[str] = ()
    memory_mb: int | None = None
    period_ms: int | None = None
    without: Sequence[str] = ()

    @property
    def layers(self) -> list[str]:
        off = {*self.without, "fgkaslr"} if "kaslr" in self.without else set(self.without)
        return [layer for layer in LAYERS if layer not in off]


def _string(text: object) -> str:
    if not str(text).isprintable():
        raise XenveilError(f"an xl config cannot hold {str(text)!r}; use printable characters")
    return '"{}"'.format(str(text).replace("\\", "\\\\").replace('"', '\\"'))


def _cmdline(options: Options) -> Iterator[str]:
    yield "console=hvc0 quiet"
    if options.layers:
        yield f"xenveil.require={','.join(options.layers)}"
    if options.period_ms:
        yield f"adelie.period_ms={options.period_ms}"
    yield from (switch for layer, switch in SWITCHES.items() if layer not in options.layers)


def _config(options: Options, stem: Path) -> Iterator[str]:
    layers, hvm = options.layers, bool(options.pci) or options.kind == "usb"
    yield f"# From 'xenveil driver-domain {options.kind}'. Its clients' devices have backend={options.name}."
    yield f"name = {_string(options.name)}"
    yield f"type = {_string('hvm' if hvm else 'pvh')}"
    yield "driver_domain = 1"
    yield f"memory = {options.memory_mb or DEFAULT_MEMORY_MB}"
    yield f"kernel = {_string(f'{stem}.vmlinuz')}"
    yield f"ramdisk = {_string(f'{stem}.initrd')}"
    yield f"cmdline = {_string(' '.join(_cmdline(options)))}"
    yield f"kaslr = {_string('function' if 'fgkaslr' in layers else 'base' if 'kaslr' in layers else 'off')}"
    yield f"khide = {'khide' in layers:d}"
    if hvm:
        yield from ('vga = "none"', "vnc = 0")
    for key, values in ("pci", options.pci), ("vif", options.vif), ("disk", options.disk):
        if values:
            yield f"{key} = [{', '.join(map(_string, values))}]"
    if not (options.pci or options.vif or options.disk):
        key, example = DEVICE_KEYS.get(options.kind, ("pci", "00:14.0"))
        yield f"# It has no device yet. For example: {key} = [{_string(example)}]"


def _release(path: Path, layers: Sequence[str]) -> str:
    """Of a kernel that has these layers."""
    kernel, bzimage = kernel_file.read(path)
    if not bzimage or not bzimage.release:
        raise XenveilError(f"{str(path)!r} does not say which release it is; use the bzImage (vmlinuz)")
    if "kaslr" in layers:
        kernel.check_relocatable()
    lacks = [name for name, bit in loader.DECLARED_LAYERS.items() if not kernel.image.layers & bit]
    if missing := [name for name in layers if name in lacks or (name == "fgkaslr" and not kernel.image.plan)]:
        raise XenveilError(
            f"the kernel lacks {', '.join(missing)}; use xenveil's guest kernel, or add --without {','.join(missing)}"
        )
    return bzimage.release


@contextlib.contextmanager
def _all_or_nothing(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files go into that one if the block succeeds."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".xenveil.") as name:
            yield Path(name)
            written = sorted(Path(name).iterdir(), reverse=True)
            if taken := [folder / path.name for path in written if (folder / path.name).is_dir()]:
                raise XenveilError(f"{str(taken[0])!r} is a folder; move it, or choose another --name")
            for path in written:
                path.replace(folder / path.name)
        made.clear()
    except OSError as error:
        raise XenveilError(f"cannot write to {str(folder)!r}: {error.strerror}; choose another folder") from None
    finally:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()


def write(options: Options, output: Path) -> str:
    """Returns what was done."""
    if options.period_ms and "adelie" not in options.layers:
        raise XenveilError("--period has no meaning without adelie; drop one of them")
    stem = Path(os.path.abspath(output)) / options.name
    config = "".join(f"{line}\n" for line in _config(options, stem)).encode()
    kernel = options.kernel or installation.newest_kernel()
    release = _release(kernel, options.layers)
    modules = ModuleFiles(options.modules or installation.modules_of(kernel, release))
    image = driver_image.build(options.kind, modules, release, options.drivers, options.layers)

    target = Path(f"{stem}.cfg")
    differs = target.is_file() and target.read_bytes() != config
    with _all_or_nothing(stem.parent) as scratch:
        files.write_secret(scratch / f"{stem.name}.vmlinuz", [kernel.read_bytes()])
        files.write_secret(scratch / f"{stem.name}.initrd", image.pack())
        (scratch / (target.name + ".new" * differs)).write_bytes(config)
    if differs:
        return f"Wrote the image. {target} differs and stays as it is; the new config is {target}.new"
    return f"Wrote {target} and its image, with Linux {release}. Start it with 'xenveil start'."
