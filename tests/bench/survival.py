# SPDX-License-Identifier: MIT
"""Prints how much of one build's code an attacker can know from other builds."""

import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from support import BUILD
from support.census import Census, compile_scanner
from support.memory_dump import Dump, Linked
from support.survival import Gadgets, measure, predicted, survivors
from xenveil_lab import Guest, Host
from xenveil_lab.common import progress

from .boot import bench_host


def column(builds: list[Gadgets]) -> dict[str, str]:
    total = sum(len(build.by_address) for build in builds) // len(builds)
    in_large = sum(len(build.by_offset) for build in builds) // len(builds)
    cells = {"Gadgets in a build": f"{total:,}"}
    for least in range(2, len(builds) + 1):
        cells[f"At one address in {least} or more builds"] = f"{survivors((b.by_address for b in builds), least):,}"
    cells["And in one function"] = f"{survivors((b.by_address_and_function for b in builds), len(builds)):,}"
    for least in sorted({2, len(builds)}):
        count = survivors((build.by_offset for build in builds), least)
        cells[f"At one offset in {least} or more builds"] = f"{count:,} ({count / in_large:.2%})"
    cells["Predicted behind a return address"] = f"{predicted(builds):.1%}"
    return cells


def located(host: Host, linked: Linked, gadgets: Collection[int], khide: int) -> dict[str, str]:
    """Reads each table out of a running guest, and counts the gadgets that start at one of its addresses."""
    with Guest(host, "bench", memory=96, kaslr="function", khide=khide) as guest:
        dump = Dump(guest, linked)
    running = {dump.running(address) for address in gadgets}
    places = {name: running & addresses for name, addresses in dump.read_tables().items()}
    counts = {"ORC": len(places["ORC"]), "any table": len(set.union(*places.values()))}
    return {f"Located by {name}": f"{count:,} ({count / len(running):.2%})" for name, count in counts.items()}


def report_located() -> None:
    progress("booting the guest kernel with khide = 0 and 1, and reading its tables (about 3 min)")
    with tempfile.TemporaryDirectory() as scratch:
        gadgets, _ = Census(BUILD / "guest/vmlinux").scan(compile_scanner(Path(scratch)))
    linked = Linked(BUILD / "guest")
    with bench_host() as host:
        off, on = (located(host, linked, gadgets, khide) for khide in (0, 1))
    print(f"\nThe guest kernel's {len(gadgets):,} gadgets, and what its memory says of them.\n")
    print("| | khide = 0 | khide = 1 |\n|---|--:|--:|")
    for name in off:
        print(f"| {name} | {off[name]} | {on[name]} |")


def report_undiversified() -> None:
    functions = Census(BUILD / "guest/vmlinux").functions
    sizes = Counter[str]()
    for function in functions:
        sizes[function.name[0]] += 0 if function.diversified else function.size
    print(f"\nNot diversified, of the guest kernel's {sum(each.size for each in functions):,} bytes in functions:\n")
    print("| Source | Bytes |\n|---|--:|")
    for name, size in (*(+sizes).most_common(), ("All", sizes.total())):
        print(f"| {name} | {size:,} |")


def main() -> None:
    report_located()
    plain, default = column(measure("plain")), column(measure("default"))
    print("\nGadgets in small kernels, each built with another seed.\n")
    print("| | Without the plugin | Default |\n|---|--:|--:|")
    for name in plain:
        print(f"| {name} | {plain[name]} | {default[name]} |")
    report_undiversified()
