# SPDX-License-Identifier: MIT
"""The build backend (PEP 517) of the xenveil command. It needs a C compiler, and nothing from a package index."""

import base64
import hashlib
import io
import os
import shlex
import stat
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

import completion
import manual

from xenveil.loader import LIBRARY
from xenveil.version import VERSION

TOP = Path(__file__).resolve().parents[2]
NAME = f"xenveil-{VERSION}"
TAG = "py3-none-linux_x86_64"
SOURCES = (
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "dom0-tools/xenveil/*.py",
    "dom0-tools/packaging/*.*",
    "driver-domain/image/*",
    "hv/kaslr-loader/*",
)


def _project() -> dict[str, str]:
    project = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
    return {
        "METADATA": f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {VERSION}\n"
        f"Summary: {project['description']}\nLicense: {project['license']['text']}\n"
        f"Requires-Python: {project['requires-python']}\nDescription-Content-Type: text/markdown\n\n"
        + (TOP / project["readme"]).read_text(),
        "entry_points.txt": "[console_scripts]\n" + "".join(f"{a} = {b}\n" for a, b in project["scripts"].items()),
    }


def _compile_loader() -> bytes:
    if sysconfig.get_platform() != "linux-x86_64":
        sys.exit(f"xenveil's loader is for Linux on x86-64, and this is {sysconfig.get_platform()}: install it there")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / LIBRARY
        sources = sorted(TOP.glob("hv/kaslr-loader/*.[cS]"))
        try:
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-s", "-o", library, *sources], check=True)
        except (OSError, subprocess.CalledProcessError):
            sys.exit(f"{compiler[0]} did not compile xenveil's loader: install gcc, set CC, or install a built wheel")
        return library.read_bytes()


def _record(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    info, share = f"{NAME}.dist-info", f"{NAME}.data/data/share"
    texts = {
        f"{share}/man/man1/xenveil.1": manual.render(),
        f"{share}/bash-completion/completions/xenveil": completion.render(),
        f"{info}/LICENSE": (TOP / "LICENSE").read_text(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: xenveil\nRoot-Is-Purelib: false\nTag: {TAG}\n",
        **{f"{info}/{name}": text for name, text in _project().items()},
    }
    files = {f"xenveil/{path.name}": path.read_bytes() for path in sorted(TOP.glob("dom0-tools/xenveil/*.py"))}
    files |= {f"xenveil/image/{path.name}": path.read_bytes() for path in sorted(TOP.glob("driver-domain/image/*"))}
    files[f"xenveil/{LIBRARY}"] = _compile_loader()
    files |= {name: text.encode() for name, text in texts.items()}
    files[f"{info}/RECORD"] = "".join([*(_record(*each) for each in files.items()), f"{info}/RECORD,,\n"]).encode()

    wheel = Path(wheel_directory) / f"{NAME}-{TAG}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    files = {str(path.relative_to(TOP)): path.read_bytes() for pattern in SOURCES for path in sorted(TOP.glob(pattern))}
    files["PKG-INFO"] = _project()["METADATA"].encode()
    sdist = Path(sdist_directory) / f"{NAME}.tar.gz"
    with tarfile.open(sdist, "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{NAME}/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return sdist.name
