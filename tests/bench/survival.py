# SPDX-License-Identifier: MIT
"""How much of one build's code an attacker can know from other builds."""

import tempfile
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from xenveil_lab import BUILD
from xenveil_lab.common import progress

from .census import Census, compile_scanner
from .subjects import small_kernel

SEEDS = range(1, 6)
SMALLEST_FUNCTION = 64
AFTER_RETURN = 64


@dataclass
class Gadgets:
    """Those of one build's diversified code, as each measure identifies them."""

    by_address: set[Hashable]
    by_offset: set[Hashable]
    after_calls: dict[Hashable, set[Hashable]]
    in_orc: int
    in_any_table: int


def collect(census: Census, scanner: Path) -> Gadgets:
    hashes, calls = census.scan(scanner)
    homes = {at: function for at in hashes if (function := census.function_at(at)) and function.diversified}

    # Lifting shuffles the calls, so only a function's one call to some other can be found again in another build.
    sites: dict[Hashable, list[int]] = {}
    for at, target in calls.items():
        caller, callee = census.function_at(at - 1), census.function_at(target)
        if caller and callee and caller.diversified and callee.name[1] != "__fentry__":
            sites.setdefault((caller.name, callee.name), []).append(at)

    def after(at: int) -> set[Hashable]:
        caller = census.function_at(at - 1)
        return {(step, hashes[at + step]) for step in range(1, AFTER_RETURN + 1) if homes.get(at + step) is caller}

    orc = census.places_in_orc()
    return Gadgets(
        {(at, hashes[at]) for at in homes},
        {(home.name, at - home.address, hashes[at]) for at, home in homes.items() if home.size >= SMALLEST_FUNCTION},
        {site: after(places[0]) for site, places in sites.items() if len(places) == 1},
        len(homes.keys() & orc),
        len(homes.keys() & (orc | census.places_in_other_tables())),
    )


def survivors(builds: Iterable[set[Hashable]], least: int) -> int:
    return sum(count >= least for count in Counter(gadget for build in builds for gadget in build).values())


def predicted(builds: list[Gadgets]) -> float:
    """Of the gadgets behind a return address, the share that the next build has at the same distance."""
    pairs = [
        (gadgets, other.after_calls[site])
        for one, other in pairwise(builds)
        for site, gadgets in one.after_calls.items()
        if site in other.after_calls
    ]
    return sum(len(ours & theirs) for ours, theirs in pairs) / sum(len(ours) for ours, _ in pairs)


def measure(setting: str) -> list[Gadgets]:
    progress(f"building and scanning {len(SEEDS)} {setting} kernels (about 4 min each the first time)")
    with tempfile.TemporaryDirectory() as scratch:
        scanner = compile_scanner(Path(scratch))
        return [collect(Census(small_kernel(setting, seed) / "vmlinux"), scanner) for seed in SEEDS]


def column(builds: list[Gadgets]) -> dict[str, str]:
    total = sum(len(build.by_address) for build in builds) // len(builds)
    in_large = sum(len(build.by_offset) for build in builds) // len(builds)
    cells = {"Gadgets in a build": f"{total:,}"}
    for least in range(2, len(builds) + 1):
        cells[f"At one address in {least} or more builds"] = f"{survivors((b.by_address for b in builds), least):,}"
    for least in sorted({2, len(builds)}):
        count = survivors((build.by_offset for build in builds), least)
        cells[f"At one offset in {least} or more builds"] = f"{count:,} ({count / in_large:.2%})"
    cells["Predicted behind a return address"] = f"{predicted(builds):.1%}"
    for name, count in ("ORC", builds[0].in_orc), ("any readable table", builds[0].in_any_table):
        cells[f"Located by {name}"] = f"{count:,} ({count / total:.1%})"
    return cells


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
    plain, default = column(measure("plain")), column(measure("default"))
    print("\nGadgets in small kernels, each built with another seed.\n")
    print("| | Without the plugin | Default |\n|---|--:|--:|")
    for name in plain:
        print(f"| {name} | {plain[name]} | {default[name]} |")
    report_undiversified()
