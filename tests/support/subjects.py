# SPDX-License-Identifier: MIT
"""Real programs and small kernels, built with the compiler plugin and without."""

import os
import resource
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from support import BUILD, TOP
from xenveil_lab import LabError
from xenveil_lab.build import built
from xenveil_lab.common import printable

PLUGIN = BUILD / "guest/headers/scripts/gcc-plugins/diversify.so"
SMALL_CONFIG = TOP / "tests/diversity/small.config"
KERNEL_OPTIONS = {
    "plain": "# CONFIG_XENVEIL_DIVERSITY is not set",
    "default": "",
    "flat": "CONFIG_XENVEIL_DIVERSITY_FLAT_RATE=50\nCONFIG_XENVEIL_DIVERSITY_LIFT_ALL=y",
}
PLUGIN_SETTINGS = {"default": (), "flat": ("nops=50", "lift=all")}


def plugin_flags(seed_file: Path, *settings: str) -> list[str]:
    arguments = (f"seed-file={seed_file}", *settings)
    return [f"-fplugin={built(PLUGIN)}", *(f"-fplugin-arg-diversify-{argument}" for argument in arguments)]


def shell(script: str, folder: Path, **variables: str) -> float:
    """Runs a script, and returns the CPU seconds that it took."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MAKE", "MFLAGS"))}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        ["sh", "-ec", f"exec 2>&1; {script}"],
        cwd=folder,
        env={**inherited, "PATH": "/usr/bin:/bin", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise LabError(f"{script!r} failed:\n{printable(done.stdout[-4000:].decode(errors='replace'))}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@dataclass(frozen=True)
class Program:
    name: str
    binary: str
    configure: str
    make: str
    own_tests: str
    # Each workload is a shell command. Those that need an input file find it in $TEXT.
    workloads: Mapping[str, str]

    def build(self, folder: Path, flags: list[str]) -> None:
        shutil.copytree(built(BUILD / "programs" / self.name / "source"), folder, symlinks=True)
        (folder / "cc").write_text(f'#!/bin/sh\nexec gcc "@{folder}/cc.flags" "$@"\n')
        (folder / "cc").chmod(0o755)
        (folder / "cc.flags").write_text("".join(f'"{flag}"\n' for flag in flags))
        shell(self.configure, folder, CC=str(folder / "cc"))
        shell(self.make, folder, CC=str(folder / "cc"))

    def test(self, folder: Path) -> None:
        shell(self.own_tests, folder, CC=str(folder / "cc"))


ZSTD_OPTIONS = "ZSTD_NO_ASM=1 ZSTD_LEGACY_SUPPORT=0 HAVE_ZLIB=0 HAVE_LZMA=0 HAVE_LZ4=0"
PROGRAMS = {
    "zstd": Program(
        "zstd",
        "programs/zstd",
        "",
        f"make -C programs zstd {ZSTD_OPTIONS}",
        f"make check {ZSTD_OPTIONS}",
        {
            "level 3": 'programs/zstd -qf -3 --single-thread --no-asyncio -o text.zst "$TEXT"',
            "level 9": 'programs/zstd -qc -9 --single-thread --no-asyncio "$TEXT" >/dev/null',
            "decompress": "programs/zstd -qt --no-asyncio text.zst text.zst text.zst text.zst",
        },
    ),
    "pcre2": Program(
        "pcre2",
        "pcre2test",
        "CFLAGS=-O2 ./configure --disable-shared --disable-dependency-tracking",
        "make",
        "make check",
        {
            "grep": "./pcre2grep -ac '(\\w+)_lock\\(.*(&|->)\\w+' \"$TEXT\"",
            "its test patterns": "./pcre2test -q -t 30 testdata/testinput1 /dev/null",
        },
    ),
}


def side_kernel(name: str, *options: str, **variables: str) -> Path:
    """Builds a kernel beside the guest's, or takes it from the cache, and returns its folder. Later options win."""
    with tempfile.NamedTemporaryFile("w") as config:
        print(*options, sep="\n", file=config, flush=True)
        environment = {**os.environ, "SEED_FILE": "", "KERNEL_CONFIG": config.name, **variables}
        if subprocess.run([TOP / "scripts/build-linux", name], env=environment).returncode:
            raise LabError(f"the {name} kernel did not build")
    return BUILD / "kernels" / name


def small_kernel(setting: str, seed: int, name: str = "", **variables: str) -> Path:
    options = SMALL_CONFIG.read_text(), KERNEL_OPTIONS[setting]
    return side_kernel(name or f"{setting}-{seed}", *options, SEED=str(seed), **variables)


def full_kernel() -> Path:
    subprocess.run([TOP / "scripts/build-linux", "full"], check=True)
    return BUILD / "kernels/full"
