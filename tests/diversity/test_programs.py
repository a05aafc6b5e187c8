# SPDX-License-Identifier: MIT
"""Diversified builds of real programs pass their own tests."""

import shutil
import subprocess

import pytest

from support import BUILD
from support.cache import cached
from support.subjects import PLUGIN, PROGRAMS, plugin_flags

pytestmark = pytest.mark.qemu

CASES = [
    pytest.param(name, seed, marks=() if (name, seed) == ("pcre2", 1) else pytest.mark.long)
    for name in PROGRAMS
    for seed in range(1, 6)
]


@pytest.mark.parametrize(("name", "seed"), CASES)
def test_program_passes_its_own_tests(tmp_path, name, seed):
    program, folder = PROGRAMS[name], tmp_path / name

    def build(scratch):
        (scratch / "seed").write_text(str(seed))
        program.build(scratch / name, plugin_flags(scratch / "seed"))

    compiler = subprocess.check_output(["gcc", "--version"])
    built = cached([repr(program), str(seed), compiler, PLUGIN, BUILD / "programs" / name / "version"], build)
    shutil.copytree(built / name, folder, symlinks=True)
    program.test(folder)
    # The plugin fills gaps with int3, which GCC itself does not emit, so these show that the plugin has run.
    assert subprocess.check_output(["objdump", "-d", folder / program.binary]).count(b"int3") > 1000
