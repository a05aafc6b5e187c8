# SPDX-License-Identifier: MIT
"""The audit's arithmetic against a naive walk, on seeded random tables, and its limits on hostile ones."""

import random
import struct
import time
import tracemalloc

import pytest

from support import BUILD
from support.headers import assert_facts
from support.visible_map import visible_map
from xenveil import UntestableError
from xenveil.commands import audit
from xenveil.paging import leaks, page_tables, ranges, verdicts
from xenveil.paging.page_tables import (
    GLOBAL,
    LARGE,
    NX,
    PMD,
    PRESENT,
    PTE,
    PUD,
    TOP,
    USER,
    WRITABLE,
    PageTables,
    index_at,
)
from xenveil.paging.ranges import (
    GIB,
    IMAGE_START,
    MODULES_END,
    MODULES_START,
    REGIONS_END,
    REGIONS_START,
    SLOT,
    STOCK_IMAGE,
)
from xenveil.paging.shapes import Shapes
from xenveil.paging.survey import Survey
from xenveil.xen import guest_state
from xenveil.xen.guest_state import Cpu
from xenveil.xen.layouts import LayoutRecord

ROOT, LONG_MODE = 2, 1 << 10


def reader(tables):
    return lambda frames: [struct.pack("<512Q", *tables[frame]) if frame in tables else None for frame in frames]


def table_entry(frame, flags=0):
    return frame << 12 | PRESENT | WRITABLE | USER | flags


def random_image(draw):
    """Returns tables whose slots repeat a short pattern with a few exceptions, so that many places look alike."""

    def leaf():
        return draw.randrange(1, 99) << 21 | PRESENT | draw.choice([0, NX]) | draw.choice([0, 0, GLOBAL])

    tables = {10: [leaf()] * 512, 11: [draw.choice([0, leaf()]) for _ in range(512)]}
    kinds = [0, leaf() | LARGE, leaf() | LARGE, table_entry(10), table_entry(10, NX), table_entry(11)]
    slots = (draw.choices(kinds, k=draw.randint(1, 9)) * 512)[:512]
    for _ in range(draw.randrange(3)):
        slots[draw.randrange(512)] = draw.choice(kinds)
    return tables | {ROOT: [0] * 511 + [table_entry(3)], 3: [0] * 510 + [table_entry(4), 0], 4: slots}


def look_of_slot(runs, fields):
    pages = [None] * 512
    for run in runs:
        start, end = ((address - IMAGE_START) >> 12 for address in run[:2])
        pages[start:end] = [tuple(run[fields])] * (end - start)
    return hash(tuple(pages))


@pytest.mark.parametrize("seed", range(40))
def test_look_alikes_are_those_of_a_naive_walk(seed):
    draw = random.Random(seed)
    tables, first, size = random_image(draw), draw.randrange(490), draw.randint(1, 20)
    read = reader(tables)
    place = ranges.Range(
        IMAGE_START,
        MODULES_START,
        PMD,
        [*range(first, first + size)],
        range(-first, 513 - first - size),
        1,
    )
    # Slots with the same entry look the same, so the naive walk sees each kind of entry once, in the first slot.
    runs = {
        entry: visible_map(reader(tables | {4: [entry] + [0] * 511}), ROOT, ["image"])["image"]
        for entry in set(tables[4])
    }
    for sense, fields in {
        "all": slice(2, 6),
        "presence": slice(0, 0),
        "page_size": slice(2, 3),
        "nx": slice(3, 4),
    }.items():
        looks = {entry: look_of_slot(each, fields) for entry, each in runs.items()}
        slots = [looks[entry] for entry in tables[4]]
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


def cpu(**registers):
    usual = {"cr3": ROOT << 12, "msr_efer": LONG_MODE, "idtr_base": REGIONS_END}
    return Cpu(**dict.fromkeys(guest_state.CPU_FIELDS, 0) | usual | registers)


def examine(read):
    survey = Survey([cpu()], read)
    return survey.entry_addresses(), survey.leaks, survey.has_dummies()


@pytest.mark.parametrize("seed", range(30))
def test_tables_that_point_anywhere_are_untestable(seed):
    """The random entries make loops, tables outside of RAM, and tables that serve at several levels."""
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


CODE, DATA, READ_ONLY = PRESENT, PRESENT | WRITABLE | NX, PRESENT | NX
STUBS, IDT, TEXT, DUMMY = 0xFFFFFFFFFF800000, 8, 4096, 8192
NOPS = [0x9090909090909090] * 512


class Linux:
    """The smallest tables that pass for Linux's with LAZARUS and KHide. The image has a slot each of code and data."""

    def __init__(self, image=STOCK_IMAGE + 64 * SLOT, direct_map=REGIONS_START + 5 * GIB):
        self.image, self.direct_map, self.vmalloc = image, direct_map, direct_map + (9 << 40)
        self.memory = {ROOT: [0] * 512, ROOT + 1: [0] * 512, TEXT + 512: [0] * 512}
        self.memory |= dict.fromkeys([*range(TEXT, TEXT + 512), DUMMY], NOPS)
        self._free = 1 << 20
        self.set(IMAGE_START, PUD, table_entry(TEXT + 512))
        self.set(image, PMD, TEXT << 12 | CODE | LARGE)
        self.set(image + SLOT, PMD, TEXT + 512 << 12 | DATA | LARGE)
        self.set(direct_map, PMD, DATA | LARGE)
        for address in self.vmalloc, self.vmalloc + (33 << 40):
            self.set(address, PTE, 99 << 12 | DATA)
        for page in 0, 1:
            self.set(REGIONS_END + page * 4096, PTE, IDT + page << 12 | READ_ONLY)
        self.set_gates(STUBS)
        self.set(REGIONS_END, TOP, self.memory[ROOT][index_at(REGIONS_END, TOP)], ROOT + 1)

    def table(self, entries):
        self._free += 1
        self.memory[self._free] = entries
        return table_entry(self._free)

    def set(self, address, level, entry, table=ROOT):
        for above in range(TOP, level, -1):
            entries, index = self.memory[table], index_at(address, above)
            entries[index] = entries[index] or self.table([0] * 512)
            table = page_tables.frame_of(entries[index])
        self.memory[table][index_at(address, level)] = entry

    def set_gates(self, target, first_word=0):
        gate = [target & 0xFFFF | 0x8E << 40 | (target >> 16 & 0xFFFF) << 48, target >> 32]
        words = [0] * first_word + gate * 256 + [0] * (512 - first_word)
        self.memory |= {IDT: words[:512], IDT + 1: words[512:]}

    def add_dummies(self, page):
        dummies = self.table([page] * 512)
        for slot in range(IMAGE_START, MODULES_END, SLOT):
            if not 0 <= slot - self.image < 2 * SLOT:
                self.set(slot, PMD, dummies)

    def drop_pti(self):
        del self.memory[ROOT + 1]

    def audit(self, layout=None, integrity=False, meanwhile=lambda: None, **registers):
        read = reader(self.memory)

        def survey_again():
            meanwhile()
            return Survey([cpu(**registers)], read)

        claims = {"active": True}, {}, {"active": integrity}
        return audit.examine(
            audit.Evidence(Survey([cpu(**registers)], read), read, layout, *claims, survey_again, None, lambda: None)
        )

    def result(self, layer, **options):
        return self.audit(**options)[0][layer][0]


def test_generated_kernel_passes_with_its_layers_and_is_found_without():
    linux = Linux()
    assert [linux.result(layer) for layer in ("kaslr", "khide", "lazarus", "flare")] == [True, True, True, False]
    linux.drop_pti()
    found = linux.audit()[1]["ranges"]
    assert [found[name]["recovered_address"] for name in ("image", "direct_map")] == [
        hex(linux.image),
        hex(linux.direct_map),
    ]
    assert linux.result("lazarus") is False


def test_kaslr_does_not_pass_for_another_link_address():
    """CONFIG_PHYSICAL_START moves the image too, to the same place in every boot."""
    linux, layout = Linux(STOCK_IMAGE + 8 * SLOT, REGIONS_START), LayoutRecord("base", 8 * SLOT, 400, 40, "")
    assert [linux.result("kaslr", layout=each) for each in (None, layout)] == [None, True]
    assert Linux(STOCK_IMAGE, REGIONS_START).result("kaslr", layout=layout) is False


def test_kaslr_does_not_pass_for_an_image_that_should_have_moved():
    linux, layout = Linux(STOCK_IMAGE), LayoutRecord("base", 0, 400, 40, "")
    moved = layout._replace(virtual_offset=SLOT)
    assert [linux.result("kaslr", layout=each) for each in (None, layout, moved)] == [True, True, False]


def test_code_that_dom0_cannot_map_does_not_count_as_hidden():
    linux = Linux()
    linux.set(MODULES_START, PTE, 77 << 12 | CODE)
    assert linux.audit()[0]["khide"][1].startswith("512 executable pages read as NOPs; 1 in")
    del linux.memory[TEXT + 9]
    assert linux.result("khide") is None


def test_integrity_needs_the_seal_the_control_bits_and_hidden_code(monkeypatch):
    monkeypatch.setattr(verdicts, "SECOND_LOOKS_MS", (0, 0))
    linux, sound = Linux(), {"integrity": True, "cr0": 1 << 16, "cr4": 1 << 20}
    assert linux.result("integrity", **sound) is True
    assert [linux.result("integrity", **sound | {key: 0}) for key in sound] == [False] * 3

    linux.set(MODULES_START, PTE, 77 << 12 | CODE)
    linux.memory[77] = [1] * 512
    assert linux.result("integrity", **sound) is False
    # A module that was only being loaded is hidden by the next look.
    assert linux.result("integrity", **sound, meanwhile=lambda: linux.memory.update({77: NOPS})) is True


def test_large_page_of_module_code_counts_whole():
    linux = Linux()
    linux.set(MODULES_START, PMD, DUMMY << 12 | CODE | LARGE)
    linux.memory |= {DUMMY + page: [1] * 512 for page in range(1, 512)}
    assert linux.audit()[0]["khide"][1].startswith("513 executable pages read as NOPs; 511 in")


@pytest.mark.parametrize("first_word", [0, 1, 511])
def test_gates_are_read_where_the_idt_is(first_word):
    linux = Linux()
    for target, passes in (STUBS, True), (linux.image, False):
        linux.set_gates(target, first_word)
        assert linux.result("lazarus", idtr_base=REGIONS_END + 8 * first_word) is passes


@pytest.mark.parametrize("address", [0, 1 << 63, REGIONS_END + 4097, REGIONS_END + SLOT, (1 << 64) - 1])
def test_lazarus_does_not_pass_without_its_idt(address):
    assert Linux().result("lazarus", idtr_base=address) is None


@pytest.mark.parametrize("offset", [-GIB, GIB, 70 << 40])
@pytest.mark.parametrize("root", [ROOT, ROOT + 1], ids=["global", "user"])
def test_lazarus_does_not_pass_with_a_page_beside_the_real_ones(root, offset):
    linux = Linux()
    linux.set(linux.direct_map + offset, PTE, READ_ONLY | GLOBAL, root)
    assert linux.result("lazarus") is False


@pytest.mark.parametrize("pti", [True, False])
def test_empty_tables_are_no_dummies(pti):
    for page, passes in (DUMMY << 12 | CODE, True), (0, False):
        linux = Linux()
        linux.add_dummies(page)
        if not pti:
            linux.drop_pti()
        assert linux.result("flare") is passes


@pytest.mark.parametrize("seed", range(40))
def test_damaged_kernel_gets_a_report_or_a_refusal(seed):
    draw, linux = random.Random(seed), Linux()
    tables = [frame for frame, words in linux.memory.items() if words is not NOPS]
    for entries in map(linux.memory.get, draw.choices(tables, k=draw.randint(1, 4))):
        index = draw.choice([draw.randrange(512), *(i for i, entry in enumerate(entries) if entry)])
        entries[index] = draw.choice(
            [
                entries[index] ^ 1 << draw.choice([0, 1, 2, 7, 8, 12, 51, 63]),
                draw.choice(tables) << 12 | draw.getrandbits(9) | PRESENT,
                draw.getrandbits(64),
            ]
        )
    registers = {draw.choice(list(guest_state.CPU_FIELDS)): draw.getrandbits(64)} if seed % 3 == 0 else {}
    try:
        verdicts, _ = linux.audit(**registers)
    except UntestableError as refusal:
        assert "; " in str(refusal)
    else:
        assert verdicts.keys() == audit.CHECKS.keys()


def test_too_many_tables_are_refused_before_they_are_listed():
    # The tables are packed beforehand, as that is slow while memory is traced. Each read still makes its own copy.
    tables = {ROOT: struct.pack("<512Q", *[0] * 510, table_entry(1024), table_entry(1025))}
    for frame in 1024, 1025, *range(1024 * 512, 1026 * 512):
        tables[frame] = struct.pack("<512Q", *range(table_entry(frame * 512), table_entry(frame * 512 + 512), 4096))

    def read(frames):
        return (bytes(memoryview(tables[frame])) for frame in frames)

    tracemalloc.start()
    try:
        with pytest.raises(UntestableError, match="over 65,536 page tables"):
            PageTables(read, [ROOT])
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def tables_shared_by_all(linux):
    last = [linux.table([READ_ONLY | i % 2 * GLOBAL] * i + [0] * (512 - i)) for i in range(512)]
    for i in range(2000):
        linux.set(linux.vmalloc + (1 + i) * GIB, PUD, linux.table([*last[:511], i << 21 | READ_ONLY | LARGE]))


def tables_with_every_right(linux):
    for i in range(2000):
        entry = linux.table([i << 21 | READ_ONLY | LARGE] * 512)
        for j in range(8):
            linux.set(linux.vmalloc + (1 + 8 * i + j) * GIB, PUD, entry ^ (j & 3) << 1 | j >> 2 << 63)


@pytest.mark.parametrize("spoil", [tables_shared_by_all, tables_with_every_right])
def test_few_tables_with_many_ways_through_them_are_refused(spoil):
    linux = Linux()
    spoil(linux)
    with pytest.raises(UntestableError, match="which is the limit"):
        linux.audit()


def sparse_direct_map(linux):
    empty = [linux.table([0] * 512)] * 511
    for i in range(1, 2000):
        linux.set(linux.direct_map + i * GIB, PUD, linux.table([*empty, (i + 1) * GIB - SLOT | DATA | LARGE]))


def largest_direct_map(linux):
    for i in range(1, ranges.MAX_REAL_GIB - 2):
        linux.set(linux.direct_map + i * GIB, PUD, i * GIB | DATA | LARGE)


def many_shapes_twice(linux):
    for i in range(3000):
        pages = [DATA | LARGE | (i >> bit & 1) * GLOBAL for bit in range(12)] + [0] * 500
        entry = linux.table(pages)
        linux.set(linux.vmalloc + i * GIB, PUD, entry)
        linux.set(linux.vmalloc + (3000 + i) * GIB, PUD, entry ^ WRITABLE)


@pytest.mark.parametrize("spoil", [sparse_direct_map, largest_direct_map, many_shapes_twice])
def test_odd_tables_within_the_limits_take_seconds(spoil):
    linux = Linux()
    spoil(linux)
    linux.drop_pti()
    start = time.process_time()
    linux.audit()
    assert time.process_time() - start < 10


@pytest.mark.xen
def test_registers_agree_with_xens_header():
    facts = {f"offsetof(struct hvm_hw_cpu, {name})": offset for name, offset in guest_state.CPU_FIELDS.items()}
    facts |= {"sizeof(struct hvm_hw_cpu)": guest_state.CPU_SIZE, "HVM_SAVE_CODE(CPU)": guest_state.CPU_RECORD}
    assert_facts(facts, *(BUILD / "xen/usr/include/xen" / name for name in ("xen.h", "hvm/save.h")))
