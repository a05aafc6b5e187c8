# SPDX-License-Identifier: MIT
"""xenveil inspect: what a kernel image supports, and with how much entropy."""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from ..kernel import entropy, kernel_file, loader
from . import options

REPORT_VERSION = 1
DEFAULT_MEMORY_MB = 1024


class LayerSupport(entropy.BaseEntropy, entropy.OrderEntropy):
    supported: bool
    # Only a layer that is not supported has a reason.
    reason: NotRequired[str]
    # The first of these comes with kaslr's entropy, and the second with fgkaslr's.
    memory_mb: NotRequired[int]
    shuffled_bytes: NotRequired[int]


class InspectReport(TypedDict):
    version: int
    format: Literal["bzimage", "elf"]
    compression: str | None
    signed: bool
    release: str | None
    build_id: str
    loaded_bytes: int
    pvh: bool
    randomized: bool
    layers: dict[str, LayerSupport]


def _kaslr(kernel: loader.LoadableKernel, memory_mb: int) -> LayerSupport:
    kernel.check_relocatable()
    kernel.load(0)
    layout = kernel.place(memory_mb << 20, bytes(loader.SEED_SIZE))
    return {**_supported(), **entropy.of_base(layout.virtual_slots, layout.physical_slots), "memory_mb": memory_mb}


def _fgkaslr(kernel: loader.LoadableKernel) -> LayerSupport:
    kernel.check_relocatable()
    plan = kernel.plan()
    kernel.load(0, loader.draw_order(plan, bytes(loader.SEED_SIZE)))
    return {**_supported(), **entropy.of_order(plan.nr_units), "shuffled_bytes": sum(loader.unit_sizes(plan))}


def _supported() -> LayerSupport:
    return {"supported": True}


def _unsupported(reason: object) -> LayerSupport:
    return {"supported": False, "reason": str(reason)}


def collect(path: Path, memory_mb: int | None) -> InspectReport:
    kernel, bzimage = kernel_file.read(path)
    layers: dict[str, LayerSupport] = {}
    for name, examine in (
        ("kaslr", partial(_kaslr, kernel, memory_mb or DEFAULT_MEMORY_MB)),
        ("fgkaslr", partial(_fgkaslr, kernel)),
    ):
        try:
            layers[name] = examine()
        except loader.LoaderError as refusal:
            if refusal.is_damage:
                raise
            layers[name] = _unsupported(refusal)
    for name, bit in loader.DECLARED_LAYERS.items():
        missing = _unsupported(f"it needs CONFIG_XENVEIL_{name.upper()}=y")
        layers[name] = _supported() if kernel.image.layers & bit else missing
    return {
        "version": REPORT_VERSION,
        "format": "bzimage" if bzimage else "elf",
        "compression": bzimage.compression.name if bzimage else None,
        "signed": bool(bzimage and bzimage.signed),
        "release": bzimage.release if bzimage else None,
        "build_id": kernel.build_id,
        "loaded_bytes": kernel.size,
        "pvh": kernel_file.supports_pvh(kernel),
        "randomized": kernel.image.randomized,
        "layers": layers,
    }


def render(report: InspectReport) -> Iterator[str]:
    traits = [
        "bzImage" if report["format"] == "bzimage" else "ELF file",
        report["compression"],
        "signed" if report["signed"] else None,
        "already randomized" if report["randomized"] else None,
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_kernel_file(parser)
    options.add_json(parser)
    meaning = f"the guest's memory (default: {DEFAULT_MEMORY_MB})"
    parser.add_argument("--memory", type=options.number("MiB"), metavar="MIB", help=meaning)


def run(args: argparse.Namespace) -> None:
    report = collect(args.kernel, args.memory)
    options.print_report(args, report, render(report))
