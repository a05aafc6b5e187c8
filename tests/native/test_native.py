# SPDX-License-Identifier: MIT
"""The loader and KHide's policy, compiled for this machine under ASan and UBSan."""

import array
import ctypes
import errno
import io
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from support import TOP, images
from support.cache import cached
from support.headers import assert_facts
from xenveil.kernel import loader as binding
from xenveil.xen import hypervisor
from xenveil_lab import Kernel

LOADER, KHIDE, HERE = TOP / "hv/kaslr-loader", TOP / "hv/khide", TOP / "tests/native"
TOOLSTACK = TOP / "dom0-tools/toolstack"


def compile_program(include, *sources, options=()):
    flags = "-O1 -g -Wall -Wextra -Wno-unused-parameter -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    headers = sorted(path for folder in (LOADER, KHIDE, TOOLSTACK, HERE) for path in folder.rglob("*.h"))
    command = ["gcc", *flags.split(), "-no-pie", "-I", include, "-o", "test", *sources, *options]
    inputs = [flags, subprocess.check_output(["gcc", "--version"]), *sorted(sources), *headers]
    return cached(inputs, lambda folder: subprocess.run(command, cwd=folder, check=True)) / "test"


def run(*command, **options):
    # GCC 12's ASan now and then fails to start where the kernel randomizes 32 bits of mmap().
    return subprocess.run(["setarch", "-R", *command], check=True, **options)


@pytest.fixture(scope="module")
def loader():
    return compile_program(LOADER, HERE / "loader.c", *LOADER.glob("*.[cS]"))


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    (folder / "public").mkdir()
    (folder / "public/hvm").symlink_to(KHIDE / "public")
    (folder / "policy.h").symlink_to(KHIDE / "policy.h")
    return compile_program(folder, HERE / "policy.c", KHIDE / "policy.c")


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("relocation", 500),
        ("corruption", 1000),
        ("placement", 3000),
        ("uniformity", 1),
        ("chacha20", 1),
        ("cmdline", 5000),
    ],
)
def test_loader(loader, long, name, seeds):
    assert run(loader, name, str(seeds * (10 if long else 1))).returncode == 0


@pytest.fixture(scope="module")
def shuffle():
    return compile_program(LOADER, HERE / "shuffle.c", *LOADER.glob("*.[cS]"))


@pytest.mark.parametrize(("name", "seeds"), [("relink", 1000), ("bad_plans", 300), ("uniformity", 1)])
def test_shuffle(shuffle, long, name, seeds):
    assert run(shuffle, name, str(seeds * (10 if long else 1))).returncode == 0


@pytest.fixture(scope="module")
def requests():
    names = "cmdline errors identify near-miss obstacles place random require settings"
    sources = (LOADER / f"{name}.c" for name in names.split())
    return compile_program(LOADER, HERE / "requests.c", *sources)


@pytest.mark.parametrize("name", ["demands", "complaints", "slips", "kinds", "settings", "obstacles", "integrity"])
def test_requests(requests, long, name):
    assert run(requests, name, str(200_000 if long else 5000)).returncode == 0


@pytest.mark.parametrize("name", ["spellings", "garbage", "precedence", "integrity"])
def test_host_policy(long, name):
    sources = (LOADER / f"{each}.c" for each in ("host-policy", "near-miss", "settings"))
    program = compile_program(LOADER, HERE / "host-policy.c", *sources)
    assert run(program, name, str(200_000 if long else 5000)).returncode == 0


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    (folder / "kaslr").symlink_to(LOADER)
    options = "-I", TOOLSTACK, "-D_GNU_SOURCE", "-Wno-missing-field-initializers", "-Wl,--wrap=write", "-lxxhash"
    return compile_program(folder, HERE / "unpacked.c", *TOOLSTACK.glob("xg_unpacked*.c"), options=options)


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("damage", 20_000),
        ("collision", 20),
        ("beside", 100),
        ("rebuilding", 300),
        ("eviction", 50),
        ("obstacles", 50),
        ("concurrency", 5),
    ],
)
def test_unpacked_copies(unpacked, tmp_path, long, name, seeds):
    assert run(unpacked, name, str(seeds * (10 if long else 1)), cwd=tmp_path).returncode == 0


@pytest.mark.qemu
@pytest.mark.parametrize("kernel", ["xenveil", "debian-6.12"])
def test_packaged_copy_loads_as_its_bzimage_does(unpacked, loader, tmp_path, kernel):
    (vmlinuz := tmp_path / "vmlinuz").write_bytes((Kernel(kernel).folder / "vmlinuz").read_bytes())
    images.write_unpacked(vmlinuz, tmp_path / "unpacked-vmlinuz")
    # A kernel that is newer than its copy is matched by its whole digest.
    vmlinuz.touch()
    payloads = (
        run(unpacked, "read", vmlinuz, stdout=subprocess.PIPE, cwd=tmp_path).stdout,
        images.payload(vmlinuz.read_bytes()),
    )
    assert len(payloads[0]) < len(payloads[1]) - (1 << 20)
    loaded = {run(loader, "load", str(0x1A600000), input=each, stdout=subprocess.PIPE).stdout for each in payloads}
    plans = (ELFFile(io.BytesIO(each)).get_section_by_name(".xenveil.plan") for each in payloads)
    assert (len(loaded), len({plan and plan.data() for plan in plans})) == (1, 1)


def test_fuzzer_finds_nothing_in_a_short_run():
    """'make fuzz' runs the same fuzzer for much longer."""
    done = subprocess.run([TOP / "scripts/fuzz", "15"], capture_output=True, text=True)
    assert (done.returncode, "DONE" in done.stderr) == (0, True), done.stderr[-5000:]


@pytest.mark.parametrize("name", ["contents", "limits", "patches"])
def test_policy(policy, long, name):
    assert run(policy, name, str(1_000_000 if long else 50_000)).returncode == 0


def relocate_as_linux_does(payload, offset):
    """Copies the segments, and then applies the relocations backwards from the end of the payload."""
    segments = [segment.header for segment in ELFFile(io.BytesIO(payload)).iter_segments()]
    loads = [segment for segment in segments if segment.p_type == "PT_LOAD"]
    (notes,) = (range(s.p_paddr, s.p_paddr + s.p_memsz) for s in segments if s.p_type == "PT_NOTE")
    start = loads[0].p_paddr
    memory = bytearray(loads[-1].p_paddr + loads[-1].p_memsz - start)
    for segment in loads:
        at = segment.p_paddr - start
        memory[at : at + segment.p_filesz] = payload[segment.p_offset : segment.p_offset + segment.p_filesz]

    words = array.array("I", payload[-(4 << 20) :])
    for width, delta in (4, offset), (4, -offset), (8, offset):
        while word := words.pop():
            if (address := word - 0x80000000) not in notes:
                field = slice(address - start, address - start + width)
                value = int.from_bytes(memory[field], "little") + delta
                memory[field] = (value % (1 << 8 * width)).to_bytes(width, "little")
    return memory


@pytest.mark.qemu
@pytest.mark.parametrize("kernel", ["xenveil", "debian-6.1", "debian-6.12"])
def test_real_kernel_is_relocated_as_by_its_own_decompressor(loader, kernel):
    payload = images.payload((Kernel(kernel).folder / "vmlinuz").read_bytes())
    loaded = run(loader, "load", str(0x1A600000), input=payload, stdout=subprocess.PIPE).stdout
    same = loaded == relocate_as_linux_does(payload, 0x1A600000)
    assert same


def test_status_agrees_with_the_public_header():
    facts = {
        "HVMOP_khide": hypervisor.HVMOP_KHIDE,
        "XEN_KHIDE_VERSION": hypervisor.VERSION,
        "XEN_KHIDE_SHADOW_BYTE": hypervisor.SHADOW_BYTE,
        "XEN_KHIDE_status": hypervisor.CMD_STATUS,
        "XEN_KHIDE_host": hypervisor.CMD_HOST,
        "XEN_KHIDE_integrity": hypervisor.CMD_INTEGRITY,
        "XEN_KHIDE_host_integrity": hypervisor.CMD_HOST_INTEGRITY,
        "sizeof(struct xen_khide_integrity)": 8 * len(hypervisor.INTEGRITY_FIELDS),
        **{f"offsetof(struct xen_khide_integrity, {f})": 8 * i for i, f in enumerate(hypervisor.INTEGRITY_FIELDS)},
        "sizeof(struct xen_khide_op)": hypervisor.OP_SIZE,
        "sizeof(struct xen_khide_status)": 8 * len(hypervisor.STATUS_FIELDS),
        **{f"XEN_KHIDE_STATE_{name}": value for value, name in enumerate(hypervisor.STATES)},
        **{f"XEN_KHIDE_HOST_{name}": value for value, name in enumerate(hypervisor.HOST_SUPPORT)},
        **{f"offsetof(struct xen_khide_op, u.status.{f})": 8 + 8 * i for i, f in enumerate(hypervisor.STATUS_FIELDS)},
    }
    assert_facts(facts, KHIDE / "public/khide.h")


@pytest.mark.parametrize(
    ("errors", "support"),
    [
        ({hypervisor.CMD_HOST_INTEGRITY: errno.EPERM, hypervisor.CMD_INTEGRITY: errno.ENODEV}, "other_version"),
        ({hypervisor.CMD_HOST_INTEGRITY: errno.EPERM, hypervisor.CMD_INTEGRITY: errno.EOPNOTSUPP}, "other_version"),
        (dict.fromkeys(range(128), errno.ENOSYS), "stock_xen"),
    ],
)
def test_xen_that_does_not_know_integrity_has_it_off(errors, support):
    xen, answer = object.__new__(hypervisor.Hypervisor), ctypes.create_string_buffer(hypervisor.OP_SIZE)
    xen._buffer, xen._error_of = answer, lambda command, _: errors.get(command, 0)
    assert (xen.integrity_support(), set(xen.integrity_status(1).values())) == (support, {0})


def test_binding_agrees_with_the_loaders_header():
    facts = {
        "KASLR_SEED_SIZE": binding.SEED_SIZE,
        "KASLR_ALIGN": binding.ALIGN,
        "KASLR_MAX_IMAGE_SIZE": binding.MAX_IMAGE_SIZE,
        "KASLR_ENTRY_ADDRESS": binding.ENTRY_ADDRESS,
        "KASLR_ENTRY_SIZE": binding.ENTRY_SIZE,
        "XENVEIL_LAYER_FGKASLR": binding.SHUFFLEABLE,
        "XENVEIL_NOTE_RANDOMIZED": binding.NOTE_RANDOMIZED,
        **{f"XENVEIL_LAYER_{name.upper()}": bit for name, bit in binding.DECLARED_LAYERS.items()},
        **{f"KASLR_{name}": value for name, value in binding.ERRORS.items()},
    }
    for structure in vars(binding).values():
        if isinstance(structure, type) and hasattr(structure, "_fields_"):
            name = f"struct kaslr_{structure.__name__.lower().removeprefix('kaslr')}"
            facts[f"sizeof({name})"] = ctypes.sizeof(structure)
            facts |= {f"offsetof({name}, {field})": getattr(structure, field).offset for field, _ in structure._fields_}
    assert "offsetof(struct kaslr_plan, flag)" in facts
    assert_facts(facts, LOADER / "kaslr.h", LOADER / "xenveil-note.h")
