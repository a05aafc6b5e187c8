# SPDX-License-Identifier: GPL-2.0-only
"""Links the stubs into a module. ld cannot do that, because they refer to the module's local symbols."""

from collections.abc import Mapping

from relocatable import STT_SECTION, Relocatable, Symbol


def merge(module: Relocatable, stubs: Relocatable, targets: Mapping[str, tuple[Symbol, int]]) -> None:
    """`targets` maps undefined symbols of the stubs to what they stand for: a symbol of the module, and an addend."""
    bound: dict[Symbol, tuple[Symbol, int]] = {}
    known = {each.name: (each, 0) for each in module.symbols if not each.is_local} | dict(targets)
    unwanted = (".discard", ".orc_header", ".note")
    kept = {each for each in stubs.sections if each.is_loaded and each.data and not each.name.startswith(unwanted)}
    twins = {each.name: each for each in module.sections}
    starts = {each.section: each for each in module.symbols if each.type == STT_SECTION}
    offsets = {}

    for section in filter(kept.__contains__, stubs.sections):
        if twin := twins.get(section.name):
            offsets[section] = len(twin.data)
            for relocation in section.relocations:
                relocation.offset += len(twin.data)
            twin.data += section.data
            twin.relocations += section.relocations
        else:
            module.sections.append(section)

    for symbol in stubs.symbols[1:]:
        if not symbol.section and symbol.name in known:
            bound[symbol] = known[symbol.name]
        elif symbol.section in offsets:
            bound[symbol] = starts[twins[symbol.section.name]], offsets[symbol.section] + symbol.value
        elif symbol.section in kept or not symbol.is_local:
            module.symbols.append(symbol)

    for relocation in (each for section in kept for each in section.relocations):
        relocation.symbol, distance = bound.get(relocation.symbol, (relocation.symbol, 0))
        relocation.addend += distance
