# SPDX-License-Identifier: MIT
"""Where a seed puts each byte of the code. Positions count from the start of the loaded image."""

from bisect import bisect_right
from itertools import accumulate

from . import loader


class Shuffle:
    def __init__(self, plan: loader.Plan, seed: bytes):
        self.order = loader.draw_order(plan, seed)
        self._moves = loader.unit_moves(plan, self.order)
        self._linked = list(accumulate(loader.unit_sizes(plan), initial=plan.tables[0].position))
        self._shuffled = [self._linked[unit] + self._moves[unit] for unit in self.order]

    def _covers(self, position: int) -> bool:
        return self._linked[0] <= position < self._linked[-1]

    def shuffled(self, linked: int) -> int:
        return linked + self._moves[bisect_right(self._linked, linked) - 1] if self._covers(linked) else linked

    def linked(self, shuffled: int) -> int:
        if not self._covers(shuffled):
            return shuffled
        unit: int = self.order[bisect_right(self._shuffled, shuffled) - 1]
        return shuffled - self._moves[unit]
