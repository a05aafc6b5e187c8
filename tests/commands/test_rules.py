# SPDX-License-Identifier: MIT
"""The command's binding to the toolstack's rules is true to their C. test_agreement.py has the real toolstack."""

import ctypes
import os
import random

from support import TOP
from support.headers import assert_facts
from xenveil import LAYERS
from xenveil.config.guest_config import PREFIX, Findings, Text
from xenveil.config.kernel_parameters import MAX_LENGTH, KernelParameters
from xenveil.config.xl_keys import XL_KEYS
from xenveil.kernel import loader
from xenveil.xen import rules
from xenveil.xen.hypervisor import HOST_SUPPORT

WORDS = [
    *(name.encode() for name in LAYERS),
    *b"lazarus= flare= adelie.period_ms= adelie.period-ms= nokaslr on off Of o n Y 0 00 1 -- , , = x".split(),
    *[b" xenveil.require=", b" ", b'"'] * 4,
    *(b"\t", b"\xa0", b"\xff", b"x" * 1000),
]
STRUCTURES = {
    "xenveil_settings": rules.Settings,
    "xenveil_config": rules.Config,
    "kaslr_demands": rules.Demands,
    "kaslr_guest": rules.Guest,
}


def test_definitions_agree_with_the_headers():
    facts = {
        "KASLR_MAX_CMDLINE": MAX_LENGTH,
        "KASLR_LAYERS": len(LAYERS),
        "XENVEIL_COMPLAINT_SIZE": rules.COMPLAINT_SIZE,
        "sizeof(XENVEIL_PREFIX)": len(PREFIX) + 1,
    }
    for prefix, names in {"KASLR_LAYER": LAYERS, "XENVEIL_TYPE": rules.TYPES, "XENVEIL_HOST": rules.HOSTS}.items():
        facts |= {f"{prefix}_{name.upper()}": number for number, name in enumerate(names)}
    facts |= {f"XEN_KHIDE_HOST_{name}": f"XENVEIL_HOST_{name.upper()}" for name in HOST_SUPPORT}
    for name, structure in STRUCTURES.items():
        facts[f"sizeof(struct {name})"] = ctypes.sizeof(structure)
        for field, _ in structure._fields_:
            facts[f"offsetof(struct {name}, {field})"] = getattr(structure, field).offset
    headers = "kaslr-loader/require.h", "kaslr-loader/obstacles.h", "khide/public/khide.h"
    assert_facts(facts, *(TOP / "hv" / header for header in headers))


def test_check_and_the_builder_find_the_same_required_layers(long):
    """check splits the command line once more, in order to point at slips in it."""
    rng, seen = random.Random(1), set()
    for _ in range(100_000 if long else 2000):
        cmdline = b"".join(rng.choices(WORDS, k=rng.randrange(12)))
        theirs, ours = rules.read_demands(cmdline), KernelParameters(Text(os.fsdecode(cmdline), 1), Findings())
        assert list(theirs.required) == [name in ours.required for name in LAYERS], cmdline
        assert bool(theirs.unknown) == (not set(ours.required) <= set(LAYERS)), cmdline
        seen |= set(ours.required)
    assert seen > set(LAYERS)


def test_no_key_of_stock_xl_or_another_tool_is_a_near_miss():
    others = "dhcp ip netmask gateway hostname video_memory guest_memory kasan kind guide hide_cursor required flags"
    assert [key for key in (*XL_KEYS, *others.split(), "cloudflare") if loader.near_miss(key)] == []
