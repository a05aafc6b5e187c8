# SPDX-License-Identifier: GPL-2.0-only
"""The last step of linking a module: makes it one that moves, or says why it has to stay an ordinary one."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from code_map import CodeMap, Place
from constants import MARKS_HEADER
from convert import Conversion, disarm
from marks import Mark, take_marks
from relocatable import Relocatable
from verify import Finding, verify
from xenveil import XenveilError

TEMPLATES = [MARKS_HEADER, *(Path(__file__).resolve().with_name(name) for name in ("stubs.S", "shortcuts.S"))]
MAX_SHOWN = 5


def assemble(assembler: str, objtool: str, lines: str) -> Relocatable:
    with tempfile.TemporaryDirectory() as folder:
        stubs = Path(folder, "stubs.o")
        source = b"".join(map(Path.read_bytes, TEMPLATES)) + lines.encode()
        subprocess.run(
            [*shlex.split(assembler), "-c", "-x", "assembler-with-cpp", "-o", stubs, "-"], input=source, check=True
        )
        subprocess.run([*shlex.split(objtool), stubs], check=True)
        return Relocatable(stubs.read_bytes())


def keep_ordinary(original: bytes, cause: Finding) -> Relocatable:
    module = Relocatable(original)
    disarm(take_marks(module), lambda _: True)
    if information := module.section(".modinfo"):
        information.data += f"adelie_fixed={cause}\0".encode("latin-1")
    return module


def link(path: Path, assembler: str, objtool: str, brief: Path, strict: bool) -> None:
    original = path.read_bytes()
    module = Relocatable(original)
    marks, code = take_marks(module), CodeMap(module)
    has_code = any(section.data and code.moves(Place(section, 0)) for section in module.sections)
    # A module without marked functions was built with ADELIE=n, or has nothing to move.
    if not marks[Mark.FUNCTION] and not (strict and has_code):
        return

    Conversion(module, marks, set(brief.read_text().split())).run(partial(assemble, assembler, objtool))
    if findings := verify(module, marks):
        for finding in findings[:MAX_SHOWN]:
            print(f"{path}: cannot move: {finding}", file=sys.stderr)
        if strict:
            raise XenveilError("ADELIE=y wants it to move; change that code, or build without ADELIE=y")
        module = keep_ordinary(original, findings[0])
    path.write_bytes(module.pack())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path)
    parser.add_argument("--assembler", required=True, help="the compiler, with the flags for a module's assembly")
    parser.add_argument("--objtool", required=True, help="objtool, with the flags for a module")
    parser.add_argument("--brief", required=True, type=Path, help="the list that brief.py has printed")
    parser.add_argument("--strict", action="store_true", help="fail if the module cannot move")
    arguments = parser.parse_args()
    try:
        link(arguments.module, arguments.assembler, arguments.objtool, arguments.brief, arguments.strict)
    except (XenveilError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{arguments.module}: error: {error}")


if __name__ == "__main__":
    main()
