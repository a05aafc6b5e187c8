# SPDX-License-Identifier: MIT
"""'make debs' refuses a source of Xen or Linux that is older than Debian's newest.

apt's lists are the real ones. The sources are empty folders that only state a version.
"""

import os
import re
import subprocess

import pytest

from debian_dom0 import SERIES
from support import CACHE, TOP

# The guest kernel's build has fetched apt's lists, which would take too long in the native tier.
pytestmark = pytest.mark.qemu

LINUX_SERIES = (TOP / "guest-linux/upstream").read_text().strip()
FUTURE = {"xen": f"{SERIES}.999-1", "linux": f"{LINUX_SERIES}.999-1"}
XEN_MAKEFILE = (
    "export XEN_VERSION       = {}\nexport XEN_SUBVERSION    = {}\nexport XEN_EXTRAVERSION ?= {}$(XEN_VENDOR)\n"
)


@pytest.fixture
def make(tmp_path):
    """make(ARGUMENT..., xen=VERSION, linux=VERSION) runs make with a cache that claims those versions."""
    cache = tmp_path / "xenveil"
    cache.mkdir()
    (CACHE / "apt").mkdir(parents=True, exist_ok=True)
    for name in "apt", "apt.lock":
        (cache / name).symlink_to(CACHE / name)

    def run(*arguments, **versions):
        for name, version in (FUTURE | versions).items():
            (cache / "fetched" / name / "source").mkdir(parents=True, exist_ok=True)
            (cache / "fetched" / name / ".key").write_text(FUTURE[name].removesuffix(".999-1"))
            (cache / "fetched" / name / "version").write_text(version)
        environment = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
        done = subprocess.run(["make", "-C", TOP, *arguments], env=environment, capture_output=True, text=True)
        assert not [name for name in FUTURE if (cache / name).exists()], "a build has begun"
        return done

    return run


@pytest.mark.parametrize(
    ("name", "old"), [("xen", f"{SERIES}.1+2-gb773c48e36-1"), ("linux", f"{LINUX_SERIES}.9-1~deb12u1")]
)
def test_older_source_stops_the_packages_before_anything_is_built(make, name, old):
    done = make("debs", **{name: old})
    named = re.search(
        rf"{name.title()} is {re.escape(old)}, .* newest, (\S+); 'make update'.*ALLOW_STALE=1", done.stderr
    )
    assert done.returncode != 0
    assert named, done.stderr
    assert make("current-sources", **{name: named[1]}).returncode == 0
    assert make("current-sources", "ALLOW_STALE=1", **{name: old}).returncode == 0


def test_own_tree_is_judged_by_its_makefile(make, tmp_path):
    tree = tmp_path / "tree"
    (tree / "xen/arch/x86").mkdir(parents=True)
    (tree / "xen/arch/x86/Makefile").touch()
    (tree / "xen/Makefile").write_text(XEN_MAKEFILE.format(*SERIES.split("."), ".2-pre"))
    assert f"Xen is {SERIES}.2~pre, " in make("debs", f"XEN_SRC={tree}").stderr
    (tree / "xen/Makefile").write_text(XEN_MAKEFILE.format(*SERIES.split("."), ".999"))
    assert make("current-sources", f"XEN_SRC={tree}").returncode == 0
