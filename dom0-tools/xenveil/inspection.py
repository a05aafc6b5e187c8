# SPDX-License-Identifier: MIT
"""xenveil inspect: what a kernel image supports, and with how much entropy."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from . import Report, entropy, kernel_file, loader, randomize

REPORT_VERSION = 1
DEFAULT_MEMORY_MB = 1024


def _kaslr(kernel: loader.Kernel, memory_mb: int) -> Report:
    kernel.check_relocatable()
    kernel.load(0)
    layout = kernel.place(memory_mb << 20, bytes(loader.SEED_SIZE))
    return entropy.of_base(layout.virtual_slots, layout.physical_slots) | {"memory_mb": memory_mb}


def _fgkaslr(kernel: loader.Kernel) -> Report:
    kernel.check_relocatable()
    plan = kernel.plan()
    kernel.load(0, loader.draw_order(plan, bytes(loader.SEED_SIZE)))
    return entropy.of_order(plan.nr_units) | {"shuffled_bytes": sum(loader.unit_sizes(plan))}


def _unsupported(reason: object) -> Report:
    return {"supported": False, "reason": str(reason)}


def collect(path: Path, memory_mb: int | None) -> Report:
    kernel, bzimage = kernel_file.read(path)
    layers: Report = {}
    for name, examine in (
        ("kaslr", partial(_kaslr, kernel, memory_mb or DEFAULT_MEMORY_MB)),
        ("fgkaslr", partial(_fgkaslr, kernel)),
    ):
        try:
            layers[name] = {"supported": True, **examine()}
        except loader.LoaderError as refusal:
            if refusal.is_damage:
                raise
            layers[name] = _unsupported(refusal)
    for name, bit in loader.DECLARED_LAYERS.items():
        missing = _unsupported(f"it needs CONFIG_XENVEIL_{name.upper()}=y")
        layers[name] = {"supported": True} if kernel.image.layers & bit else missing
    return {
        "version": REPORT_VERSION,
        "format": "bzimage" if bzimage else "elf",
        "compression": bzimage and bzimage.compression.name,
        "signed": bool(bzimage and bzimage.signed),
        "release": bzimage and bzimage.release,
        "build_id": kernel.build_id,
        "loaded_bytes": kernel.size,
        "pvh": randomize.supports_pvh(kernel),
        "randomized": kernel.image.randomized,
        "layers": layers,
    }


def render(report: Report) -> Iterator[str]:
    traits = [
        "bzImage" if report["format"] == "bzimage" else "ELF file",
        report["compression"],
        report["signed"] and "signed",
        report["randomized"] and "already randomized",
        f"{math.ceil(report['loaded_bytes'] / 2**20)} MiB when loaded",
    ]
    yield f"Linux {report['release'] or 'kernel'}: {', '.join(filter(None, traits))}"
    yield f"  {'build id':11}{report['build_id'] or 'none'}"
    yield f"  {'pvh':11}{'yes' if report['pvh'] else 'no: as a PVH guest it needs CONFIG_XEN_PVH=y'}"
    details = {
        "kaslr": f"yes: {entropy.BASE_TEXT} in a guest of {{memory_mb}} MiB",
        "fgkaslr": f"yes: {entropy.ORDER_TEXT}",
        "diversity": "yes, by its own word",
    }
    for name, layer in report["layers"].items():
        answer = details.get(name, "yes").format(**layer) if layer["supported"] else f"no: {layer['reason']}"
        yield f"  {name:11}{answer}"
