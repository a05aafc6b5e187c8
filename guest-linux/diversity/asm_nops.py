# SPDX-License-Identifier: GPL-2.0-only
"""asm_nops.py SEED-FILE tuned|PERCENT FILE: inserts NOPs into preprocessed assembly, in place.

A NOP goes only between two plain instructions. So labels keep their instructions, and macros, alternatives and
annotations stay whole. This filter cannot recognize code that relies on distances, and is only for files known to
have none.
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

SIZES = dict(re.findall(r"^#define (\w+) (\d+)$", Path(__file__).with_name("nop-sizes.h").read_text(), re.M))
MAX_SHIFT, MAX_TUNED_NOP, MAX_FLAT_NOP = (int(SIZES[name]) for name in ("MAX_SHIFT", "MAX_TUNED_NOP", "MAX_FLAT_NOP"))
TUNED_PERCENT = 10

# No NOP may follow a prefix, or an instruction that holds interrupts off for the next one.
BINDING = re.compile(r"(rep\w*|lock|[c-gs]s|data(16|32)|addr(16|32)|rex\S*|notrack|bnd|xacquire|xrelease|sti)$|.*%ss$")
PIECE = re.compile(r'"(?:\\.|[^"\\\n])*"|/\*.*?\*/|#[^\n]*|[;\n]|[^"/#;\n]+|.', re.S)
LABEL = re.compile(r"([\w.$]+)\s*:\s*")
BLOCKS = {".macro": 1, ".rept": 1, ".irp": 1, ".irpc": 1, ".endm": -1, ".endr": -1}


class Statement(NamedTuple):
    start: int
    labels: list[str]
    text: str

    @property
    def word(self) -> str:
        return self.text.split()[0].lower() if self.text else ""


class Stream:
    def __init__(self, seed: bytes, *names: str):
        key = b"\0".join([seed, b"assembly", *map(str.encode, names)])
        self._blocks = (hashlib.sha256(b"%s\0%d" % (key, number)).digest() for number in count())

    def below(self, limit: int) -> int:
        return int.from_bytes(next(self._blocks), "little") % limit

    def size(self, percent: int, most: int) -> int:
        return 1 + self.below(most) if self.below(100) < percent else 0


def statements(source: str) -> Iterator[Statement]:
    text, start = "", 0
    for piece in PIECE.finditer(source + "\n"):
        if piece[0] not in ";\n":
            text += " " if piece[0].startswith(("#", "/*")) else piece[0]
            continue
        text, labels = text.strip(), []
        while label := LABEL.match(text):
            labels.append(label[1])
            text = text[label.end() :]
        if text or labels:
            yield Statement(start, labels, text)
        text, start = "", piece.end()


def plain_instructions(found: list[Statement]) -> set[int]:
    macros = {name[1].lower() for each in found if (name := re.match(r"\.macro\s+(\w+)", each.text, re.I))}
    plain, depth = set(), 0
    for index, each in enumerate(found):
        depth += BLOCKS.get(each.word, 0)
        word = re.match(r"[a-z]\w*(?!\w|\s*=)", each.text.lower())
        if word and not depth and word[0] not in macros:
            plain.add(index)
    return plain


def in_loops(found: list[Statement]) -> set[int]:
    """Returns the indexes of the statements that lie between a label and a jump back to it."""
    places: dict[str, int] = {}
    inside: set[int] = set()
    for index, each in enumerate(found):
        places |= {f"{label}b" if label.isdigit() else label: index for label in each.labels}
        if each.word.startswith(("j", "loop")):
            inside.update(range(places.get(each.text.split()[-1], index) + 1, index + 1))
    return inside


def insert_nops(source: str, seed: bytes, name: str, flat_percent: int | None) -> str:
    found = list(statements(source))
    plain, hot = plain_instructions(found), in_loops(found)
    stream, must_shift = Stream(seed, name), True
    pieces, done = [], 0
    for index, each in enumerate(found):
        for function in (label for label in each.labels if not re.match(r"\.L|\d", label)):
            stream, must_shift = Stream(seed, name, function), True
        if each.labels or not {index - 1, index} <= plain or BINDING.match(found[index - 1].text.lower()):
            continue
        if flat_percent:
            size = stream.size(flat_percent, MAX_FLAT_NOP)
        elif index in hot or (each.word.startswith("j") and each.word != "jmp"):
            continue
        else:
            size = stream.below(MAX_SHIFT + 1) if must_shift else stream.size(TUNED_PERCENT, MAX_TUNED_NOP)
            must_shift = False
        # The NOP goes on the instruction's own line, so that line numbers stay the same.
        pieces += [source[done : each.start], f".nops {size}; " if size else ""]
        done = each.start
    return "".join([*pieces, source[done:]])


def main(seed_file: str, mode: str, name: str) -> None:
    seed = Path(seed_file).read_text("utf-8-sig").strip().encode()
    path = Path(name)
    source = path.read_text("latin-1")
    path.write_text(insert_nops(source, seed, path.name, None if mode == "tuned" else int(mode)), "latin-1")


if __name__ == "__main__":
    if len(sys.argv) != 4 or not re.fullmatch(r"tuned|[1-9]\d?|100", sys.argv[2]):
        sys.exit(f"usage: {__doc__.splitlines()[0]}")
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"asm_nops.py: {error}")
    except UnicodeDecodeError:
        sys.exit(f"asm_nops.py: {sys.argv[1]!r} is not UTF-8; put 64 random hex digits there")
