# SPDX-License-Identifier: MIT
"""The build step and its verifier, on modules outside the tree."""

import os
import random
import re
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from marks import take_marks
from relocatable import Relocatable
from support import BUILD
from support.moving import report
from verify import verify
from xenveil import XenveilError
from xenveil_lab import Kernel, PlainGuest, make_initrd

pytestmark = pytest.mark.qemu

FRAME = """
#include <linux/module.h>
#include <linux/jump_label.h>
#include <asm/asm.h>
static DEFINE_STATIC_KEY_FALSE(key);
void *kept[] = {{ &key, NULL }};
{outside}
noinline void culprit(void);
noinline void culprit(void) {{ {inside} }}
static int start(void) {{ if (kept[1]) culprit(); pr_info("%s runs\\n", KBUILD_MODNAME); return 0; }}
module_init(start);
MODULE_LICENSE("GPL");
"""
IN_INIT = r'".pushsection .init.text, \"ax\"; 2: ud2; .popsection;"'

# For each rule: the code outside the function, the code inside it, and the verifier's finding.
BROKEN = {
    "assembly": (
        r'asm(".pushsection .text; .type by_hand, @function; by_hand: ret; .size by_hand, 1; .popsection");',
        "",
        "by_hand does not encrypt its return address",
    ),
    "loose": (r'asm(".pushsection .text.loose, \"ax\"; ret; .popsection");', "", ".text.loose holds code outside"),
    "delicate": ("noinstr void idle(void); noinstr void idle(void) { }", "", "idle is in .noinstr.text"),
    "jump": ("", 'asm("jmp schedule");', "culprit branches to schedule without a stub"),
    "operand": ("", 'asm(".byte 0x3b, 0x05; .long jiffies - . - 4");', "culprit reaches jiffies relative to its own"),
    "label": ("", "here: kept[0] = &&here;", "culprit keeps an address inside culprit"),
    "indirect": ("", 'asm("call *%0" : : "r" (kept[1]));', "culprit has an indirect branch in assembly"),
    "skipped": ("", "", "culprit cannot be unwound"),
    "callee": ("", 'asm("call __fentry__");', "calls __fentry__, which no stub can stand in for"),
    "fixup": ("", f'asm("1: nop;" {IN_INIT} _ASM_EXTABLE(1b, 2b));', "culprit has an exception fixup between"),
    "branch": (
        "",
        rf'asm("1: .nops 5;" {IN_INIT} ".pushsection __jump_table, \"aw\"; .long 1b - ., 2b - .; .quad key - .;"'
        ' ".popsection");',
        "culprit has a jump label between",
    ),
}


def build(folder, sources, *arguments):
    """Builds a module from each source. Those in BROKEN skip objtool, which would object before the verifier."""
    folder.mkdir(exist_ok=True)
    objects = " ".join(f"{name}.o" for name in sources)
    exempt = "".join(f"OBJECT_FILES_NON_STANDARD_{name}.o := y\n" for name in sources if name in BROKEN)
    (folder / "Kbuild").write_text(f"obj-m := {objects}\n{exempt}")
    for name, (outside, inside, *_) in sources.items():
        (folder / f"{name}.c").write_text(FRAME.format(outside=outside, inside=inside))
    command = ["make", "-s", "-C", BUILD / "guest/headers", f"M={folder}", "KBUILD_MODPOST_WARN=1", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    sound = {"sound": ("", 'pr_info("x(%%rip) call *%%r15");')}
    done = build(folder, BROKEN | sound, "CONFIG_SECTION_MISMATCH_WARN_ONLY=y")
    assert done.returncode == 0, done.stderr
    return folder, done.stderr


def moves(path):
    return bool(Relocatable(path.read_bytes()).section(".rodata..adelie"))


@pytest.mark.parametrize("rule", BROKEN)
def test_module_that_breaks_a_rule_is_refused(built, rule):
    folder, messages = built
    assert re.search(f"{rule}.ko: cannot move: .*{re.escape(BROKEN[rule][2])}", messages)
    assert not moves(folder / f"{rule}.ko")


def test_sound_module_moves_with_its_strings_untouched(built):
    folder, messages = built
    assert (moves(folder / "sound.ko"), "sound.ko" in messages) == (True, False)
    assert b"x(%%rip) call *%%r15" in (folder / "sound.ko").read_bytes()


def test_verifier_does_not_rely_on_the_conversion():
    module = Relocatable((BUILD / "probes/unmoved.ko").read_bytes())
    reasons = " ".join(finding.reason for finding in verify(module, take_marks(module)))
    for reason in "site in __mcount_loc", "site in .static_call_sites", "without a stub", "keeps an address inside":
        assert reason in reasons


def test_verifier_wants_each_indirect_call_listed_for_its_mitigations():
    module = Relocatable((BUILD / "probes/mover.ko").read_bytes())
    assert verify(module, take_marks(module)) == []
    module.section(".retpoline_sites").relocations.clear()
    assert any(re.search("thunk_.*outside", finding.symbol) for finding in verify(module, take_marks(module)))


def test_refused_module_loads_the_ordinary_way_and_says_why(built, tmp_path):
    initrd = make_initrd(tmp_path / "initrd", [built[0] / "label.ko", built[0] / "sound.ko"])
    with PlainGuest(Kernel().folder / "vmlinuz", initrd) as guest:
        assert re.findall(r"(\w+) runs", guest.run("dmesg")) == ["label", "sound"]
        modules = report(guest)["modules"]
    assert modules["label"] == {"moving": False, "reason": "culprit keeps an address inside culprit, which moves"}
    assert modules["sound"]["moving"]


def test_strict_build_fails_and_leaves_no_module(tmp_path):
    done = build(tmp_path, {"label": BROKEN["label"]}, "ADELIE=y")
    assert (done.returncode, (tmp_path / "label.ko").exists()) == (2, False)
    assert "ADELIE=y wants it to move" in done.stderr


def test_reserved_register_is_an_error_with_a_way_out(tmp_path):
    sources = {"greedy": ("", 'asm("xor %%r15, %%r15" : : : "r15");')}
    assert "build this module with ADELIE=n" in build(tmp_path, sources).stderr
    assert build(tmp_path, sources, "ADELIE=n").returncode == 0


def test_every_module_of_the_guest_kernel_moves():
    paths = list(BUILD.glob("guest/lib/modules/*/kernel/**/*.ko"))
    assert len(paths) > 30
    assert [path.name for path in paths if not moves(path)] == []


def contents(path):
    with path.open("rb") as file:
        elf = ELFFile(file)
        names = [symbol.name for symbol in elf.get_section_by_name(".symtab").iter_symbols()]
        return names, {each.name: each.data() for each in elf.iter_sections() if "tab" not in each.name}


def test_module_comes_back_the_same_from_being_written(tmp_path):
    original = BUILD / "probes/unmoved.ko"
    (tmp_path / "again.ko").write_bytes(Relocatable(original.read_bytes()).pack())
    assert contents(tmp_path / "again.ko") == contents(original)


def test_damaged_module_raises_only_our_error(built, long):
    data, draw = (built[0] / "sound.ko").read_bytes(), random.Random(1)
    refused = 0
    for _ in range(20_000 if long else 500):
        damaged = bytearray(data[: draw.choice((len(data), len(data), draw.randrange(len(data))))])
        for _ in range(draw.randrange(6) if damaged else 0):
            damaged[-1 - draw.randrange(min(len(damaged), 4000))] = draw.randrange(256)
        try:
            Relocatable(bytes(damaged))
        except XenveilError:
            refused += 1
    assert refused > 100
