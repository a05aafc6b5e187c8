# SPDX-License-Identifier: MIT
"""Neither of our kernels is less hardened than the Debian kernel that it replaces."""

import re
import subprocess
import sys

import pytest

import kspp
from support import BUILD, CACHE, TOP, release_of
from support.probing import assert_healthy
from xenveil_lab import Kernel, PlainGuest, make_initrd

pytestmark = pytest.mark.qemu

DEBIAN = BUILD / "lab/debian-6.12/config"
# Every option of these families that Debian turns on counts as hardening, as does every item of KSPP's that it meets.
FAMILIES = re.compile(
    "CONFIG_(SECURITY|MITIGATION_|RANDOMIZE_|STRICT_|STACKPROTECTOR|INIT_(ON|STACK)_|SLAB_(BUCKETS|FREELIST)|VMAP_STACK"
    "|AUDIT|SECCOMP|DEBUG_WX|BPF_(UNPRIV|LSM)|X86_(KERNEL_IBT|UMIP|INTEL_(TSX_MODE_OFF|MEMORY))|IMA$|EVM$|SYN_COOKIES)"
)
IN_NEITHER = {
    "X86_KERNEL_IBT": "Xen 4.17 offers its guests no IBT, and the layers cannot be built with it",
    "KFENCE": "it changes pages behind FLARE's back, and Debian leaves it idle",
    "STRICT_DEVMEM": "there is no /dev/mem at all",
}
NOT_IN_SMALL = {
    "SECURITY_(SELINUX|TOMOYO|IPE).*|BPF_LSM|IMA|EVM": "Debian's default is AppArmor, and CI is short of time",
    "SECURITY_(INFINIBAND|NETWORK_XFRM)|INTEL_IOMMU_SVM|MITIGATION_VMSCAPE": "what they guard is not built",
}


def options_of(path):
    return dict(re.findall(r"^(CONFIG_\w+)=(.*)", path.read_text(), re.M))


def hardening_of(options):
    families = {name.removeprefix("CONFIG_") for name in filter(FAMILIES.match, options) if options[name] == "y"}
    return families | kspp.met(kspp.ITEMS, options)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Has Kconfig work out the full kernel's configuration, as the build does before its hours of compiling."""
    folder = tmp_path_factory.mktemp("full")
    configure = sys.executable, "-B", TOP / "guest-linux/configure.py"
    parts = DEBIAN, TOP / "guest-linux/full.config", TOP / "guest-linux/hardening.config"
    (folder / "wanted").write_bytes(subprocess.check_output([*configure, "merge", *parts]))
    make = "make", "-s", "-C", CACHE / "linux/tree", f"O={folder}", f"KCONFIG_ALLCONFIG={folder}/wanted", "alldefconfig"
    subprocess.run(make, env={"PATH": "/usr/bin:/bin"}, check=True)
    subprocess.run([*configure, "check", *parts, folder / ".config"], check=True)
    return options_of(folder / ".config")


def test_both_kernels_have_what_debians_has(full):
    debian, small = hardening_of(options_of(DEBIAN)), hardening_of(options_of(BUILD / "guest/config"))
    assert debian - hardening_of(full) == set(IN_NEITHER)
    assert {name for name in debian - small if not re.fullmatch("|".join(NOT_IN_SMALL), name)} == set(IN_NEITHER)


def test_full_kernel_meets_most_of_kspp(full):
    ours, debian = (len(kspp.met(kspp.ITEMS, options)) for options in (full, options_of(DEBIAN)))
    small = len(kspp.met(kspp.ITEMS, options_of(BUILD / "guest/config")))
    print(
        f"Of {len(kspp.ITEMS.split())} items, the full kernel meets {ours}, the small one {small}, Debian's {debian}."
    )
    assert ours >= max(60, debian + 14)


def test_full_kernel_loses_no_driver_or_feature_unawares(full):
    lost = {
        name.removeprefix("CONFIG_") for name, value in options_of(DEBIAN).items() if value in "ym" and name not in full
    }
    on_purpose = (
        "(IO_|STRICT_)*DEVMEM|KFENCE|X86_MSR|LDISC_AUTOLOAD|SLAB_MERGE_DEFAULT|X86_KERNEL_IBT|LIVEPATCH|(ASM_)?MODVERSIONS"
        "|MODULE_(FORCE_LOAD|SIG_SHA256|COMPRESS_ALL)|KERNEL_ZSTD|IOMMU_DEFAULT_DMA_LAZY|INTEL_IOMMU_DEFAULT_ON_INTGPU_OFF"
    )
    assert {name for name in lost if not re.fullmatch(on_purpose, name)} == set()


def test_signed_modules_load_untainted_and_another_builds_do_not(tmp_path):
    (ours,) = Kernel().modules("dummy")
    release = release_of()
    assert re.fullmatch(r"6\.[0-9.]+-xenveil-[0-9a-f]{12}", release)
    unsigned = ours.read_bytes().removesuffix(b"~Module signature appended~\n")
    (tmp_path / "unsigned.ko").write_bytes(unsigned)
    (tmp_path / "other.ko").write_bytes(unsigned.replace(release[-12:].encode(), b"0" * 12))

    initrd = make_initrd(tmp_path / "initrd", files=[ours, *tmp_path.glob("*.ko")])
    with PlainGuest(BUILD / "guest/vmlinuz", initrd) as guest:
        assert guest.run("insmod /dummy.ko; cat /sys/module/dummy/taint; rmmod dummy") == ""
        assert "invalid module format" in guest.attempt("insmod /other.ko").output
        assert guest.run("insmod /unsigned.ko; cat /sys/module/dummy/taint") == "E"
        settings = "kernel/perf_event_paranoid vm/mmap_min_addr dev/tty/ldisc_autoload"
        assert guest.run(f"cd /proc/sys; cat {settings}; cd /").split() == ["3", "65536", "0"]
        security = guest.run("mount -t securityfs none /sys/kernel/security; cat /sys/kernel/security/lsm")
        assert {"apparmor", "yama", "landlock", "lockdown"} <= set(security.split(","))
        assert_healthy(guest)
