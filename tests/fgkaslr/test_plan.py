# SPDX-License-Identifier: MIT
"""The guest kernel's plan, held against its own link."""

import json
import math
import os
import re
import subprocess
from collections import Counter

import pytest

from link import read_map
from support import BUILD, CACHE, images
from support.cache import cached
from xenveil.elf import KERNEL_MAP, Elf
from xenveil.kernel import kernel_file, loader

VMLINUZ = BUILD / "guest/vmlinuz"
WORK = CACHE / "linux"
STT_FUNC = 2


@pytest.fixture(scope="module")
def kernel():
    return kernel_file.read(VMLINUZ).kernel


@pytest.fixture(scope="module")
def vmlinux():
    return Elf((BUILD / "guest/vmlinux").read_bytes())


@pytest.fixture(scope="module")
def symbols(vmlinux):
    return {vmlinux.symbol_name(symbol): symbol.value for symbol in vmlinux.symbols}


@pytest.mark.qemu
def test_nearly_all_code_is_shuffled(kernel, vmlinux, symbols):
    plan = kernel.plan()
    start = KERNEL_MAP + kernel.start + plan.tables[0].position
    shuffled = range(start, start + sum(loader.unit_sizes(plan)))
    functions = {
        symbol.value: symbol.size
        for symbol in vmlinux.symbols
        if symbol.info & 15 == STT_FUNC
        and symbols["_stext"] <= symbol.value < symbols["_etext"]
        and not vmlinux.symbol_name(symbol).startswith("__pfx_")
    }
    share = sum(size for address, size in functions.items() if address in shuffled) / sum(functions.values())
    print(f"{share:.1%} of {sum(functions.values()):,} bytes")
    assert share >= 0.95
    # Each function is a unit of its own.
    assert plan.nr_units >= sum(address in shuffled for address in functions) * 0.999


@pytest.mark.qemu
def test_identity_order_reproduces_the_input(kernel):
    order = loader.draw_order(kernel.plan(), bytes(32))
    order[:] = range(len(order))
    same = kernel.load(0x2400000, order) == kernel.load(0x2400000)
    assert same


def test_order_of_a_seed_never_changes():
    """Layout records keep only the seed, so a change in the order would make old records useless."""
    assert list(loader.draw_order(loader.Plan(nr_units=12), bytes(range(32)))) == [2, 10, 3, 7, 11, 5, 0, 1, 8, 6, 9, 4]


def chi_squared(values, cells):
    counts, expected = Counter(values), len(values) / cells
    assert set(counts) <= set(range(cells))
    return sum((counts[cell] - expected) ** 2 / expected for cell in range(cells))


@pytest.mark.qemu
def test_layouts_are_uniform_and_inspect_has_their_bits(kernel):
    plan, seeds = kernel.plan(), [number.to_bytes(32) for number in range(1000)]
    sizes = loader.unit_sizes(plan)
    watched = {unit: sum(sizes[:unit]) for unit in (0, 1, plan.nr_units // 2, plan.nr_units - 1)}
    layouts = [kernel.place(1024 << 20, seed) for seed in seeds]
    virtual, physical = layouts[0].virtual_slots, layouts[0].physical_slots
    moves = (loader.unit_moves(plan, loader.draw_order(plan, seed)) for seed in seeds)
    positions = [[start + each[unit] for unit, start in watched.items()] for each in moves]

    lowest = min(layout.physical_address for layout in layouts)
    samples = [
        [(layout.virtual_offset // loader.ALIGN - 1) * 20 // virtual for layout in layouts],
        [(layout.physical_address - lowest) // loader.ALIGN * 20 // physical for layout in layouts],
        *([row[column] * 20 // sum(sizes) for row in positions] for column in range(len(watched))),
        # Neighbours in the link do not stay together.
        [(row[1] - row[0]) % sum(sizes) * 20 // sum(sizes) for row in positions],
    ]
    # With 19 degrees of freedom, a uniform sample exceeds this bound with a probability of about 0.0001.
    assert max(chi_squared(sample, 20) for sample in samples) < 50.8

    layers = json.loads(images.xenveil("inspect", "--json", VMLINUZ).stdout)["layers"]
    offsets = {layout.virtual_offset for layout in layouts}
    # 1,000 draws from n values give about n * (1 - exp(-1000 / n)) different ones.
    slots = 2 ** layers["kaslr"]["virtual_bits"]
    assert len(offsets) == pytest.approx(slots * (1 - math.exp(-1000 / slots)), rel=0.07)
    assert layers["kaslr"]["physical_bits"] == round(math.log2(physical), 1)
    assert layers["fgkaslr"]["position_bits"] == round(math.log2(len(sizes)), 1)
    assert layers["fgkaslr"]["order_bits"] == 256


# This script repeats the steps of Linux's scripts/link-vmlinux.sh.
RELINK = r"""
link() {
    ld -m elf_x86_64 -z noexecstack --no-warn-rwx-segments --emit-relocs --discard-none -z max-page-size=0x200000 \
        --build-id=sha1 --strip-debug --script="$OUT/script" -o "$OUT/vmlinux" --whole-archive vmlinux.a \
        .vmlinux.export.o init/version-timestamp.o --no-whole-archive "$1"
}
link "$KALLSYMS"
nm -n "$OUT/vmlinux" | sed -f ../tree/scripts/mksysmap >"$OUT/symbols"
scripts/kallsyms --all-symbols --absolute-percpu "$OUT/symbols" | grep -v '^#include' >"$OUT/kallsyms.S"
gcc -DBITS_PER_LONG=64 -c -o "$OUT/kallsyms.o" "$OUT/kallsyms.S"
link "$OUT/kallsyms.o"
nm -S "$OUT/vmlinux" >"$OUT/sizes"
scripts/sorttable -s "$OUT/sizes" "$OUT/vmlinux"
"""


def relink(folder, region, order):
    obj = WORK / "obj"
    assert (WORK / "out/.key").read_text() == (BUILD / "guest/.key").read_text(), "run 'make' again"
    inputs = read_map(obj / "vmlinux.map")
    units = sorted(each for each in inputs if each.size and 0 <= each.address - region.address < region.size)
    listed = "\n".join(f"vmlinux.a:{units[unit].file}({units[unit].name})" for unit in order)
    script = (obj / "arch/x86/kernel/vmlinux.lds").read_text()
    (folder / "script").write_text(re.sub(r"SUBALIGN\(16\) \{", lambda match: match[0] + listed, script))
    kallsyms = next(each.file for each in inputs if each.file.endswith(".kallsyms.o"))
    environment = {**os.environ, "OUT": str(folder), "KALLSYMS": kallsyms, "LC_ALL": "C"}
    subprocess.run(["bash", "-eo", "pipefail", "-c", RELINK], cwd=obj, env=environment, check=True)


@pytest.mark.qemu
def test_shuffled_image_agrees_with_a_real_relink(kernel, vmlinux, symbols, tmp_path):
    seed = "5eed"
    order = loader.draw_order(kernel.plan(), bytes.fromhex(seed.zfill(64)))
    inputs = [BUILD / "guest/vmlinux", bytes(order), RELINK]
    link_folder = cached(inputs, lambda folder: relink(folder, vmlinux.section(".text.shuffled"), order))
    relinked = link_folder / "vmlinux"
    # The relinked file still has its relocation sections, so this also tests randomize on that kind of input.
    ours, theirs = (
        Elf(images.randomize(source, tmp_path / mode, "--mode", mode, "--seed", seed).read_bytes())
        for source, mode in ((VMLINUZ, "function"), (relinked, "base"))
    )
    assert ours.loads[1] == theirs.loads[1]

    def comparable(output):
        image = bytearray(output.data[output.loads[1].offset :])
        at = {name: address - symbols["_text"] for name, address in symbols.items()}
        image[at["fgkaslr_shuffled"]] = 0
        build_id = image.index(bytes.fromhex(output.build_id()), at["__start_notes"])
        image[build_id : build_id + 20] = bytes(20)
        # The linker sorts equal names by address, while the loader leaves them in their order.
        index, done = at["kallsyms_seqs_of_names"], 0
        for _, count in sorted(Counter(names).items()):
            run = slice(index + 3 * done, index + 3 * (done + count))
            image[run] = b"".join(sorted(image[run][i : i + 3] for i in range(0, 3 * count, 3)))
            done += count
        return image

    names = re.findall(r"\.long\t\S+\t/\* \S(\S+) \*/", (link_folder / "kallsyms.S").read_text())
    left, right = comparable(ours), comparable(theirs)
    differing = [
        hex(symbols["_text"] + at) for at in range(0, len(left), 64) if left[at : at + 64] != right[at : at + 64]
    ]
    assert differing[:10] == []
