# SPDX-License-Identifier: MIT
import os
import shutil
import subprocess
import sys

import pytest

from pip_installs import install, make_wheel, run
from support import TOP


@pytest.fixture(scope="session")
def debs(tmp_path_factory, long):
    """What 'make debs' leaves in build/debs. Only the long suite spends the time to compress it fully."""
    folder = tmp_path_factory.mktemp("debs")
    environment = os.environ | ({} if long else {"DPKG_DEB_COMPRESSOR_LEVEL": "1"})
    subprocess.run([TOP / "scripts/build-debs", folder], env=environment, check=True, timeout=600)
    return folder


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository whose one commit has the working tree's present contents."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(*"git ls-files --cached --others --exclude-standard".split(), cwd=TOP).stdout.splitlines():
        if (TOP / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TOP / name, folder / name)
    commit = "git init; git add .; git -c user.name=test -c user.email=test@localhost commit -m all"
    run("sh", "-ec", commit, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="session")
def build_tools():
    """The folder with the build requirements of pyproject.toml."""
    return run(TOP / "scripts/fetch-packaging-tools").stdout.strip()


@pytest.fixture(scope="session")
def pip_environments(tmp_path_factory, repository, build_tools):
    """Two virtual environments with xenveil[lab]: "git" from a git URL, and "wheel" from a wheel of the sdist."""
    folder = tmp_path_factory.mktemp("pip")
    make_sdist = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", make_sdist, folder, cwd=repository, PYTHONPATH=build_tools)
    (sdist,) = folder.glob("*.tar.gz")
    make_wheel(sdist, folder, build_tools)
    (wheel,) = folder.glob("*-py3-none-linux_x86_64.whl")
    return {
        # A wheel must install where there is no compiler.
        "wheel": install(folder / "wheel", f"{wheel}[lab]", CC="no-such-cc"),
        # Debian 12's pip wants a host in the URL. git reads a file URL from the disk all the same.
        "git": install(folder / "git", f"xenveil[lab] @ git+file://localhost{repository}"),
    }
