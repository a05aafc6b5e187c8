# SPDX-License-Identifier: MIT
"""What xenveil randomize and inspect take, and what they refuse."""

import json
import random
import resource
import struct
import subprocess

import pytest

from support import BUILD, TOP, images
from support.probing import STOCK_TEXT, address_of, audit
from xenveil import XenveilError
from xenveil.kernel import compression, kernel_file
from xenveil.kernel.kallsyms import Kallsyms
from xenveil_lab import Guest, Kernel

pytestmark = pytest.mark.qemu

VMLINUZ = BUILD / "guest/vmlinuz"
DEBIAN = BUILD / "lab/debian-6.1/vmlinuz"


@pytest.fixture(scope="module")
def payload():
    return images.payload(images.our_kernel())


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return images.randomize(VMLINUZ, tmp_path_factory.mktemp("reference") / "kernel", "--seed", "c0ffee")


def is_reference(reference, source, folder, seed="c0ffee"):
    return images.randomize(source, folder / "out", "--seed", seed).read_bytes() == reference.read_bytes()


def test_same_seed_gives_the_same_bytes(reference, tmp_path):
    assert is_reference(reference, VMLINUZ, tmp_path, " 0x00C0FFEE\r\n")
    assert not is_reference(reference, VMLINUZ, tmp_path, "c0ffef")
    assert (
        images.randomize(VMLINUZ, tmp_path / "a").read_bytes() != images.randomize(VMLINUZ, tmp_path / "b").read_bytes()
    )
    assert reference.stat().st_mode & 0o777 == 0o600


def test_seed_comes_from_a_file_or_standard_input(reference, tmp_path):
    (seed := tmp_path / "seed").write_text("\ufeffc0ffee\r\n")
    for source in seed, "-":
        done = images.xenveil("randomize", VMLINUZ, "-o", tmp_path / "out", "--seed-file", source, input="C0FFEE")
        same = (tmp_path / "out").read_bytes() == reference.read_bytes()
        assert (done.returncode, same) == (0, True)
        (tmp_path / "out").unlink()
    for text in "", "secret":
        seed.write_text(text)
        assert_refuses(tmp_path, VMLINUZ, "has no seed; give up to 64 hex digits", options=["--seed-file", seed])
    assert_refuses(tmp_path, VMLINUZ, "limit of 1 MiB", options=["--seed-file", "/dev/zero"])
    assert images.xenveil("randomize", VMLINUZ, "-o", tmp_path / "o", "--seed", "1", "--seed-file", "-").returncode == 2


def test_binutils_find_nothing_wrong_with_the_output(reference):
    for command in ["readelf", "-a"], ["objdump", "-x"]:
        done = subprocess.run([*command, reference], capture_output=True, text=True)
        assert (done.returncode, done.stderr, "corrupt" in done.stdout) == (0, "", False)


@pytest.mark.parametrize("name", images.COMPRESSORS)
def test_every_compression_gives_the_same_bytes(reference, payload, tmp_path, name):
    (tmp_path / "in").write_bytes(images.repack(images.our_kernel(), payload, name))
    assert is_reference(reference, tmp_path / "in", tmp_path)


@pytest.mark.parametrize("ours", compression.COMPRESSIONS, ids=lambda each: each.name)
def test_the_usual_tools_unpack_what_it_packs(payload, ours):
    data = payload[3 << 20 : 4 << 20] + random.Random(1).randbytes(600_000)
    for hard in False, True:
        packed = ours.pack(data, hard)
        command = [*images.COMPRESSORS[ours.name].split()[:-1], "-dc"]
        unpacked = subprocess.run(command, input=packed if ours.name == "gzip" else packed[:-4], capture_output=True)
        same = unpacked.stdout == data and packed[-4:] == struct.pack("<I", len(data))
        assert same


def test_vmlinux_gives_the_same_bytes(reference, tmp_path):
    assert is_reference(reference, BUILD / "guest/vmlinux", tmp_path)


@pytest.mark.parametrize(("name", "packed"), [("debian-6.1", "lz4"), ("debian-6.12", "zstd")])
def test_inspect_a_signed_distribution_kernel(name, packed):
    path = Kernel(name).folder / "vmlinuz"
    report = json.loads(images.xenveil("inspect", "--json", path).stdout)
    assert (report["compression"], report["signed"], report["pvh"]) == (packed, True, True)
    assert [layer["supported"] for layer in report["layers"].values()] == [True] + [False] * 7
    assert (
        'no: the kernel has no shuffle plan, so its functions cannot move; use "base"'
        in images.xenveil("inspect", path).stdout
    )


def test_inspect_knows_an_output(reference):
    report = json.loads(images.xenveil("inspect", "--json", reference).stdout)
    assert report["randomized"]
    assert [layer["supported"] for layer in report["layers"].values()] == [False, False] + [True] * 6


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def bomb(name, payload, megabytes, claimed_size=None):
    return images.repack(images.our_kernel(), payload[:4096] + bytes(megabytes << 20), name, claimed_size)


def padded(image, size):
    """Puts junk between the compressed stream and its size field, so that the ratio looks harmless."""
    grown = bytearray(image[:-4] + bytes(size) + image[-4:])
    struct.pack_into("<I", grown, 0x24C, struct.unpack_from("<I", image, 0x24C)[0] + size)
    return grown


BAD_INPUTS = {
    "empty": (lambda *_: b"", "not a Linux kernel"),
    "text": (lambda *_: b"not a kernel\n" * 100, "not a Linux kernel"),
    "half": (lambda kernel, _: kernel[: len(kernel) // 2], "truncated"),
    "short of a sector": (lambda kernel, _: kernel[:-512], "truncated"),
    "one bit": (lambda kernel, _: flipped(kernel, len(kernel) // 2), "corrupt"),
    "one bit, signed": (lambda *_: flipped(DEBIAN.read_bytes(), 5_000_000), "corrupt"),
    "one bit, gzip": (lambda kernel, payload: flipped(images.repack(kernel, payload, "gzip"), 5_000_000), "corrupt"),
    "one bit, lzo": (lambda kernel, payload: flipped(images.repack(kernel, payload, "lzo"), 5_000_000), "corrupt"),
    "half an ELF file": (lambda _, payload: payload[: len(payload) // 2], "truncated"),
    "short of relocations": (lambda _, payload: payload[:-100_000], "relocations are truncated"),
    "no relocations": (lambda _, payload: payload[: images.elf_size(payload)], "no relocations"),
    "bad plan": (lambda _, payload: images.with_plan_word(payload, 3, 5), "plan is corrupt"),
    "many units": (lambda _, payload: images.with_plan_word(payload, 1, 1_000_001), "1,000,000 functions"),
    "gzipped": (lambda *_: b"\x1f\x8b" + bytes(600), "unpack it first"),
    "bomb": (lambda _, payload: bomb("zstd", payload, 500), "decompression bomb"),
    "padded bomb": (lambda _, payload: padded(bomb("xz", payload, 100), 8 << 20), "decompression bomb"),
    "huge bomb": (lambda _, payload: bomb("zstd", payload, 1, 1 << 31), "512 MiB"),
    **{
        f"lying bomb, {name}": (lambda _, payload, name=name: bomb(name, payload, 80, 60 << 20), "corrupt")
        for name in set(images.COMPRESSORS) - {"gzip"}
    },
}


def limits():
    """Limits the command's memory and CPU time. Unlike wall-clock time, CPU time does not run out on a busy machine."""
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (3, 3))


def assert_refuses(folder, source, *words, options=()):
    before = set(folder.iterdir())
    done = images.xenveil("randomize", source, "-o", folder / "out", *options, preexec_fn=limits)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    assert all(word in done.stderr for word in words), done.stderr
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("name", sorted(BAD_INPUTS))
def test_bad_input_is_refused(payload, tmp_path, name):
    make, cause = BAD_INPUTS[name]
    (tmp_path / "in").write_bytes(make(images.our_kernel(), payload))
    assert_refuses(tmp_path, tmp_path / "in", cause, "; ")
    (tmp_path / "in").unlink()


def test_other_refusals(reference, tmp_path):
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(3 << 30)
    assert_refuses(tmp_path, tmp_path / "huge", "limit of 512 MiB")
    assert_refuses(tmp_path, "/dev/zero", "limit of 512 MiB")
    assert_refuses(tmp_path, tmp_path / "\x1b[31m", "cannot read", "\\x1b[31m")
    assert_refuses(tmp_path, DEBIAN, "no shuffle plan", 'use "base"', options=["--mode", "function"])
    assert_refuses(tmp_path, reference, "already randomized")
    assert_refuses(tmp_path, VMLINUZ, "no room", "--memory", options=["--memory", "32"])
    assert_refuses(tmp_path, VMLINUZ, "--format elf", options=["--mode", "base", "--format", "bzimage"])
    assert_refuses(tmp_path, BUILD / "guest/vmlinux", "--format elf", options=["--format", "bzimage"])
    assert_refuses(tmp_path, VMLINUZ, "cannot write", options=["-o", tmp_path / "no/folder"])
    assert_refuses(tmp_path, VMLINUZ, "not a regular file", options=["-o", tmp_path])
    (tmp_path / "own").write_bytes(images.our_kernel())
    assert_refuses(tmp_path, tmp_path / "own", "name another file", options=["-o", tmp_path / "own"])
    assert images.xenveil("randomize", VMLINUZ, "-o", tmp_path / "out", "--seed", "xyz").returncode == 2


def test_damaged_files_raise_only_our_error(tmp_path, long):
    """Fuzzes the parsers that are written in Python, with a small made-up kernel."""
    loader = TOP / "hv/kaslr-loader"
    model = ["-I", loader, TOP / "tests/native/shuffle.c", *loader.glob("*.[cS]")]
    subprocess.run(["gcc", "-o", tmp_path / "model", *model], check=True)
    small = subprocess.run([tmp_path / "model", "write", "3"], capture_output=True, check=True).stdout
    header = images.our_kernel()[: 1 << 16]
    originals = [
        small,
        small[: images.elf_size(small)],
        *(images.repack(header, small, name) for name in images.COMPRESSORS),
    ]
    generator, outcomes = random.Random(1), set()
    for _ in range(30_000 if long else 2000):
        data = bytearray(generator.choice(originals))
        for _ in range(generator.randrange(3)):
            at = generator.choice([generator.randrange(0x270), len(data) - 1 - generator.randrange(len(small) // 2)])
            data[at] = generator.choice([0, 1, 4, 0x7F, 0xFF, generator.randrange(256)])
        (tmp_path / "in").write_bytes(data[: generator.choice([len(data)] * 9 + [generator.randrange(len(data))])])
        try:
            kernel = kernel_file.read(tmp_path / "in").kernel
            Kallsyms(kernel.load(0), STOCK_TEXT)
        except XenveilError as error:
            outcomes.add(str(error))
    assert len(outcomes) > 8


@pytest.mark.long
@pytest.mark.xen
def test_outputs_boot_on_stock_xen(boot_host, reference, tmp_path):
    bzimage = images.randomize(VMLINUZ, tmp_path / "bzimage", "--seed", "c0ffee", "--format", "bzimage")
    assert_refuses(tmp_path, bzimage, "already randomized")
    with boot_host("amd", stock=True, files={"/lab/elf": reference, "/lab/bzimage": bzimage}) as host:
        with Guest(host, "elf", args="xenveil.require=kaslr,fgkaslr", kernel="elf") as guest:
            text = address_of(guest, "_stext")
            distance = address_of(guest, "vfs_read") - text
            assert (text != STOCK_TEXT, guest.run("cat /sys/hypervisor/guest_type")) == (True, "PVH")
            assert host.run("xenveil status").count("on, though not by the domain builder") == 2
            assert audit(guest)["failed"] == []
        with Guest(host, "bzimage", args="xenveil.require=fgkaslr", kernel="bzimage") as guest:
            assert address_of(guest, "vfs_read") == STOCK_TEXT + distance
