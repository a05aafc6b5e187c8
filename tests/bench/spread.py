# SPDX-License-Identifier: MIT
"""Means of repeated rounds, and how far they can be trusted."""

from collections.abc import Sequence
from math import hypot, sqrt
from statistics import fmean, stdev
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    # This is twice the standard error.
    spread: float

    def percent(self) -> str:
        return f"{self.value:+.2%} ± {100 * self.spread:.2f}"


def mean(rounds: Sequence[float]) -> Estimate:
    """The least of the rounds would be steadier, but it would be the one with the fewest moves."""
    return Estimate(fmean(rounds), 2 * stdev(rounds) / sqrt(len(rounds)))


def change(rounds: Sequence[float], control: Sequence[float]) -> Estimate:
    new, old = mean(rounds), mean(control)
    ratio = new.value / old.value
    return Estimate(ratio - 1, hypot(new.spread, ratio * old.spread) / old.value)
