# SPDX-License-Identifier: MIT
"""Reads a guest's untrusted report on Adelie. Lines that are not as docs/adelie.md has them are ignored."""

import math
import re
from collections.abc import Iterator
from typing import Literal, NotRequired, TypedDict

from .. import printable

MAX_MODULES = 2047
FULL_BITS = 32

SUMMARY = ("period_ms", "places", "stacks", "stack_misses")
COUNTERS = ("moves", "period_us", "generations", "oldest_us")


class FixedModule(TypedDict):
    moving: Literal[False]
    reason: str


class MovingModule(TypedDict):
    moving: Literal[True]
    moves: int
    period_us: int
    generations: int
    oldest_us: int
    late_moves: NotRequired[int]


class ModulesReport(TypedDict):
    modules: dict[str, FixedModule | MovingModule]
    # These four come from the summary line, so a report has all of them or none.
    entropy_bits: NotRequired[float]
    period_ms: NotRequired[int]
    stacks: NotRequired[int]
    stack_misses: NotRequired[int]


def _numbers(text: str, names: tuple[str, ...]) -> dict[str, int] | None:
    """Returns a line's NAME=NUMBER pairs, or None if one of these names is missing. A later kernel may add others."""
    found = dict(re.findall(r"(?<!\S)(\w+)=([0-9]{1,20})(?!\S)", text))
    return {name: int(value) for name, value in found.items()} if found.keys() >= set(names) else None


def parse(text: str) -> ModulesReport:
    report: ModulesReport = {"modules": {}}
    for line in text.split("\n")[: MAX_MODULES + 1]:
        name, _, rest = line.partition(" ")
        if name == "*" and (summary := _numbers(rest, SUMMARY)):
            report["entropy_bits"] = round(math.log2(max(summary["places"], 1)), 1)
            report["period_ms"] = summary["period_ms"]
            report["stacks"] = summary["stacks"]
            report["stack_misses"] = summary["stack_misses"]
        elif not re.fullmatch(r"\w{1,55}", name, re.ASCII):
            continue
        elif rest.startswith("fixed: "):
            report["modules"][name] = {"moving": False, "reason": rest.removeprefix("fixed: ")[:200]}
        elif counters := _numbers(rest, COUNTERS):
            module: MovingModule = {
                "moving": True,
                "moves": counters["moves"],
                "period_us": counters["period_us"],
                "generations": counters["generations"],
                "oldest_us": counters["oldest_us"],
            }
            if "late_moves" in counters:
                module["late_moves"] = counters["late_moves"]
            report["modules"][name] = module
    return report


def describe(layer: ModulesReport) -> Iterator[str]:
    if "period_ms" in layer and layer["modules"]:
        pace = f"a move every {layer['period_ms']} ms" if layer["period_ms"] else "adelie.period_ms=0 holds them still"
        limit = ", as a return thunk keeps them near the kernel" if layer["entropy_bits"] < FULL_BITS else ""
        yield f"{pace}; {layer['entropy_bits']} bits of entropy{limit}"
        yield "{stacks} random stacks; {stack_misses} calls found none free".format(**layer)
    for name, module in layer["modules"].items():
        if module["moving"] is False:
            yield f"{name}: does not move: {printable(module['reason'])}"
            continue
        period = f", every {module['period_us'] / 1000:.1f} ms" if module["period_us"] else ""
        late = f", {module['late_moves']} of them LATE" if module.get("late_moves") else ""
        yield (
            f"{name}: {module['moves']} moves{period}{late}; {module['generations']} live,"
            f" the oldest {module['oldest_us'] / 1000:.1f} ms old"
        )
