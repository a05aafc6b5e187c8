# SPDX-License-Identifier: MIT
"""FLARE's dummies are harmless, and keep up with what they stand for."""

import pytest

from support.probing import assert_healthy, layout_of, run_workload
from support.subjects import small_kernel
from support.surveying import BOTH, FLARE_ALONE, Surveyed
from support.visible_map import visible_map
from xenveil.paging import leaks, ranges
from xenveil.paging.shapes import Shapes
from xenveil_lab import LabError, make_initrd

pytestmark = pytest.mark.qemu

GIB = 1 << 30
MODULE_CODE, MODULE_DATA = 0xFFFFFFFFD0000000, 0xFFFFFFFFF0000000
TRAPS = b"\xcc" * 8


def leaked(guest):
    return {name: leak["leaked_bits"] for name, leak in guest.survey().leaks.items()}


@pytest.fixture(scope="module")
def guest(boot):
    with boot(FLARE_ALONE) as running:
        yield running


def dummies_of(guest):
    layout = layout_of(guest)
    period = len(guest.survey().kernel.ranges["image"].real) * ranges.SLOT
    twin = layout.text + (period if layout.text < ranges.IMAGE_START + GIB // 2 else -period)
    return {
        twin: TRAPS,
        twin + period - 8: bytes(8),
        MODULE_CODE: TRAPS,
        MODULE_DATA: bytes(8),
        **{base - GIB: bytes(8) for base in (layout.direct_map, layout.vmemmap)},
        layout.vmalloc + GIB: bytes(8),
    }


@pytest.mark.parametrize("args", [FLARE_ALONE, "xenveil.require=lazarus,flare", ""])
def test_dummies_hold_traps_or_zeroes_and_cannot_be_written(boot, args):
    """With no switch on the command line there are no dummies, and a wild read oopses."""
    with boot(args) as guest:
        for address, content in dummies_of(guest).items():
            expected = (content, "EFAULT") if args else ("EFAULT", "ENXIO")
            assert (guest.probe("peek", address), guest.probe("touch", address)) == expected, hex(address)
        assert guest.probe("stack") == b"\0\1\0"
        assert "passed, no W+X pages found" in guest.run("dmesg | grep W+X")

        survey = guest.survey()
        runs = visible_map(guest.read, survey.root, ["image", "modules", "fixed"]).values()
        assert not [run for each in runs for run in each if run[6] and not run[3]]
        if args:
            alias = layout_of(guest).direct_map + survey.tables.translate(survey.root, MODULE_CODE) * 4096
            assert (guest.probe("peek", alias), guest.probe("touch", alias)) == (TRAPS, "EFAULT")
            assert guest.probe("load", MODULE_DATA) == bytes(64)
        else:
            with pytest.raises(LabError, match="(?s)unable to handle page fault.*probe_load.*Kernel panic"):
                guest.probe("load", MODULE_DATA)


@pytest.mark.parametrize(
    ("address", "words"), [(MODULE_CODE, "Oops: int3"), (MODULE_DATA, "execute NX-protected page")]
)
def test_jump_into_a_dummy_oopses(boot, address, words):
    with boot(FLARE_ALONE) as guest, pytest.raises(LabError, match=f"(?s){words}.*probe_jump.*Kernel panic"):
        guest.probe("jump", address)


def test_stacks_keep_their_guards_as_vmalloc_grows(guest):
    answers = guest.run(
        "for i in $(seq 250); do (exec 3<>/sys/kernel/debug/probe/run; echo stack >&3; cat <&3 >/run/stack.$i;"
        " exec sleep 100) >/dev/null 2>&1 & done; until [ -s /run/stack.250 ]; do sleep 0.1; done; sleep 1\n"
        "cat /run/stack.*; killall sleep"
    )
    assert answers == "000100" * 250


def test_dummy_returns_when_a_module_leaves(guest):
    address = int(guest.run("insmod /fuse.ko; grep ^fuse /proc/modules | cut -d ' ' -f 6"), 16)
    assert guest.probe("peek", address + 64) != TRAPS
    guest.run("rmmod fuse")
    assert guest.probe("peek", address + 64) == TRAPS


def test_filters_cannot_take_all_room_for_code(guest):
    assert int(guest.run("cat /proc/sys/net/core/bpf_jit_limit")) == (ranges.MODULES_END - ranges.MODULES_START) // 4


def test_mirror_follows_a_hole_that_a_user_makes(guest):
    def mapped():
        survey = guest.survey()
        base = survey.kernel.ranges["direct_map"].base
        slots = range(base, base + GIB, ranges.SLOT)
        return sum(512**page.level for slot in slots for page in survey.tables.pages(survey.root, slot))

    before = mapped()
    guest.run("/guest-probe secret >/run/secret & until [ -s /run/secret ]; do sleep 0.1; done")
    assert mapped() == before - 1
    assert leaked(guest)["direct_map"] == 0


def test_dummies_span_the_same_places_in_every_boot(boot, guest):
    """The edges of the dummies must not depend on the layout, which only a comparison of boots can show."""
    seen = {"direct_map": [], "vmemmap": []}
    surveys = [guest.survey()]
    for _ in range(2):
        with boot(FLARE_ALONE) as other:
            surveys.append(other.survey())
    for survey in surveys:
        for name, found in seen.items():
            place = survey.kernel.ranges[name]
            found.append((place.base, leaks.look_alikes(Shapes(survey.tables, survey.root, "all"), place)))
    for found in seen.values():
        assert (len({base for base, _ in found}) > 1, len({alike for _, alike in found})) == (True, 1)


def test_large_guest_leaks_its_period(boot):
    """With the PCI hole, 4 GiB of RAM reach into the fifth GiB, so the dummies repeat only every 8 GiB."""
    with boot(FLARE_ALONE, memory=4096, options=("-cpu", "qemu64,+rdrand,+pdpe1gb")) as guest:
        run_workload(guest, 2)
        assert (leaked(guest)["direct_map"], leaked(guest)["vmemmap"]) == (3, 0)


def test_five_levels(boot):
    with boot(BOTH, options=("-cpu", "qemu64,+rdrand,+la57")) as guest:
        layout = layout_of(guest)
        assert layout.direct_map < ranges.REGIONS_START
        assert [guest.probe("peek", address) for address in (0xFF11 << 48, layout.direct_map - GIB)] == [bytes(8)] * 2
        assert guest.probe("stack") == b"\0\1\0"
        guest.run("/guest-probe loop module 2")
        run_workload(guest, 2)
        assert_healthy(guest)


@pytest.mark.long
def test_dummies_make_way_for_new_memory(tmp_path):
    kernel, initrd = small_kernel("default", 1) / "vmlinuz", make_initrd(tmp_path / "initrd")
    with Surveyed(kernel, initrd, f"{FLARE_ALONE} mem=256M memhp_default_state=online", memory=3072) as guest:
        assert leaked(guest)["direct_map"] == 0
        guest.run(f"for i in 0 1 2; do echo $(({2 * GIB} + (i << 27))) >/sys/devices/system/memory/probe; done")
        guest.run("mount -t tmpfs -o size=1G tmp /mnt; dd if=/dev/zero of=/mnt/fill bs=1M count=400")
        assert (leaked(guest)["direct_map"], leaked(guest)["vmemmap"]) == (2, 0)
        assert_healthy(guest)
