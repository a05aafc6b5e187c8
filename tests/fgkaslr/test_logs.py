# SPDX-License-Identifier: MIT
"""What symbolize makes of each kind of log. The oracle is the symbol table of a kernel that the loader has shuffled."""

import functools
import gzip
import json
import random
import re
import textwrap
from collections import Counter
from itertools import pairwise

import pytest

from support import BUILD, images
from support.probing import STOCK_TEXT
from xenveil.commands import symbolize
from xenveil.kernel import kernel_file, loader, logs
from xenveil.kernel.kallsyms import Kallsyms

pytestmark = pytest.mark.qemu

VMLINUZ, VMLINUX = BUILD / "guest/vmlinuz", BUILD / "guest/vmlinux"
DOMID, OFFSET = 3, 0x400000
SEEDS = bytes([1] * 32), bytes([2] * 32)
CHOOSE = "choose one with --boot"
KERNEL_OFFSET = (
    f"Kernel Offset: {OFFSET:#x} from 0xffffffff81000000 (relocation range: 0xffffffff80000000-0xffffffffbfffffff)"
)


@pytest.fixture(scope="module")
def kernel():
    return kernel_file.read(VMLINUZ).kernel


def write_history(folder, kernel, later, image=VMLINUZ):
    """Writes a history of two boots. The tests' logs come from the first, and `later` is how the second differs."""
    first = {"version": 1, "mode": "function", "virtual_offset": OFFSET, "seed": SEEDS[0].hex(), "release": "6.12-old"}
    first |= {"virtual_slots": 490, "physical_slots": 25, "build_id": kernel.build_id, "units": 2}
    with (folder / "work.jsonl").open("w") as file:
        for number, (layout, path) in enumerate([(first, VMLINUZ), (first | later, image)]):
            entry = {"version": 1, "name": "work", "domid": DOMID + 5 * number, "time": number, "kernel": str(path)}
            print(json.dumps(entry | {"layout": layout}), file=file)
    return folder


@pytest.fixture(scope="module")
def history(kernel, tmp_path_factory):
    later = {"virtual_offset": OFFSET + (1 << 28), "seed": SEEDS[1].hex()}
    return write_history(tmp_path_factory.mktemp("layouts"), kernel, later)


@pytest.fixture(scope="module")
def functions(kernel):
    """The name, address and size of each function, as the guest would print them."""
    base = STOCK_TEXT + OFFSET
    table = Kallsyms(kernel.load(OFFSET, loader.draw_order(kernel.plan(), SEEDS[0])), base)
    entries = {}
    for address, name in zip(table._addresses, table._names, strict=True):
        entries.setdefault(address, table._data[name].decode("latin-1").translate(table._tokens))
    return [(entry[1:], at, end - at) for (at, entry), (end, _) in pairwise(entries.items()) if entry[0] in "tT"]


@pytest.fixture(scope="module")
def where(functions):
    return {name: (address, size) for name, address, size in functions}


@pytest.fixture(scope="module")
def read(history):
    def read(log, vmlinux=None, history=history, boot=None):
        lines = logs.decode(log if isinstance(log, bytes) else log.encode())
        return symbolize.collect("work", lines, symbolize.Options(boot, None, vmlinux, history))

    # Unpacking and shuffling the kernel would take most of each test's time, and does not depend on the log.
    with pytest.MonkeyPatch.context() as patch:
        for name in "Build", "BootedKernel":
            patch.setattr(symbolize, name, functools.cache(getattr(symbolize, name)))
        yield read


def test_every_frame_of_a_shuffled_kernel_is_placed(read, functions, long):
    sample = [each for each in functions if not each[0].startswith(("__pfx_", "__func__", "_e"))][:: 1 if long else 4]
    report = read("".join(f" {name}+{size:#x}/{size:#x}\n" for name, _, size in sample))
    assert [(place["function"], place["offset"], place["size"], place["boot"]) for place in report["places"]] == [
        (name, size, size, -1) for name, _, size in sample
    ]
    assert len(sample) > 5000


def test_namesakes_get_the_line_that_they_share_or_else_a_choice(read, functions):
    counts = Counter((name, size) for name, _, size in functions if not name.startswith("__"))
    log = "".join(f"{name}+0x0/{size:#x}\n" for (name, size), count in counts.items() if count > 1)
    report = read(log, VMLINUX)
    choices = [note for note in report["notes"] if re.search(r"that size, so it is \S+:\d+ or \S+:\d+", note)]
    said = {int(number) for note in report["notes"] for number in re.findall(r"\d+", note.partition(":")[0])}
    assert choices and any(place["file"] for place in report["places"])
    assert all(place["file"] or place["log_line"] in said for place in report["places"])


def test_first_and_last_byte_of_every_function_are_named_as_the_guest_names_them(read, functions, long):
    sample = [each for each in functions if not each[0].startswith("_e")][:: 3 if long else 11]
    report = read("".join(f"{address:x} {address + size - 1:x}\n" for _, address, size in sample))
    assert [(place["function"], place["offset"], place["size"]) for place in report["places"]] == [
        (name, offset, size) for name, _, size in sample for offset in (0, size - 1)
    ]


def test_what_is_not_placed_is_said(read, where):
    address, size = where["vfs_read"]
    reasons = {
        f" vfs_read+0x5/{size + 1:#x}": "no such function of that size",
        f" vfs_read+{size + 1:#x}/{size:#x}": "no such function of that size",
        " run_write+0x5/0x20 [probe 5d1e]": "in a module",
        " vfs_read+0x5": "without its size",
        "R13: ffffffffc0001234": "outside the kernel's symbols",
        "RIP: 0010:0xffffc90012345678": "outside the kernel's symbols",
        f"(XEN) RIP:    0010:[<{address:x}>]": "Xen names no domain",
        f"(XEN) d4v0 KHide: blocked a read of hidden code, from {address:x}": "about domain 4",
        f"{address:x}".encode("utf-16-be").decode(): "UTF-16",
    }
    report = read("\n".join([f" vfs_read+0x5/{size:#x}", *reasons]))
    assert [place["log_line"] for place in report["places"]] == [1]
    assert [each["log_line"] for each in report["unplaced"]] == list(range(2, len(reasons) + 2))
    for each, reason in zip(report["unplaced"], reasons.values(), strict=True):
        assert reason in each["reason"]
        assert any(re.match(rf"not placed, lines? [\d, ]*\b{each['log_line']}\b", note) for note in report["notes"])


@pytest.mark.parametrize("rest", ["RIP: e030:vfs_read+0x5/{size:#x}", " vfs_read+0x5/0xfff0\n schedule+0x5/0xfff0"])
def test_oops_of_another_kernel_gets_no_functions(read, where, rest):
    address, size = where["vfs_read"]
    report = read(f"R13: {address:x}\n" + rest.format(size=size))
    assert (report["places"], report["unplaced"][0]["log_line"]) == ([], 1)


REGISTERS = """\
----[ Xen-4.17.5  x86_64  debug=n  Not tainted ]----
CPU:    1
RIP:    0010:[<{a}>]
RFLAGS: 0000000000000246   CONTEXT: hvm guest (d{d}v0)
rax: {a}   rbx: 0000000000000000   rcx: 0000000000000000
r9:  0000000000000000   r10: 0000000000000000   r11: {a}
cr3: 0000000002c22000   cr2: {a}
"""
STACK = """\
Guest stack trace from sp=ffffc90000013e80:
   0000000000000000 {a} 0000000000000001 ffff888000000000
   {a} Fault while accessing guest memory.
"""
VMCS = """\
*** Guest State ***
RSP = 0xffffc90000013e80 (0xffffc90000013e80)  RIP = 0x{a} (0x{a})
Sysenter RSP=fffffe0000003000 CS:RIP=0010:{a}
*** Host State ***
RIP = 0xffff82d0402a1b30 (vmx_asm_vmexit_handler)  RSP = 0xffff83007f8f7f70
"""
VMCB = """\
cpl = 0 efer = 0x1d01 star = 0x23001000000000 lstar = 0x{a}
RSP = 0xffffc90000013e80  RIP = 0x{a}
"""
STARS = "**************************************\n"
CRASH = "domain_crash called from svm.c:2732\nDomain {d} (vcpu#0) crashed on cpu#1:\n" + REGISTERS
# Each way in which Xen 4.17 prints an address of domain {d}.
XEN = [
    "*** Dumping CPU1 guest state (d{d}v0): ***\n" + REGISTERS,
    "*** Dumping CPU1 guest state (d{d}v0): ***\nRIP:    0010:[<{a}>]\n",
    "d{d}v1 Triple fault - invoking HVM shutdown action 3\n*** Dumping Dom{d} vcpu#1 state: ***\n" + REGISTERS + STACK,
    CRASH,
    REGISTERS,
    "CPU1\td{d}v0\t0010:{a} in guest\n",
    "MMIO emulation failed (1): d{d}v0 64bit @ 0010:{a} -> 0f 0b\n",
    "d{d}v0 KHide: blocked a read of hidden code, from {a}\n",
    "arch/x86/hvm/hvm.c:3800:d{d}v0 something at {a}\n",
    "d{d}v0 vmentry failure (reason 0x80000021): Invalid guest state (0)\n************* VMCS Area **************\n"
    + VMCS
    + STARS,
    "d{d}v0 VMRESUME error: 0x7\n" + VMCS + CRASH,
    ">>> Domain {d} <<<\n\tVCPU 0\n" + VMCS + "\tVCPU 1\n" + VMCS,
    ">>> Domain {d} <<<\n\tVCPU 0\nDumping guest's current state at key_handler...\n" + VMCB + STARS,
    "Dumping guest's current state at svm_vmexit_handler...\n" + VMCB + CRASH,
]
NOBODYS = [
    " Loaded kernel: {a}->0000000000000000\n",
    "ELF: note: ENTRY = 0x{a}\n",
    "*** Dumping CPU0 host state: ***\n" + REGISTERS.replace("hvm guest", "hypervisor"),
]


@pytest.mark.parametrize("prefix", ["(XEN) ", "(XEN) [  812.345678] ", "[2024-05-06 07:08:09] (XEN) "])
def test_each_of_xens_lines_goes_to_its_own_domain(read, where, prefix):
    """The guest's lines hold the address of vfs_read, and all other lines that of schedule."""
    draw, log = random.Random(prefix), ""
    ours, theirs = (f"{where[name][0]:x}" for name in ("vfs_read", "schedule"))
    for form in draw.choices(XEN + NOBODYS, k=1000):
        domid = draw.choice([0, DOMID, 4, 33])
        text = form.format(d=domid, a=ours if domid == DOMID and form in XEN else theirs)
        log += textwrap.indent(text, prefix)
    report = read(log)
    assert Counter(place["function"] for place in report["places"]) == {"vfs_read": log.count(ours)}
    assert Counter(each["text"] for each in report["unplaced"]) == {theirs: log.count(theirs)}


def test_dump_is_followed_through_other_lines_and_without_its_prefix(read, where):
    ours, theirs = (f"{where[name][0]:x}" for name in ("vfs_read", "schedule"))
    head = "*** Dumping Dom{d} vcpu#0 state: ***\n"
    other = f"d4v0 KHide: blocked a read of hidden code, from {theirs}\n"
    log = textwrap.indent((head + REGISTERS + other + STACK).format(d=DOMID, a=ours), "(XEN) ")
    log += (head + REGISTERS + STACK).format(d=0, a=theirs) + f"RAX: {ours}\n(d4) {theirs}\n(d{DOMID}) {ours}\n"
    assert Counter(place["function"] for place in read(log)["places"]) == {"vfs_read": log.count(ours)}


@pytest.fixture(scope="module")
def panic(where):
    """A panic whose second frame returns to the very end of a function, and so lies outside it if taken as exact."""
    (address, size), (_, caller) = where["vfs_read"], where["ksys_read"]
    lines = [f"RIP: 0010:vfs_read+0x5/{size:#x}", f"R13: {address + 9:x}", "Call Trace:"]
    return [*lines, f" ksys_read+{caller:#x}/{caller:#x}", f"{address:x}", KERNEL_OFFSET]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", " "),
        ("<4>", " "),
        ("[   12.345678] ", ""),
        ("", "#012"),
        ("#011", "#015#012"),
        ("#033[1;31m", "#033[0m\n"),
        ("^[[31m", "^M\n"),
        ("\\t", "\\n"),
        ("\\x1b[0m", "\\x0a"),
        ("\x1b[38:5:9m\x1b(B", "\x1b[K\0\r\n"),
    ],
)
def test_logs_as_syslog_and_terminals_leave_them(read, panic, before, after):
    log = "Dec 25 12:00:01 work kernel: " + "".join(before + line + after for line in panic)
    report = read(log)
    found = [(place["function"], place["boot"]) for place in report["places"]]
    assert (found, report["unplaced"]) == ([(f, -1) for f in ("vfs_read", "vfs_read", "ksys_read", "vfs_read")], [])
    lines = logs.decode(log.encode())
    assert all(lines[each["log_line"] - 1][: each["column"]].endswith(each["text"]) for each in report["places"])


def test_place_that_a_terminal_has_wrapped_is_said(read, where):
    address, size = where["vfs_read"]
    whole = f" vfs_read+0x5/{size:#x}\n"
    for text in f"{address:x}", whole.strip():
        cuts = range(1, len(text))
        report = read(whole + "".join(f" ? {text[:at]}\n{text[at:]}\n" for at in cuts))
        assert [place["log_line"] for place in report["places"]] == [1]
        assert {each["log_line"] // 2 for each in report["unplaced"]} == set(cuts)


def test_clean_reboot_ends_a_boots_part(read, where):
    address = where["vfs_read"][0]
    log = f"{address + (1 << 28):x}\nreboot: Restarting system\n{address:x}\n{KERNEL_OFFSET}\n"
    assert [place["boot"] for place in read(log)["places"]] == [0, -1]


def outcome(report):
    """The function and boot of each place, and the advice at the end of each reason for not placing something."""
    places = [(place["function"], place["boot"]) for place in report["places"]]
    return places, [each["reason"].rpartition("; ")[2] for each in report["unplaced"]]


@pytest.mark.parametrize(
    ("later", "offset_decides"), [({"seed": SEEDS[1].hex()}, False), ({"virtual_offset": OFFSET - (2 << 20)}, True)]
)
def test_address_in_the_kernels_of_two_boots_is_not_guessed_at(read, kernel, where, tmp_path, later, offset_decides):
    history, (address, size) = write_history(tmp_path, kernel, later), where["vfs_read"]
    log, placed, undecided = f"{address:x}\n", ([("vfs_read", -1)], []), ([], [CHOOSE])
    assert outcome(read(log, history=history)) == undecided
    assert outcome(read(log + KERNEL_OFFSET, history=history)) == (placed if offset_decides else undecided)
    assert outcome(read(log, history=history, boot=-1)) == placed
    assert outcome(read(f"(XEN) d{DOMID}v0 something at {log}", history=history)) == placed

    report = read(f"{log} vfs_read+0x5/{size:#x}\nffffffffc0001234\n", history=history)
    assert outcome(report) == ([("vfs_read", 0)], [CHOOSE, symbolize.OUTSIDE])
    assert report["unplaced"][0]["reason"].startswith("boots 0, -1 fit")


def test_boots_that_differ_only_physically_count_as_one(read, kernel, where, tmp_path):
    history = write_history(tmp_path, kernel, {"physical_slots": 26})
    assert outcome(read(f"{where['vfs_read'][0]:x}", history=history)) == ([("vfs_read", 0)], [])


def test_function_that_fits_two_builds_goes_by_the_release_in_the_oops(read, kernel, where, tmp_path):
    other_id, rebuilt = kernel.build_id[::-1], tmp_path / "rebuilt"
    rebuilt.write_bytes(bytes(kernel.payload).replace(bytes.fromhex(kernel.build_id), bytes.fromhex(other_id)))
    history = write_history(tmp_path, kernel, {"build_id": other_id, "release": "6.12-new"}, rebuilt)
    oops = f"CPU: 0 UID: 0 PID: 1 Comm: init {{}}\n vfs_read+0x5/{where['vfs_read'][1]:#x}\n".format
    both = oops("Not tainted 6.12-old #1") + oops("Not tainted 6.12-new #1")
    assert outcome(read(both, history=history)) == ([("vfs_read", -1), ("vfs_read", 0)], [])
    for head, expected in {
        "Not tainted 6.12-old #1": ([("vfs_read", -1)], []),
        "Tainted: G        W  OE      6.12-old #1  Debian 6.12-1": ([("vfs_read", -1)], []),
        "Not tainted 6.12-new #1": ([("vfs_read", 0)], []),
        "Not tainted 6.12-other #1": ([], [CHOOSE]),
        "": ([], [CHOOSE]),
    }.items():
        assert outcome(read(oops(head), history=history)) == expected


def test_code_without_a_line_is_said(read, where):
    report = read(f"{where['vfs_read'][0]:x}\n{where['__SCT__cond_resched'][0]:x}\n", VMLINUX)
    lacking = [place["log_line"] for place in report["places"] if not place["file"]]
    assert (lacking, "line 2: the debug information has no line for that code" in report["notes"]) == ([2], True)


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (lambda log: log.encode("utf-16-le"), "UTF-16 without a byte order mark"),
        (lambda log: gzip.compress(log.encode(), mtime=0), "not text; unpack it"),
        (lambda log: b"hello\n", "has no kernel address"),
    ],
)
def test_log_that_cannot_be_read_is_not_blamed_on_the_name(history, panic, tmp_path, pack, cause):
    (tmp_path / "log").write_bytes(pack("\r\n".join(panic)))
    done = images.xenveil("symbolize", "work", tmp_path / "log", "--layouts", history)
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
