# SPDX-License-Identifier: MIT
"""How much of one build's code an attacker can know from other builds."""

import tempfile
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from support.census import Census, compile_scanner
from support.subjects import small_kernel
from xenveil_lab.common import progress

SEEDS = range(1, 6)
SMALLEST_FUNCTION = 64
AFTER_RETURN = 64


@dataclass
class Gadgets:
    """The gadgets of one build's diversified code, as each measure identifies them."""

    by_address: set[Hashable]
    by_address_and_function: set[Hashable]
    by_offset: set[Hashable]
    after_calls: dict[Hashable, set[Hashable]]


def collect(census: Census, scanner: Path) -> Gadgets:
    hashes, calls = census.scan(scanner)
    homes = {at: function for at in hashes if (function := census.function_at(at)) and function.diversified}

    # Lifting shuffles calls, so a call can be matched across builds only if it is the caller's only one to that callee.
    sites: dict[Hashable, list[int]] = {}
    for at, target in calls.items():
        caller, callee = census.function_at(at - 1), census.function_at(target)
        if caller and callee and caller.diversified and callee.name[1] != "__fentry__":
            sites.setdefault((caller.name, callee.name), []).append(at)

    def after(at: int) -> set[Hashable]:
        caller = census.function_at(at - 1)
        return {(step, hashes[at + step]) for step in range(1, AFTER_RETURN + 1) if homes.get(at + step) is caller}

    return Gadgets(
        {(at, hashes[at]) for at in homes},
        {(at, home.name, hashes[at]) for at, home in homes.items()},
        {(home.name, at - home.address, hashes[at]) for at, home in homes.items() if home.size >= SMALLEST_FUNCTION},
        {site: after(places[0]) for site, places in sites.items() if len(places) == 1},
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
