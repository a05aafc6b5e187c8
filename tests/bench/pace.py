# SPDX-License-Identifier: MIT
"""A guest that rests, or uses a driver at a steady pace, and what the emulator and the guest count meanwhile."""

import re
from collections import Counter
from collections.abc import Container

from xenveil_lab.agent import Agent

from .meter import SLOWDOWN, Meter

# A step is shorter than a period, so that modules keep moving. It is prime, so that it keeps no phase with the moves.
STEP_US = 9_973
STEPS = 100
SECONDS = STEPS * STEP_US / SLOWDOWN / 1e6

# Linux counts the IPIs that each CPU takes. Xen's guests have an interrupt for each kind and CPU.
_GUEST_COUNTS = {
    "ipis": r"^ *\d+:([ \d]+) xen-percpu +-ipi",
    "call_ipis": r"^ *CAL:([ \d]+) ",
    "mover_wakeups": r"^voluntary_ctxt_switches:\s(\d+)",
}


def _guest_counts(snapshot: str) -> Counter[str]:
    found = {name: " ".join(re.findall(pattern, snapshot, re.M)) for name, pattern in _GUEST_COUNTS.items()}
    counts = Counter({name: sum(map(int, numbers.split())) for name, numbers in found.items()})
    if moves := re.search(r" moves=(\d+)", snapshot):
        counts["rounds"] = int(moves[1])
    return counts


def count(
    guest: Agent, meter: Meter, action: str, device: str, times: int, cpus: Container[int] = (0,)
) -> list[Counter[str]]:
    """The action is "rest", "read", or "call" for an ioctl that the driver refuses."""
    steps = f"1 {STEPS * STEP_US}" if action == "rest" else f"{STEPS} {STEP_US}"
    # The console is slow, so only the lines that are needed go through it. One module stands for all, as all move.
    snapshots = guest.run(
        '[ ! -e /proc/adelie ] || adelie="/proc/adelie /proc/$(pidof adelie)/status"\n'
        f"for _ in $(seq {times}); do taskset 1 /marked-work pace {action} {device} {steps} /proc/interrupts $adelie\n"
        "done >/run/snapshots\n"
        "awk '/-ipi|CAL:|^voluntary/ || /moves=/ && !seen++; /^end/ { print; seen = 0 }' /run/snapshots"
    ).split("end of snapshot")
    rounds = meter.take(cpus)
    for counts, before, after in zip(rounds, snapshots[:-1:2], snapshots[1::2], strict=True):
        counts.update(_guest_counts(after))
        counts.subtract(_guest_counts(before))
    return rounds
