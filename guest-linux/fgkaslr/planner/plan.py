# SPDX-License-Identifier: GPL-2.0-only
"""plan.py VMLINUX MAP OUTPUT: writes the shuffle plan, whose format is in the loader's plan.h."""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import tables
from link import Link, PlanError, Ref
from plan_format import PlanFormat
from xenveil import XenveilError

# The overlay copies the headers of hv/kaslr-loader/ to this folder of Linux's tree.
LOADER = Path(__file__).resolve().parent.parent / "loader"
MAX_ROWS = 0xFFFF


def pack_refs(form: PlanFormat, refs: list[Ref]) -> Iterator[int]:
    max_gap, relative, unit_shift = (form.number(f"PLAN_REF_{name}") for name in ("GAP", "RELATIVE", "UNIT_SHIFT"))
    # A reference with the highest unit number only bridges a gap.
    bridge = 0xFFFFFFFF >> unit_shift << unit_shift | max_gap
    last = 0
    for ref in sorted(refs):
        bridges, gap = divmod(ref.position - last, max_gap)
        yield from [bridge] * bridges
        yield ref.unit << unit_shift | relative * ref.relative | gap
        last = ref.position


def make_plan(form: PlanFormat, link: Link) -> bytes:
    if len(link.units) > (max_units := form.number("KASLR_MAX_UNITS")):
        raise PlanError(f"the kernel has more than {max_units:,} functions")
    code, symbols = tables.code(link), tables.kallsyms(link)
    exceptions, fixups = tables.exceptions(link)
    others = [exceptions, symbols.offsets, symbols.names, *tables.orc(link), *tables.ftrace_sites(link)]
    everything = [code, *sorted(others)]
    for table in everything:
        if max(table.rows) > MAX_ROWS:
            unit = link.units[table.rows.index(max(table.rows))]
            raise PlanError(f"{unit.name} of {unit.file} is too large")

    refs = list(pack_refs(form, link.refs + fixups))
    header = form.pack(
        "plan_header",
        version=form.number("PLAN_VERSION"),
        nr_units=len(link.units),
        nr_tables=len(everything),
        nr_refs=len(refs),
        flag=link.position(link.symbols["fgkaslr_shuffled"]),
        nr_symbols=symbols.total,
        first_symbol=symbols.first,
        symbol_table=everything.index(symbols.offsets),
        name_table=everything.index(symbols.names),
        names=link.position(link.symbols["kallsyms_names"]),
        markers=link.position(link.symbols["kallsyms_markers"]),
        name_index=link.position(link.symbols["kallsyms_seqs_of_names"]),
    )
    return b"".join(
        [
            header,
            *(
                form.pack("plan_table", position=table.position, row_size=table.row_size, key=form.key(table.key))
                for table in everything
            ),
            *(struct.pack(f"<{len(table.rows)}H", *table.rows) for table in everything),
            struct.pack(f"<{len(refs)}I", *refs),
        ]
    )


if __name__ == "__main__":
    vmlinux, link_map, output = map(Path, sys.argv[1:])
    try:
        output.write_bytes(make_plan(PlanFormat(LOADER), Link(vmlinux, link_map)))
    except (PlanError, XenveilError, OSError) as error:
        sys.exit(f"error: no shuffle plan: {error}. Change that code, or disable CONFIG_XENVEIL_FGKASLR.")
