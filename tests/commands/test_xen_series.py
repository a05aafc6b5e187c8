# SPDX-License-Identifier: MIT
"""The fixes of upstream's own bugs stand alone, and Xen's documents describe what xenveil adds."""

import os
import re
import shutil
import subprocess

import pytest

from support import BUILD, CACHE, TOP
from xenveil.config.guest_config import OWN_KEYS
from xenveil.xen import rules

pytestmark = pytest.mark.xen


def apply(patch, tree):
    pristine = os.environ.get("XEN_SRC") or CACHE / "fetched/xen/source"
    for name in re.findall(r"(?m)^--- a/(.*)", patch.read_text()):
        if not (tree / name).exists():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(f"{pristine}/{name}", tree / name)
    subprocess.run(["patch", "--batch", "--forward", "--fuzz=0", "-p1", "-d", tree, "-i", patch], check=True)


def test_each_upstream_fix_applies_alone_and_does_not_mention_us(tmp_path):
    patches = list(TOP.glob("xen-patches/1-upstream/*.patch"))
    assert patches
    for patch in patches:
        apply(patch, tmp_path / patch.name)
        assert not re.search("xenveil|khide|kaslr", patch.read_text().partition("Subject:")[2], re.I), patch.name


@pytest.fixture
def docs(tmp_path):
    for patch in sorted(TOP.glob("xen-patches/*-docs/*.patch")):
        apply(patch, tmp_path)
    return tmp_path / "docs"


def test_manual_of_xl_has_every_key(docs):
    checked = subprocess.run(["podchecker", docs / "man/xl.cfg.5.pod.in"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    page = (BUILD / "xen/usr/share/man/man5/xl.cfg.5").read_text()
    assert [key for key in OWN_KEYS if f'.IX Item "{key}=' not in page] == []
    assert f"the default is {rules.default_settings().khide_mb}." in page
    assert not re.search("@[A-Z_]+@|POD ERRORS", page)


def test_command_line_page_has_every_parameter(docs):
    source = "".join(path.read_text() for path in TOP.glob("hv/khide/*.c"))
    parameters = re.findall(r'_param\("([^"]+)"', source)
    headings = re.findall(r"(?m)^### (\S+)", (docs / "misc/xen-command-line.pandoc").read_text())
    assert parameters
    assert set(parameters) <= set(headings)


def test_libxl_announces_the_settings():
    assert "#define LIBXL_HAVE_XENVEIL 1\n" in (BUILD / "xen/usr/include/libxl.h").read_text()
