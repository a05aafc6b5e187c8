# SPDX-License-Identifier: MIT
"""Modules are hidden from load to unload, and no copy of any hidden code stays in the guest's memory."""

import errno
import io
import lzma
import random
import shutil
import struct
import subprocess
from collections import Counter

import pytest
from elftools.elf.elffile import ELFFile

from support import BUILD
from support.probing import NOP, PAGE, PROBES, Probed, assert_healthy, make_disk, read_function
from xenveil_lab import Kernel, make_initrd
from xenveil_lab.initrd import DISK_DRIVERS

pytestmark = pytest.mark.xen

SAMPLE = 64
# A patched instruction may have its opcode outside the sample.
MARGIN = 8
MEMORY_MB = 128
PACKED = ("e1000", "tun")
# Opcodes that the kernel patches without a relocation or an alternative: jumps, NOPs, LOCK, runtime constants.
PATCHED_BYTES = set(b"\xe8\xe9\xeb\x1f\x90\xf0\xcd\xc1")
# Samples avoid this padding, because LAZARUS writes its jumps into it at boot.
ROOM_FOR_JUMP = b"\xcc" * 5


def module(name):
    (path,) = Kernel().modules(name)
    return path


def changed_offsets(elf, index, text):
    """Where loading and alternatives make the code in memory differ from the file's."""
    changed = set()
    if elf["e_type"] == "ET_REL":
        relocations, alternatives = (
            elf.get_section_by_name(f".rela{name}") for name in (text.name, ".altinstructions")
        )
        for relocation in relocations.iter_relocations() if relocations else ():
            changed.update(range(relocation["r_offset"], relocation["r_offset"] + 8))
        for relocation in alternatives.iter_relocations() if alternatives else ():
            if elf.get_section_by_name(".symtab").get_symbol(relocation["r_info_sym"])["st_shndx"] == index:
                changed.update(range(relocation["r_addend"], relocation["r_addend"] + SAMPLE))
    else:
        table = elf.get_section_by_name(".altinstructions")
        for row, (offset, size) in enumerate(struct.iter_unpack("<i8xBx", table.data())):
            start = table["sh_addr"] + 14 * row + offset - text["sh_addr"]
            changed.update(range(start, start + size))
    return changed


def samples_of(path, count):
    elf, found = ELFFile(io.BytesIO(path.read_bytes())), []
    for index, text in enumerate(elf.iter_sections()):
        if text.name.startswith(".text.") and text["sh_size"] > 8 * SAMPLE:
            code, changed = text.data(), changed_offsets(elf, index, text)
            found += [
                sample
                for start in range(0, len(code) - SAMPLE, SAMPLE)
                if len(set(sample := code[start : start + SAMPLE])) >= 16
                and PATCHED_BYTES.isdisjoint(code[max(0, start - MARGIN) : start + SAMPLE + MARGIN])
                and not (text.name == ".text.fixed" and ROOM_FOR_JUMP in code[max(0, start - 4) : start + SAMPLE + 4])
                and changed.isdisjoint(range(start, start + SAMPLE))
            ]
    assert len(found) >= 5
    return random.Random(1).sample(found, min(count, len(found)))


def packed(name):
    """Returns the module compressed with xz, in the form that kbuild writes."""
    return lzma.compress(module(name).read_bytes(), check=lzma.CHECK_CRC32, preset=0)


@pytest.fixture(scope="module")
def samples():
    """Samples of the kernel's and the modules' code, and of compressed modules, which a reader could unpack.

    Each comes with the name of its source.
    """
    found = [("vmlinux", sample) for sample in samples_of(BUILD / "guest/vmlinux", 200)]
    for name in "fuse", "overlay", "bridge", *PACKED:
        found += [(name, sample) for sample in samples_of(module(name), 20)]
    for name in PACKED:
        found += [(f"{name}.xz", packed(name)[start : start + SAMPLE]) for start in range(1024, 5 * PAGE, PAGE)]
    return found


@pytest.fixture(scope="module")
def host(boot_host, tmp_path_factory, samples):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "samples").write_bytes(bytes(byte ^ 0xFF for _, sample in samples for byte in sample))
    (folder / "root").mkdir()
    for name in "overlay", "dummy", "llc", "stp", "bridge":
        shutil.copy(module(name), folder / "root")
    for name in PACKED:
        (folder / f"root/{name}.ko.xz").write_bytes(packed(name))
    files = {"/lab/disk.img": make_disk(folder / "disk.img", folder / "root")}
    extras = [PROBES / "guest-probe", PROBES / "probe.ko", folder / "samples", module("fuse")]
    initrd = make_initrd(folder / "initrd", Kernel().drivers(*DISK_DRIVERS), extras)
    subprocess.run(["zstd", "-q", "-3", initrd], check=True)
    with boot_host("intel", files={**files, "/lab/initrd.zst": folder / "initrd.zst"}) as running:
        yield running


def start(host, **settings):
    disk = ["/lab/disk.img,raw,xvda,ro"]
    return Probed(host, "modules", memory=MEMORY_MB, ramdisk="/lab/initrd.zst", disk=disk, **settings)


def search(guest):
    """Loads modules in several ways, and returns the numbers of the samples that are then in the guest's memory.

    One module comes from a compressed initramfs, which switch_root would delete, and one from a disk. A third fails
    to load at first, for want of the modules that it depends on. The kernel unpacks a fourth, and insmod a fifth.
    """
    guest.run("insmod /fuse.ko; rm /fuse.ko; mount -r /dev/xvda /mnt; insmod /mnt/overlay.ko")
    assert guest.attempt("/guest-probe insmod /mnt/bridge.ko").output.strip() == str(errno.ENOENT)
    guest.run("for name in llc stp bridge; do insmod /mnt/$name.ko; done")
    assert (
        guest.run("/guest-probe insmod /mnt/e1000.ko.xz; insmod /mnt/tun.ko.xz; grep -c ^tun /proc/modules") == "0\n1"
    )
    return guest.run(f"/guest-probe search /samples {MEMORY_MB << 20:x}").split()


def test_control_finds_the_samples_of_every_source_and_may_probe_anywhere(host, samples):
    """The search misses the odd sample that lies across two pages of a module, which are apart in physical memory."""
    with start(host) as guest:
        found = Counter(samples[int(number)][0] for number in search(guest))
        for source, count in Counter(source for source, _ in samples).items():
            assert found[source] > count * 3 / 4, source
        assert NOP * 8 not in read_function(guest, "fuse_dev_read.moving")
        guest.run("echo p:middle vfs_write+5 >/sys/kernel/debug/tracing/kprobe_events")
        assert guest.run("/guest-probe kexec") == "0"


class TestHidden:
    @pytest.fixture(scope="class")
    def guest(self, host):
        with start(host, khide=1) as running:
            yield running
            assert_healthy(running)

    @pytest.fixture(scope="class", autouse=True)
    def found(self, guest):
        """The search also mounts the disk and loads the modules that the other tests use."""
        return search(guest)

    def test_no_sample_is_anywhere_in_memory(self, guest, found):
        assert found == []
        assert read_function(guest, "fuse_dev_read.moving") == NOP * 64

    def test_hidden_module_works(self, guest):
        mount = "mount -t overlay -o lowerdir=/mnt:/etc overlay /tmp"
        assert "dummy.ko" in guest.run(f"{mount}; ls /tmp; umount /tmp")

    def test_loads_and_unloads_leave_nothing_behind(self, host, guest, long):
        def usage():
            guest.run("sleep 1")
            status = guest.counters()
            return status["hidden_pages"], status["memory"], int(host.run("dom0-probe free-pages 0"))

        # The first rounds split superpages and fill Xen's small-object heap.
        cycle = "insmod /mnt/dummy.ko; rmmod dummy"
        guest.run(f"{cycle}; {cycle}")
        before = usage()
        guest.run("insmod /mnt/dummy.ko")
        sections = ELFFile(io.BytesIO(module("dummy").read_bytes())).iter_sections()
        assert sum(section["sh_size"] for section in sections if section.name.startswith(".text")) < PAGE
        # The module has one page that moves and one that stays. Its init code is gone already.
        assert usage()[0] - before[0] == 2
        guest.run(f"rmmod dummy; for i in $(seq {200 if long else 5}); do {cycle}; done", 3600)
        assert usage() == before


@pytest.mark.long
def test_module_beyond_the_allowance_is_not_loaded(host):
    with start(host, khide=1, khide_memory=20) as guest:
        assert guest.probe("fill", 3) == "ENOSPC"
        before = guest.counters()["hidden_pages"]
        assert "No space left" in guest.attempt("insmod /fuse.ko").output
        assert "raise khide_memory" in guest.run("dmesg | grep 'not loading fuse'")
        assert guest.run("head -n 1 /proc/modules").startswith("probe ")
        assert guest.counters()["hidden_pages"] == before
        assert_healthy(guest)


@pytest.mark.long
@pytest.mark.parametrize(("args", "moved"), [("", False), ("memmap=4K$0x1100000", True)])
def test_erasing_starts_before_any_copy_of_the_initrd_is_freed(host, args, moved):
    """The builder puts the initrd at 16 MiB. With a hole in that memory, Linux moves it before its allocator starts."""
    with Probed(host, "early", args=args, khide=1, kaslr="base") as guest:
        log = guest.run("dmesg | grep -e RAMDISK -e 'heap free' -e 'zeroed from here'")
        assert ("Move RAMDISK" in log, "heap free:on" in log, "zeroed from here" in log) == (moved, moved, not moved)
