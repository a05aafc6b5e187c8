# SPDX-License-Identifier: MIT
"""Which layers are in force in a guest, from what Xen and the domain builder did, and from what the guest says."""

from typing import Literal, TypedDict, cast

from ..kernel import entropy
from . import moving_modules
from .domains import Domain
from .hypervisor import STATES, Hypervisor
from .layouts import LayoutRecord


class Layer(TypedDict):
    requested: bool
    active: bool
    source: Literal["builder", "xen", "guest"]


class KaslrLayer(Layer, entropy.BaseEntropy, total=False):
    mode: str


class FgkaslrLayer(Layer, entropy.OrderEntropy):
    pass


class KhideGuestReport(TypedDict):
    readable_executable_pages: int
    tables_hidden: bool


class KhideCounters(TypedDict, total=False):
    """A report has these unless KHide is off."""

    hidden_pages: int
    declared_data_bytes: int
    patch_sites: int
    memory_bytes: int
    memory_limit_bytes: int
    emulated_reads: int
    refused_writes: int
    refused_other: int
    patches: int
    guest_reported: KhideGuestReport


class KhideLayer(Layer, KhideCounters):
    state: str


class IntegrityCounters(TypedDict, total=False):
    """A report has these unless integrity is off."""

    constant_pages: int
    refused_fetches: int
    refused_writes: int
    refused_registers: int


class IntegrityLayer(Layer, IntegrityCounters):
    state: str


class GuestLayer(Layer):
    """A layer that dom0 knows of only by the guest's word."""

    reported: bool


class AdelieLayer(GuestLayer, moving_modules.ModulesReport):
    pass


class Layers(TypedDict):
    kaslr: KaslrLayer
    fgkaslr: FgkaslrLayer
    diversity: GuestLayer
    khide: KhideLayer
    lazarus: GuestLayer
    flare: GuestLayer
    adelie: AdelieLayer
    integrity: IntegrityLayer


def by_name(layers: Layers) -> dict[str, Layer]:
    """For loops over all layers: mypy cannot tell that every value of a TypedDict has the same base."""
    return cast(dict[str, Layer], layers)


def _kaslr(layout: LayoutRecord | None, settings: dict[str, str]) -> KaslrLayer:
    layer: KaslrLayer = {
        "requested": settings.get("kaslr", "off") != "off",
        "active": bool(layout),
        "source": "builder",
    }
    if not layout:
        return layer
    return {**layer, "mode": layout.mode, **entropy.of_base(layout.virtual_slots, layout.physical_slots)}


def _fgkaslr(layout: LayoutRecord | None, settings: dict[str, str]) -> FgkaslrLayer:
    units = layout.units if layout else 0
    layer: FgkaslrLayer = {"requested": settings.get("kaslr") == "function", "active": bool(units), "source": "builder"}
    return {**layer, **entropy.of_order(units)} if units else layer


def _khide(status: dict[str, int], settings: dict[str, str], tables_hidden: bool) -> KhideLayer:
    state = STATES[status["state"]]
    layer: KhideLayer = {
        "requested": settings.get("khide", "0") != "0",
        "active": state == "sealed",
        "source": "xen",
        "state": state,
    }
    if state == "off":
        return layer
    return {
        **layer,
        "hidden_pages": status["hidden_pages"],
        "declared_data_bytes": status["data_bytes"],
        "patch_sites": status["sites"],
        "memory_bytes": status["memory"],
        "memory_limit_bytes": status["allowance"],
        "emulated_reads": status["emulated_reads"],
        "refused_writes": status["refused_writes"],
        "refused_other": status["refused_other"],
        "patches": status["patches"],
        "guest_reported": {"readable_executable_pages": status["readable_pages"], "tables_hidden": tables_hidden},
    }


def _integrity(status: dict[str, int], settings: dict[str, str]) -> IntegrityLayer:
    state = STATES[status["state"]]
    layer: IntegrityLayer = {
        "requested": settings.get("integrity", "0") != "0",
        "active": state == "sealed",
        "source": "xen",
        "state": state,
    }
    if state == "off":
        return layer
    return {
        **layer,
        "constant_pages": status["constant_pages"],
        "refused_fetches": status["refused_fetches"],
        "refused_writes": status["refused_writes"],
        "refused_registers": status["refused_registers"],
    }


def of(domain: Domain, xen: Hypervisor) -> Layers:
    settings, layout, said = domain.settings(), domain.layout(), domain.guest_report()

    def reported(name: str) -> GuestLayer:
        return {"requested": False, "active": said.get(name, False), "source": "guest", "reported": name in said}

    layers: Layers = {
        "kaslr": _kaslr(layout, settings),
        "fgkaslr": _fgkaslr(layout, settings),
        "diversity": reported("diversity"),
        "khide": _khide(xen.khide_status(domain.id), settings, said.get("khide-tables", False)),
        "lazarus": reported("lazarus"),
        "flare": reported("flare"),
        "adelie": {**reported("adelie"), **moving_modules.parse(domain.module_report() if "adelie" in said else "")},
        "integrity": _integrity(xen.integrity_status(domain.id), settings),
    }
    for name in domain.required_layers() & layers.keys():
        layer = by_name(layers)[name]
        # "xenveil randomize" or the kernel's decompressor can do the builder's work. A kernel that writes a report
        # also obeys xenveil.require=, so it would not run without the layer.
        if layer["source"] == "builder" and said and not layer["requested"] and not layer["active"]:
            layer["active"], layer["source"] = True, "guest"
        layer["requested"] = True
    return layers
