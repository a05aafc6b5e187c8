# SPDX-License-Identifier: MIT
"""Where a seed puts each byte of the code. Positions count from the start of the loaded image."""

import sys
from array import array
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from . import loader


class Stretch(NamedTuple):
    """Shuffled positions that have all moved by the same distance."""

    start: int
    end: int
    move: int


EVERYTHING = Stretch(-sys.maxsize, sys.maxsize, 0)


class Shuffle:
    def __init__(self, plan: loader.Plan, seed: bytes):
        self.order = loader.draw_order(plan, seed)
        # Arrays take less memory than lists, and a guest's history may need a hundred shuffles at once.
        self._moves = array("i", loader.unit_moves(plan, self.order))
        self._linked = array("q", accumulate(loader.unit_sizes(plan), initial=plan.tables[0].position))
        self._shuffled = array("q", [self._linked[unit] + self._moves[unit] for unit in self.order])

    def _covers(self, position: int) -> bool:
        return self._linked[0] <= position < self._linked[-1]

    def shuffled(self, linked: int) -> int:
        return linked + self._moves[bisect_right(self._linked, linked) - 1] if self._covers(linked) else linked

    def stretch(self, shuffled: int) -> Stretch:
        """Returns the unit at a shuffled position, or else all that lies before the units or behind them."""
        if shuffled < self._linked[0]:
            return EVERYTHING._replace(end=self._linked[0])
        if shuffled >= self._linked[-1]:
            return EVERYTHING._replace(start=self._linked[-1])
        unit = self.order[bisect_right(self._shuffled, shuffled) - 1]
        move = self._moves[unit]
        return Stretch(self._linked[unit] + move, self._linked[unit + 1] + move, move)
