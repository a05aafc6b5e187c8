# SPDX-License-Identifier: MIT
"""What pyproject.toml cannot say: how to compile the loader, and how to write the manual page and the completion."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PLATFORM = "linux-x86_64"


def compile_loader(library: Path) -> None:
    """The loader is a plain C library that ctypes opens, so it needs no Python headers and suits every Python."""
    if sysconfig.get_platform() != PLATFORM:
        sys.exit(f"xenveil's loader is for Linux on x86-64, and this is {sysconfig.get_platform()}: install it there")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    sources = sorted(Path("hv/kaslr-loader").glob("*.[cS]"))
    try:
        subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-s", "-o", library, *sources], check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(f"{compiler[0]} did not compile xenveil's loader: install gcc, set CC, or install a built wheel")


class BuildWithGeneratedFiles(build_py):
    def run(self) -> None:
        super().run()
        packages = Path("dom0-tools" if self.editable_mode else self.build_lib).resolve()
        compile_loader(packages / "xenveil/kernel/libkaslr.so")

        share = Path(scratch, "share")
        search_path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
        command = sys.executable, "-B", "dom0-tools/packaging/shell_help.py", share
        subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, check=True)
        self.distribution.data_files = [
            (str(path.parent.relative_to(scratch)), [str(path)]) for path in sorted(share.rglob("*")) if path.is_file()
        ]


# By default setuptools works in build/, which holds Xen and the secret kernel, and leaves an egg-info in the checkout.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        cmdclass={"build_py": BuildWithGeneratedFiles},
        options={
            "build": {"build_base": f"{scratch}/build"},
            "egg_info": {"egg_base": scratch},
            "bdist_wheel": {"plat_name": PLATFORM},
        },
    )
