# SPDX-License-Identifier: MIT
"""Properties of diversity that take several builds of a small kernel to show."""

import re
from collections import Counter

import pytest

from support import CACHE, census, survival
from support.probing import SELFTESTS, run_selftests
from support.subjects import small_kernel
from xenveil_lab import PlainGuest, make_initrd

pytestmark = pytest.mark.qemu


def test_scanner_ignores_nops_and_addresses_but_not_registers(tmp_path):
    scanner = census.compile_scanner(tmp_path)

    def first(code):
        return census.scan(scanner, bytes.fromhex(code), 0x1000, 0x1106, 0x2000, 0x2100)[0].get(0x1000)

    assert first("5b c3") == first("90 5b 0f1f00 c3") == first("5b e900010000") != first("5d c3")
    assert first("488b0500001000 c3") == first("488b0500002000 c3") is not None
    assert first("5b e8fa0f0000") not in (None, first("5b e81a100000"))
    assert [first(code) for code in ("5b e900020000", "5b cc c3", "7400 c3", "5b" * 6 + "c3")] == [None] * 4


@pytest.mark.long
def test_gadgets_survive_only_without_the_plugin():
    plain, builds = survival.measure("plain"), survival.measure("default")
    assert all(build.by_address == plain[0].by_address for build in plain)
    assert survival.survivors((build.by_offset for build in plain), 5) == len(plain[0].by_offset) > 50_000
    assert survival.survivors((build.by_address_and_function for build in builds), 5) == 0
    # Absent system calls are a row of equal stubs, so an address there may hold one of them, by chance, in every build.
    assert survival.survivors((build.by_address for build in builds), 5) <= 5
    assert survival.survivors((build.by_offset for build in builds), 5) <= len(builds[0].by_offset) / 100
    assert (survival.predicted(plain), survival.predicted(builds) < 0.25) == (1, True)


@pytest.mark.long
def test_same_seed_gives_the_same_image(tmp_path):
    """The second build uses another cache, so that nothing is reused and every path differs."""
    (tmp_path / "xenveil/fetched").mkdir(parents=True)
    (tmp_path / "xenveil/fetched/linux").symlink_to(CACHE / "fetched/linux")
    again = small_kernel("default", 1, "again", XDG_CACHE_HOME=str(tmp_path))
    images = [
        (folder / "vmlinuz").read_bytes() for folder in (small_kernel("default", 1), again, small_kernel("default", 2))
    ]
    assert [image == images[0] for image in images] == [True, True, False]


@pytest.mark.long
def test_kernel_without_the_plugin_stops_if_diversity_is_required(tmp_path):
    guest = PlainGuest(small_kernel("plain", 1) / "vmlinuz", make_initrd(tmp_path / "i"), "xenveil.require=diversity")
    # Without ACPI this kernel cannot power off, so QEMU does not end.
    guest.ready = "System halted"
    with guest:
        assert "diversity is required but not in force" in guest.console()


def own_test_results(kernel, scratch):
    suites = sorted(path.name for path in kernel.glob("lib/**/*.ko") if path.name != "kunit.ko")
    initrd = make_initrd(scratch / "initrd", files=[*kernel.glob("lib/**/*.ko"), *SELFTESTS])
    with PlainGuest(kernel / "vmlinuz", initrd) as guest:
        guest.run("".join(f"insmod /{name}\n" for name in ["kunit.ko", *suites]))
        results = re.findall(r"(?m)^ *((?:not )?ok) \d+ (\w+)", guest.run("cat /sys/kernel/debug/kunit/*/results"))
        return results, {name: status for name, status in run_selftests(guest).items() if name.endswith("_64")}


@pytest.mark.long
def test_linuxs_own_tests_give_the_same_results(tmp_path):
    plain, diversified = (own_test_results(small_kernel(each, 1), tmp_path) for each in ("plain", "default"))
    kunit, selftests = plain
    print(f"KUnit: {Counter(result for result, _ in kunit)}. Selftests: {selftests}")
    assert diversified == plain
    assert sum(result == "ok" for result, _ in kunit) > 150
    assert list(selftests.values()).count(0) > len(selftests) / 2
