# SPDX-License-Identifier: GPL-2.0-only
"""plan.py VMLINUX MAP OUTPUT: writes the shuffle plan, whose format is in the loader's plan.h."""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import tables
from link import Link, PlanError, Ref
from xenveil import XenveilError

VERSION = 1
MAX_UNITS = 1_000_000
MAX_ROWS = 0xFFFF
REF_GAP = 0x7FF
REF_RELATIVE = 0x800
REF_UNIT_SHIFT = 12
REF_BRIDGE = 0xFFFFF << REF_UNIT_SHIFT | REF_GAP


def pack_refs(refs: list[Ref]) -> Iterator[int]:
    last = 0
    for ref in sorted(refs):
        bridges, gap = divmod(ref.position - last, REF_GAP)
        yield from [REF_BRIDGE] * bridges
        yield ref.unit << REF_UNIT_SHIFT | REF_RELATIVE * ref.relative | gap
        last = ref.position


def make_plan(link: Link) -> bytes:
    if len(link.units) > MAX_UNITS:
        raise PlanError(f"the kernel has more than {MAX_UNITS:,} functions")
    code, symbols = tables.code(link), tables.kallsyms(link)
    exceptions, fixups = tables.exceptions(link)
    others = [exceptions, symbols.offsets, symbols.names, *tables.orc(link), *tables.ftrace_sites(link)]
    everything = [code, *sorted(others)]
    for table in everything:
        if max(table.rows) > MAX_ROWS:
            unit = link.units[table.rows.index(max(table.rows))]
            raise PlanError(f"{unit.name} of {unit.file} is too large")

    refs = list(pack_refs(link.refs + fixups))
    header = (
        *(VERSION, len(link.units), len(everything), len(refs), link.position(link.symbols["fgkaslr_shuffled"])),
        *(symbols.total, symbols.first, everything.index(symbols.offsets), everything.index(symbols.names)),
        *(link.position(link.symbols[f"kallsyms_{name}"]) for name in ("names", "markers", "seqs_of_names")),
    )
    return b"".join(
        [
            struct.pack(f"<{len(header)}I", *header),
            *(struct.pack("<III", table.position, table.row_size, table.key) for table in everything),
            *(struct.pack(f"<{len(table.rows)}H", *table.rows) for table in everything),
            struct.pack(f"<{len(refs)}I", *refs),
        ]
    )


if __name__ == "__main__":
    vmlinux, link_map, output = map(Path, sys.argv[1:])
    try:
        output.write_bytes(make_plan(Link(vmlinux, link_map)))
    except (PlanError, XenveilError, OSError) as error:
        sys.exit(f"error: no shuffle plan: {error}. Change that code, or disable CONFIG_XENVEIL_FGKASLR.")
