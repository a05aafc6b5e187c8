# SPDX-License-Identifier: MIT
"""The filter for assembly files, judged by the real assembler."""

import random
import re
import subprocess

import pytest

from asm_nops import insert_nops, main

NOP = re.compile(r"\.nops \d; ")
SOURCE = """\
.macro twice insn
	\\insn
	\\insn
.endm
.text
copy:	mov %rdi, %rax	# not ; a statement
	mov %rdx, %rcx
1:	mov (%rsi), %r8
	add $8, %rsi
	dec %rcx
	jnz 1b
	rep ; movsb
	twice "inc %rax"
	sti
	hlt
	.ascii "a;b"
	ret
"""


def marked(source, percent=100):
    return NOP.sub("@", insert_nops(source, b"seed", "file.s", percent))


def test_nops_go_only_between_plain_instructions():
    after = [" ".join(text.split()) for text in re.findall("@([^;\n]*)", marked(SOURCE))]
    assert after == ["mov %rdx, %rcx", "add $8, %rsi", "dec %rcx", "jnz 1b", "rep"]


def test_tuned_nops_shift_each_function_and_stay_out_of_loops():
    outputs = [insert_nops(SOURCE, b"%d" % seed, "file.s", None) for seed in range(20)]
    assert len({re.search(".*mov %rdx", output)[0] for output in outputs}) >= 5
    assert not any(NOP.search(re.search("1:.*jnz", output, re.S)[0]) for output in outputs)
    assert outputs[0] == insert_nops(SOURCE, b"0", "file.s", None)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_assembler_sees_the_same_instructions_and_nops(tmp_path, line_end):
    def instructions(source):
        subprocess.run(["as", "-o", tmp_path / "o"], input=source.replace("\n", line_end), text=True, check=True)
        listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", tmp_path / "o"], text=True)
        return re.findall(r":\t(xchg +%ax,%ax|\S+)", listing)

    plain, padded = instructions(SOURCE), instructions(insert_nops(SOURCE, b"1", "file.s", 100))
    assert [name for name in padded if not name.startswith(("nop", "xchg"))] == plain
    assert len(padded) == len(plain) + 5


def test_seed_file_with_a_bom_and_crlf_gives_the_same_nops(tmp_path):
    (tmp_path / "seed").write_bytes("c0ffee\r\n".encode("utf-8-sig"))
    (tmp_path / "file.s").write_text(SOURCE)
    main(str(tmp_path / "seed"), "100", str(tmp_path / "file.s"))
    assert (tmp_path / "file.s").read_text() == insert_nops(SOURCE, b"c0ffee", "file.s", 100) != SOURCE


def test_any_text_comes_back_whole(long):
    words = [*re.findall(r"\w+|\W", SOURCE), "/*", "*/", '"', "\\", ".rept", ".endr", ".macro", "\r", "\xff"]
    generator, inserted = random.Random(1), 0
    for _ in range(30_000 if long else 2000):
        source = "".join(generator.choices(words, k=generator.randrange(60)))
        output = insert_nops(source, b"1", "file.s", generator.choice([None, 50]))
        assert NOP.sub("", output) == source
        inserted += output != source
    assert inserted > 50
