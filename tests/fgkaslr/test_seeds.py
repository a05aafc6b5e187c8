# SPDX-License-Identifier: MIT
"""The kernel's build reads its seed in the shell, and must take the same spellings as the command."""

import subprocess

import pytest

from support import TOP
from xenveil import seeds


@pytest.mark.parametrize("text", ["1", " 0X00C0FFEE\r\n", "c0 ff\nee", "f" * 64, "f" * 65, "", "0x", "-1", "\u0663"])
def test_build_and_command_read_a_seed_alike(text):
    script = 'die() { exit 1; }; . "$1"; normal_seed "$2" SEED='
    done = subprocess.run(["bash", "-c", script, "-", TOP / "scripts/seed.sh", text], capture_output=True, text=True)
    try:
        expected = seeds.parse(text).hex() + "\n"
    except ValueError:
        expected = ""
    assert done.stdout == expected
