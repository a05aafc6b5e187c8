# SPDX-License-Identifier: MIT
"""Whoever reads all of a guest's memory finds neither its functions, nor their order, nor the key of its tables."""

import random
import re
import struct
from bisect import bisect_left
from collections import Counter
from functools import reduce
from itertools import combinations
from operator import xor
from typing import NamedTuple

import numpy as np
import pytest

from support.memory_dump import LOW_HALF, PAGE, STT_FUNC, Dump, Linked, fetch
from support.probing import PROBES, TWO_CPUS, Probed, assert_healthy, audit
from support.subjects import full_kernel
from xenveil import elf
from xenveil.paging.code_tables import SOURCES
from xenveil_lab import Guest, Kernel, make_initrd

pytestmark = pytest.mark.xen

CREDENTIALS = ("commit_creds", "prepare_kernel_cred")
ORC_ENTRY = 6
SAMPLE = 1000
# Tracing all functions takes an emulator minutes, so the usual run traces about a tenth, CREDENTIALS among them.
SOME_FUNCTIONS = "'*cred*' 'vfs_*' '__x64_sys_*' 'do_*' 'br_*'"
TRACE_AND_STOP = """cd /sys/kernel/debug/tracing
echo {} >set_ftrace_filter; echo function >current_tracer; /bin/true; echo 0 >tracing_on
grep -c -m 1 'commit_creds <-' trace; echo nop >current_tracer; echo >set_ftrace_filter; echo 1 >tracing_on; sleep 1"""

# This reads just past the kernel's own symbols, and leaves the file open there.
LIST_AS_A_USER = """cd /proc/sys/kernel; before=$(cat kptr_restrict)
echo 2 >kptr_restrict; exec 3</proc/kallsyms; echo $before >kptr_restrict
head -n {} <&3 | md5sum; head -n 1 <&3 >/dev/null; sleep 9999 >/dev/null 2>&1 &"""
# struct kallsym_iter up to the module's name, of which this takes the position and the address.
ITERATOR = struct.Struct("<Q24xQ517x")


class Subject(NamedTuple):
    guest: Guest
    dump: Dump
    # For each module, its file and the address of each of its sections.
    modules: dict
    # The checksum of the kernel's symbols, as a user who may see no addresses gets them.
    listing: str


@pytest.fixture(scope="module", params=["xenveil", pytest.param("full", marks=pytest.mark.long)])
def kernel(request):
    return Kernel(full_kernel().name if request.param == "full" else request.param)


@pytest.fixture(scope="module")
def linked(kernel):
    return Linked(kernel.folder)


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("intel", **TWO_CPUS) as running:
        yield running


@pytest.fixture(scope="module")
def start(host, kernel, tmp_path_factory):
    """Only the small kernel can load the probe module, which is built for it."""
    is_small = kernel.name == "xenveil"
    extras = [PROBES / "probe.ko"] * is_small
    initrd = make_initrd(tmp_path_factory.mktemp("tables") / "initrd", kernel.drivers("bridge"), extras)
    files = {"kernel": kernel.folder / "vmlinuz", "ramdisk": initrd, "memory": 96 if is_small else 192}
    return lambda name, **settings: (Probed if is_small else Guest)(host, name, kaslr="function", **files, **settings)


def sections_of(guest, name):
    lines = guest.run(f"cd /sys/module/{name}/sections; grep . .[!.]* *").splitlines()
    return {section: int(address, 16) for section, address in (line.split(":") for line in lines)}


def use_and_dump(guest, kernel, linked, long):
    assert guest.run(TRACE_AND_STOP.format("" if long else SOME_FUNCTIONS), 1800) == "1"
    (count,) = struct.unpack_from("<I", linked.between("kallsyms_num_syms", "kallsyms_names"))
    listing = guest.run(LIST_AS_A_USER.format(count))
    dump = Dump(guest, linked)
    files = {"bridge": kernel.modules("bridge")[0]}
    if isinstance(guest, Probed):
        files["probe"] = PROBES / "probe.ko"
    assert guest.symbols(*CREDENTIALS) == {name: dump.running(linked.symbols[name]) for name in CREDENTIALS}
    modules = {name: (elf.Elf(path.read_bytes()), sections_of(guest, name)) for name, path in files.items()}
    return Subject(guest, dump, modules, listing)


@pytest.fixture(scope="module")
def hidden(start, kernel, linked, long):
    with start("hidden", khide=1, vcpus=2) as guest:
        yield use_and_dump(guest, kernel, linked, long)
        assert_healthy(guest)


@pytest.fixture(scope="module")
def control(start, kernel, linked, long):
    with start("control", khide=0) as guest:
        yield use_and_dump(guest, kernel, linked, long)


def share_found(dump, linked_addresses, encoding):
    return len(dump.find([dump.running(address) for address in linked_addresses], encoding)) / len(linked_addresses)


def test_control_finds_every_function(control, linked):
    starts = [control.dump.running(address) for address in linked.functions]
    found = {encoding: control.dump.find(starts, encoding) for encoding in control.dump.encodings}
    print({encoding: f"{len(each) / len(starts):.2%}" for encoding, each in found.items()})
    assert set.union(*found.values()) == set(starts)
    for encoding, least in {"64-bit": 0.8, "relative to the word": 0.15, "negated and relative to the base": 1}.items():
        assert len(found[encoding]) >= len(starts) * least, encoding


def test_functions_are_found_no_more_often_than_by_chance(hidden, linked):
    """A decoy is aligned like a function, and lies inside one."""
    secret = [address for address in linked.functions if address not in linked.address_taken]
    decoys = [address + 32 for address, size in linked.functions.items() if size > 32]
    assert len(secret) > len(linked.functions) / 2
    for encoding in hidden.dump.encodings:
        found, chance = (share_found(hidden.dump, each, encoding) for each in (secret, decoys))
        everything = share_found(hidden.dump, list(linked.functions), encoding)
        print(f"{encoding}: {found:.2%} of {len(secret)}, by chance {chance:.2%}; {everything:.2%} of all functions")
        # The margin is five standard deviations, and the few addresses that lookups leave on stacks.
        assert found < chance + 5 * (2 * chance / len(secret)) ** 0.5 + 0.002, encoding


def is_found(dump, address):
    """Whether a pointer has the address, or a word beside which others stand for functions in the same way.

    Of millions of words, one may stand for anything by chance. Small numbers are so common that they do even in rows.
    """
    starts = np.array([dump.running(each) & LOW_HALF for each in dump.linked.functions], dtype=np.uint32)
    for encoding, (places, values) in dump.encodings.items():
        for place in places[values == address & LOW_HALF] if encoding != "relative to the base" else ():
            nearby = values[(places >= place - 128) & (places <= place + 128)]
            if encoding == "64-bit" or len(set(nearby[np.isin(nearby, starts)])) > 4:
                return True
    return False


@pytest.mark.parametrize("name", CREDENTIALS)
def test_functions_that_grant_privileges_are_not_found(hidden, control, linked, name):
    assert is_found(control.dump, control.dump.running(linked.symbols[name]))
    assert not is_found(hidden.dump, hidden.dump.running(linked.symbols[name]))


def telling_sections(subject, name):
    """Returns the sections of a module in which a good part of the references to its code are still readable."""
    (module, addresses), total, readable = subject.modules[name], Counter(), Counter()
    for table in module.sections:
        source = module.sections[table.info] if table.type == elf.SHT_RELA else None
        if not source or source.name not in addresses or re.search("text|init|altinstr_", source.name):
            continue
        rows = subject.dump.read(addresses[source.name], source.size)
        words = list(enumerate(struct.unpack_from("<I", rows, at)[0] for at in range(len(rows) - 3)))
        meant = {value for at, word in words for value in (word, word + addresses[source.name] + at & LOW_HALF)}
        for _, _, number, addend in module.relocations(table):
            symbol = module.symbols[number]
            home = module.sections[symbol.section].name if symbol.section < len(module.sections) else ""
            if home.startswith(".text") and home in addresses:
                total[source.name] += 1
                readable[source.name] += addresses[home] + symbol.value + addend & LOW_HALF in meant
    return {section for section in total if readable[section] > total[section] / 10}


def test_only_the_data_of_a_module_points_into_its_code(hidden, control):
    readable, left = ({each for name in it.modules for each in telling_sections(it, name)} for it in (control, hidden))
    assert readable >= {".orc_unwind_ip", "__mcount_loc", "__bug_table", "__jump_table", "__ksymtab_gpl"}
    data = (".data", ".rodata", ".exit.data", ".ref.data", "__tracepoints", "__bpf_raw_tp_map", ".gnu.linkonce")
    assert {section for section in left if not section.startswith(data)} == set()


def share_of_module_found(subject):
    """Data points only to the wrappers of a module that moves, and never to its functions or their sections."""
    module, addresses = subject.modules["bridge"]
    homes = ((module.sections[each.section].name, each.value) for each in module.symbols if each.info & 15 == STT_FUNC)
    starts = [addresses[home] + at for home, at in homes if home.startswith(".text.") and "..fixed" not in home]
    assert len(starts) > 500
    return len(subject.dump.find(starts, "64-bit")) / len(starts)


def test_symbols_of_a_module_are_not_found(hidden, control):
    assert share_of_module_found(control) == 1
    assert share_of_module_found(hidden) < 0.01


def addresses_in_iterators(subject):
    """Finds the iterators of /proc/kallsyms that have stopped at a symbol of one of the first modules."""
    memory, count = subject.dump.bytes, len(subject.dump.between("kallsyms_offsets", "kallsyms_relative_base")) // 4
    names = re.finditer(b"(?:probe|bridge)\0", memory)
    iterators = (ITERATOR.unpack_from(memory, name.start() - ITERATOR.size) for name in names)
    return [address for position, address in iterators if count <= position < count + 1000]


def test_a_user_lists_the_same_names_and_has_no_address_decrypted(hidden, control):
    assert hidden.listing == control.listing
    assert [address > 0 for address in addresses_in_iterators(control)] == [True]
    assert addresses_in_iterators(hidden) == [0]


def unique(linked, fingerprints, table):
    """Samples the shuffled functions whose fingerprint is in the linked table only once."""
    shuffled = linked.elf.section(".text.shuffled")
    candidates = sorted(each for each in fingerprints.items() if 0 <= each[0] - shuffled.address < shuffled.size)
    random.Random(1).shuffle(candidates)
    return {address: bytes_ for address, bytes_ in candidates[: 2 * SAMPLE] if table.count(bytes_) == 1}


def by_orc(linked):
    table, start = linked.between("__start_orc_unwind", "__stop_orc_unwind"), linked.symbols["__start_orc_unwind_ip"]
    offsets = struct.iter_unpack("<i", linked.between("__start_orc_unwind_ip", "__stop_orc_unwind_ip"))
    places = [start + 4 * row + offset for row, (offset,) in enumerate(offsets)]
    rows = {at: (bisect_left(places, at), bisect_left(places, at + size)) for at, size in linked.functions.items()}
    entries = {at: table[first * ORC_ENTRY : end * ORC_ENTRY] for at, (first, end) in rows.items() if end - first > 30}
    return unique(linked, entries, table), ("__start_orc_unwind", "__stop_orc_unwind")


def by_name(linked):
    table, names, at = linked.between("kallsyms_names", "kallsyms_markers"), {}, 0
    for (offset,) in struct.iter_unpack("<i", linked.between("kallsyms_offsets", "kallsyms_relative_base")):
        size = 2 + (table[at] & 0x7F | table[at + 1] << 7) if table[at] & 0x80 else 1 + table[at]
        if (address := linked.text.start - 1 - offset) in linked.functions and size > 8:
            names[address] = table[at : at + size]
        at += size
    return unique(linked, names, table), ("kallsyms_names", "kallsyms_markers")


def pairs_in_order(dump, fingerprints, bounds):
    """Places each function where its fingerprint is in the guest's table, or else anywhere."""
    table, draw = dump.between(*bounds), random.Random(1)
    found = {dump.running(address): table.find(bytes_) for address, bytes_ in fingerprints.items()}
    guesses = [at if at >= 0 else draw.randrange(len(table)) for _, at in sorted(found.items())]
    pairs = [a < b for a, b in combinations(guesses, 2)]
    return sum(pairs) / len(pairs)


@pytest.mark.parametrize("method", [by_name, by_orc])
def test_order_is_recovered_no_better_than_by_guessing(hidden, control, linked, method):
    fingerprints, bounds = method(linked)
    assert len(fingerprints) > SAMPLE
    recovered, guessed = (pairs_in_order(each.dump, fingerprints, bounds) for each in (control, hidden))
    print(f"of {len(fingerprints)} functions, {recovered:.1%} and {guessed:.1%} of the pairs are in order")
    assert recovered > 0.98
    # Guesses have a standard deviation of at most 0.0106.
    assert abs(guessed - 0.5) < 0.05


def test_audit_finds_no_table(hidden):
    assert hidden.guest.layers()["khide"]["guest_reported"]["tables_hidden"]
    report = audit(hidden.guest, "--expect khide")
    assert report["failed"] == []
    assert report["code_tables"]["whole_memory"]
    assert report["code_tables"]["sources"] == {source: {"places": 0, "share": 0} for source in SOURCES}


def test_audit_finds_readable_tables_and_fails_a_false_claim(host, start):
    with start("readable", khide=1, args="khide.tables=off") as guest:
        assert "the tables that locate code are READABLE" in host.run("xenveil status readable")
        host.run(f"xenstore-write /local/domain/{guest.domid}/data/xenveil/khide-tables on")
        report = audit(guest, "--expect khide")
    print(report["code_tables"])
    assert report["failed"] == ["khide"]
    assert f"these can be read: {', '.join(SOURCES)};" in report["layers"]["khide"]["detail"]
    assert all(report["code_tables"]["sources"][source]["share"] > 0.75 for source in ("kallsyms", "orc", "ftrace"))


def times(a, b):
    """Multiplies in the field of AES."""
    return 0 if not b else (a if b & 1 else 0) ^ times(a << 1 ^ (0x11B if a & 0x80 else 0), b >> 1)


def aes(round_keys, block):
    """AES-128 after FIPS 197, which no library offers with independent round keys."""
    inverses = [0, *(next(b for b in range(256) if times(a, b) == 1) for a in range(1, 256))]
    box = [reduce(xor, (each * 0x101 >> 8 - turn & 0xFF for turn in range(5)), 0x63) for each in inverses]
    state = list(map(xor, block, round_keys[0]))
    for number, key in enumerate(round_keys[1:], 1):
        state = [box[state[(i + 4 * (i % 4)) % 16]] for i in range(16)]
        if number < 10:
            mixed = ([state[i - i % 4 + (i + row) % 4] for row in range(4)] for i in range(16))
            state = [times(a, 2) ^ times(b, 3) ^ c ^ d for a, b, c, d in mixed]
        state = list(map(xor, state, key))
    return bytes(state)


def half_keys(guest, dump):
    """Takes the key out of the hidden code, as only dom0 can."""
    halves, extents = [], {}
    for (place,) in struct.iter_unpack("<Q", dump.linked.between("khide_half_keys", "khide_half_keys_end")):
        physical = dump.running(place) - dump.base + dump.physical
        for start in physical & -(2 << 20), physical + 7 & -(2 << 20):
            if start not in extents:
                extents[start] = fetch(guest.host, f"dom0-probe export {guest.domid} {start // PAGE:x}")
        halves.append(bytes(extents[at & -(2 << 20)][at % (2 << 20)] for at in range(physical, physical + 8)))
    return halves


def test_key_stays_out_of_memory_under_a_storm_of_interrupts(host, hidden, linked):
    guest = hidden.guest
    if not isinstance(guest, Probed):
        halves = half_keys(guest, hidden.dump)
        assert [half for half in halves if half[1:] in hidden.dump.bytes] == []
        return

    host.run(f"xl vcpu-pin {guest.domid} 0 0; xl vcpu-pin {guest.domid} 1 1")
    guest.run("taskset -p 1 $PPID")
    cipher = hidden.dump.running(linked.symbols["khide_aes_ctr"])
    caught, interrupts, lookups, wrong = struct.unpack("<4I", guest.probe("storm", cipher))
    print(f"{caught} NMIs in the cipher, {interrupts} interrupts, {lookups} lookups")
    assert (caught, wrong) == (300, 0)
    assert min(interrupts, lookups) > 100

    dump = Dump(guest, linked)
    halves = half_keys(guest, dump)
    # The first byte is left out, as a nonce is added to it in one of them.
    assert [half for half in halves if half[1:] in dump.bytes] == []

    # The control: this is the real key, since it decrypts a table, and the search finds what the handler has saved.
    table = dump.running(linked.symbols["__start___ex_table"])
    pad = aes([a + b for a, b in zip(halves[::2], halves[1::2], strict=True)], struct.pack("<QQ", table, 2))
    (offset,) = struct.unpack_from("<i", bytes(map(xor, pad, dump.read(table, 16))))
    assert table + offset - dump.base + linked.text.start in linked.text
    assert dump.bytes.count(bytes(range(13 * 16, 16 * 16))) >= caught / 2
