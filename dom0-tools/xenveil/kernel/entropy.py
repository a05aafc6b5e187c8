# SPDX-License-Identifier: MIT
"""How many bits of entropy a layout has, for status and inspect."""

import math
from typing import TypedDict

from .. import seeds

BASE_TEXT = "{virtual_bits} bits virtual, {physical_bits} bits physical"
ORDER_TEXT = "{units:,} units, {position_bits} bits for a function's place, {order_bits:g} bits for the order"


# The report of a layer has these fields only if the layer is in force, or supported.
class BaseEntropy(TypedDict, total=False):
    virtual_bits: float
    physical_bits: float


class OrderEntropy(TypedDict, total=False):
    units: int
    position_bits: float
    order_bits: float


def of_base(virtual_slots: int, physical_slots: int) -> BaseEntropy:
    return {"virtual_bits": round(math.log2(virtual_slots), 1), "physical_bits": round(math.log2(physical_slots), 1)}


def of_order(units: int) -> OrderEntropy:
    """The best guess at a function's address is that it comes first. An order has no more bits than its seed."""
    order_bits = min(math.lgamma(units + 1) / math.log(2), 8 * seeds.SIZE)
    return {"units": units, "position_bits": round(math.log2(units), 1), "order_bits": round(order_bits, 1)}
