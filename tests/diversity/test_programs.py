# SPDX-License-Identifier: MIT
"""Diversified builds of real programs pass their own tests."""

import subprocess

import pytest

from bench.subjects import PROGRAMS, plugin_flags

CASES = [
    pytest.param(name, seed, marks=() if (name, seed) == ("pcre2", 1) else pytest.mark.long)
    for name in PROGRAMS
    for seed in range(1, 6)
]


@pytest.mark.parametrize(("name", "seed"), CASES)
def test_program_passes_its_own_tests(tmp_path, name, seed):
    (tmp_path / "seed").write_text(str(seed))
    program, folder = PROGRAMS[name], tmp_path / name
    program.build(folder, plugin_flags(tmp_path / "seed"))
    program.test(folder)
    # The filler of gaps: GCC itself emits no such instruction.
    assert subprocess.check_output(["objdump", "-d", folder / program.binary]).count(b"int3") > 1000
