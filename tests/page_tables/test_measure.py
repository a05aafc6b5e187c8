# SPDX-License-Identifier: MIT
"""The audit's arithmetic against a naive walk, on seeded random tables, and its limits on hostile ones."""

import random
import struct

import pytest

from headers import assert_facts
from visible_map import visible_map
from xenveil import UntestableError, guest_state, leaks, page_tables, ranges
from xenveil.guest_state import Cpu
from xenveil.page_tables import GLOBAL, LARGE, NX, PMD, PRESENT, USER, WRITABLE, PageTables
from xenveil.shapes import Shapes
from xenveil.survey import Survey
from xenveil_lab import BUILD

ROOT, LONG_MODE = 2, 1 << 10


def reader(tables):
    return lambda frames: [struct.pack("<512Q", *tables[frame]) if frame in tables else None for frame in frames]


def table_entry(frame, flags=0):
    return frame << 12 | PRESENT | WRITABLE | USER | flags


def random_image(draw):
    """Few kinds of slot, in a pattern that repeats but for a few faults, so that look-alikes are many."""

    def leaf():
        return draw.randrange(1, 99) << 21 | PRESENT | draw.choice([0, NX]) | draw.choice([0, 0, GLOBAL])

    tables = {10: [leaf()] * 512, 11: [draw.choice([0, leaf()]) for _ in range(512)]}
    kinds = [0, leaf() | LARGE, leaf() | LARGE, table_entry(10), table_entry(10, NX), table_entry(11)]
    slots = (draw.choices(kinds, k=draw.randint(1, 9)) * 512)[:512]
    for _ in range(draw.randrange(3)):
        slots[draw.randrange(512)] = draw.choice(kinds)
    return tables | {ROOT: [0] * 511 + [table_entry(3)], 3: [0] * 510 + [table_entry(4), 0], 4: slots}


@pytest.mark.parametrize("seed", range(40))
def test_look_alikes_are_those_of_a_naive_walk(seed):
    draw = random.Random(seed)
    read, first, size = reader(random_image(draw)), draw.randrange(490), draw.randint(1, 20)
    place = ranges.Range(
        ranges.IMAGE_START,
        ranges.MODULES_START,
        PMD,
        [*range(first, first + size)],
        range(-first, 513 - first - size),
        1,
    )
    runs = visible_map(read, ROOT, ["image"])["image"]
    for sense, fields in {
        "all": slice(2, 6),
        "presence": slice(0, 0),
        "page_size": slice(2, 3),
        "nx": slice(3, 4),
    }.items():
        pages = [None] * 512 * 512
        for run in runs:
            start, end = ((address - ranges.IMAGE_START) >> 12 for address in run[:2])
            pages[start:end] = [tuple(run[fields])] * (end - start)
        slots = [hash(tuple(pages[slot * 512 : slot * 512 + 512])) for slot in range(512)]
        expected = "".join("01"[slots[first + shift :][:size] == slots[first:][:size]] for shift in place.shifts)
        assert leaks.look_alikes(Shapes(PageTables(read, [ROOT]), ROOT, sense), place) == int(expected, 2), sense


@pytest.mark.parametrize(
    ("alike", "places", "bits"),
    [
        ("1" * 64, 64, 0),
        ("1", 64, 6),
        ("1000" * 16, 64, 2),
        ("1000" * 99, 64, 2),
        ("1" * 8, 64, 3),
        ("1" + "0" * 999 + "1", 64, 6),
    ],
)
def test_bits(alike, places, bits):
    assert leaks.leaked_bits(int(alike, 2), places) == bits


def examine(read):
    cpu = dict.fromkeys(guest_state.CPU_FIELDS, 0) | {
        "cr3": ROOT << 12,
        "msr_efer": LONG_MODE,
        "idtr_base": ranges.REGIONS_END,
    }
    survey = Survey([Cpu(**cpu)], read)
    return survey.entry_addresses(), survey.leaks, survey.has_dummies()


@pytest.mark.parametrize("seed", range(30))
def test_tables_that_point_anywhere_are_untestable(seed):
    """Loops, tables outside of RAM, and tables that serve at several levels."""
    draw = random.Random(seed)
    entries = [0, *(draw.randrange(12) << 12 | draw.getrandbits(9) | draw.choice([0, NX]) for _ in range(seed % 9 + 1))]
    with pytest.raises(UntestableError):
        examine(reader({frame: draw.choices(entries, k=512) for frame in range(10)}))


def test_endless_tables_are_refused_at_the_limit():
    asked = []

    def read(frames):
        asked.extend(frames)
        return [struct.pack("<512Q", *(table_entry(frame * 512 + i) for i in range(512))) for frame in frames]

    with pytest.raises(UntestableError, match="over 8,192 page tables"):
        examine(read)
    assert len(asked) <= page_tables.MAX_UPPER_TABLES


def test_registers_agree_with_xens_header():
    facts = {f"offsetof(struct hvm_hw_cpu, {name})": offset for name, offset in guest_state.CPU_FIELDS.items()}
    facts |= {"sizeof(struct hvm_hw_cpu)": guest_state.CPU_SIZE, "HVM_SAVE_CODE(CPU)": guest_state.CPU_RECORD}
    assert_facts(facts, *(BUILD / "xen/usr/include/xen" / name for name in ("xen.h", "hvm/save.h")))
