# SPDX-License-Identifier: MIT
"""check finds the guest that would start, and never reach its root."""

import functools
import gzip
import random
from pathlib import Path

import pytest

from support import BUILD, images, release_of
from xenveil import XenveilError
from xenveil.commands import check
from xenveil.kernel import kernel_file
from xenveil.ramdisk import reader
from xenveil.xen.host import Host
from xenveil_lab import Kernel, make_initrd
from xenveil_lab.common import tool

OURS, DEBIAN = BUILD / "guest/vmlinuz", BUILD / "lab/debian-6.12/vmlinuz"
read_kernel = functools.cache(kernel_file.read)


@pytest.fixture(scope="module")
def release():
    return release_of()


def archive(files):
    """Packs the files and their folders as 'find . | cpio -o -H newc' does."""
    folders = sorted({str(folder) for name in files for folder in Path(name).parents})
    entries = [(name, 0o40755, b"") for name in folders] + [(name, 0o100644, data) for name, data in files.items()]
    whole = bytearray()
    for name, mode, data in *entries, ("TRAILER!!!", 0, b""):
        fields = len(whole), mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0
        for part in b"070701" + b"%08X" * 13 % fields + name.encode() + b"\0", data:
            whole += part + bytes(-len(part) % 4)
    return bytes(whole)


def distribution(release, driver="xen-blkfront"):
    module = f"usr/lib/modules/{release}/kernel/drivers/block/{driver}.ko.xz"
    return archive({"init": b"#!/bin/sh\n", module: random.Random(1).randbytes(3000)})


def microcode():
    return archive({"kernel/x86/microcode/GenuineIntel.bin": bytes(100)})


def packed(name, data):
    return tool(*images.COMPRESSORS[name].split(), "-c", data=data)


@pytest.fixture
def errors(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_file, "read", read_kernel)

    def errors(data, cmdline="root=/dev/xvda", kernel=OURS, kind="pvh"):
        config = f"name='a'; type='{kind}'; memory=256; kernel='{kernel}'; cmdline='{cmdline}'\n"
        if data is not None:
            (tmp_path / "initrd").write_bytes(data)
            config += f"ramdisk='{tmp_path}/initrd'\n"
        (tmp_path / "a.cfg").write_text(config)
        report = check.collect(tmp_path / "a.cfg", None, Host(tmp_path))
        found = "\n".join(each["message"] for each in report["findings"] if each["kind"] == "error")
        assert report["ok"] == (not found)
        return found

    return errors


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "xen-blkfront built in"),
        ({"kernel": DEBIAN}, "xen-blkfront built in"),
        ({"cmdline": "root=PARTUUID=1234-01"}, "xen-blkfront built in"),
        ({"cmdline": "root=UUID=1234"}, "no device by such a name"),
        ({"cmdline": "root=/dev/sda1", "kind": "hvm"}, "file system built in"),
    ],
)
@pytest.mark.qemu
def test_root_that_needs_a_ramdisk(errors, options, cause):
    found = errors(None, **options)
    assert all(words in found for words in ("cannot mount its root", cause, "no ramdisk", "xenveil initrd"))


@pytest.mark.parametrize("cmdline", ["quiet", "root=/dev/nfs", "root=share rootfstype=9p", "-- root=/dev/xvda"])
@pytest.mark.qemu
def test_root_that_may_need_none(errors, cmdline):
    assert errors(None, cmdline) == ""


@pytest.mark.qemu
def test_ramdisk_is_good_only_for_its_own_kernel(errors, release, tmp_path):
    assert images.xenveil("initrd", "-o", tmp_path / "ours").returncode == 0
    ours = (tmp_path / "ours").read_bytes()
    assert errors(ours) == errors(distribution(release)) == ""
    assert f'another kernel, "{release}"' in errors(ours, kernel=DEBIAN)
    assert f'"6.1.0-9-amd64", not for "{release}"' in errors(distribution("6.1.0-9-amd64"))
    assert "cut short" in errors(ours[: len(ours) // 2], "quiet")
    assert errors(make_initrd(tmp_path / "lab", files=Kernel().modules("dummy")).read_bytes(), "", DEBIAN) == ""


@pytest.mark.qemu
def test_ramdisk_that_cannot_do_its_job(errors, release):
    whole = distribution(release)
    for data, words in (
        (b"", "is empty"),
        (images.our_kernel()[:5000], "no cpio archive"),
        (gzip.compress(b"text" * 100), "no cpio archive"),
        (whole[:120] + b"x" + whole[121:], "corrupt"),
        (gzip.compress(whole[:-600]), "cut short"),
        (microcode(), "has no /init"),
        (distribution(release, "virtio_blk"), "does not have it either"),
    ):
        assert words in errors(data)


@pytest.mark.qemu
def test_what_linux_takes_is_no_error(errors, release, tmp_path):
    whole = distribution(release)
    tool("mke2fs", "-q", "-t", "ext2", tmp_path / "ext2", "1M")
    assert errors(gzip.compress((tmp_path / "ext2").read_bytes()), "root=/dev/ram0") == ""
    assert errors(gzip.compress(whole) + b"kernel.quiet = 1\n\0\0\0#BOOTCONFIG\n") == ""
    assert errors(packed("zstd", microcode() + whole) + bytes(7) + packed("xz", microcode())) == ""


@pytest.mark.parametrize("name", ["none", *images.COMPRESSORS])
def test_every_cut_is_found(tmp_path, name, long):
    rng, path, first = random.Random(name), tmp_path / "initrd", microcode()
    main = distribution("6.12.1")
    # What follows the last name is padding, and an archive that lacks it is not cut.
    main = main[: main.rindex(b"TRAILER!!!") + 14] if name == "none" else packed(name, main)
    path.write_bytes(first + main)
    assert reader.read(path) == reader.Contents(True, True, {"6.12.1"})
    # LZ4 has no end mark, so its magic alone is an empty stream.
    cuts = [cut for cut in range(1, len(main)) if (name, cut) != ("lz4", 4)]
    for cut in cuts if long else (*cuts[:20], *rng.sample(cuts, 60), *cuts[-20:]):
        path.write_bytes(first + main[:cut])
        with pytest.raises(XenveilError, match="cut short"):
            reader.read(path)

    outcomes = set()
    for _ in range(3000 if long else 100):
        damaged = bytearray(main)
        damaged[rng.randrange(rng.choice([40, 300, len(main)]))] = rng.choice([0, 0xFF, rng.randrange(256)])
        path.write_bytes(damaged)
        try:
            reader.read(path)
        except XenveilError as error:
            outcomes.add(str(error).partition(";")[0])
    assert "it is corrupt" in outcomes


@pytest.mark.parametrize("name", images.COMPRESSORS)
def test_archive_of_many_pieces_is_read_to_its_end(tmp_path, name):
    filler = archive({"filler": random.Random(2).randbytes(300_000) + bytes(9 << 20)})
    (tmp_path / "initrd").write_bytes(packed(name, filler) + bytes(4) + gzip.compress(distribution("7.0")))
    assert reader.read(tmp_path / "initrd").releases == {"7.0"}


def test_bomb_is_left_at_the_limit(tmp_path):
    (tmp_path / "initrd").write_bytes(packed("zstd", archive({"zeros": bytes(32 << 20)})) * 40)
    with pytest.raises(reader.OpaqueError, match="1,024 MiB"):
        reader.read(tmp_path / "initrd")
