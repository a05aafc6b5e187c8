# SPDX-License-Identifier: MIT
"""How many bits a layout has, for status and inspect."""

import math

from . import Report

SEED_BITS = 256
BASE_TEXT = "{virtual_bits} bits virtual, {physical_bits} bits physical"
ORDER_TEXT = "{units:,} units, {position_bits} bits for a function's place, {order_bits:g} bits for the order"


def of_base(virtual_slots: int, physical_slots: int) -> Report:
    return {"virtual_bits": round(math.log2(virtual_slots), 1), "physical_bits": round(math.log2(physical_slots), 1)}


def of_order(units: int) -> Report:
    """The best guess at a function's address is that it comes first. An order has no more bits than its seed."""
    orders = math.lgamma(units + 1) / math.log(2)
    return {"units": units, "position_bits": round(math.log2(units), 1), "order_bits": round(min(orders, SEED_BITS), 1)}
