# SPDX-License-Identifier: MIT
"""Finds the build that the lab boots: a checkout's build/ folder."""

import os
from pathlib import Path

from .common import HERE, LabError

VARIABLE = "XENVEIL_BUILD"
HOW_TO_BUILD = "To make one, clone xenveil on Debian 12 and run 'make' there; the build is its build/ folder."


def build_folder() -> Path:
    """Returns the folder that XENVEIL_BUILD names, or else build/ of the checkout that holds this package."""
    if named := os.environ.get(VARIABLE):
        return Path(named).absolute()
    checkout = HERE.parents[1]
    if (checkout / "xen-patches").is_dir():
        return checkout / "build"
    raise LabError(f"the lab needs a build of xenveil: name it with --xenveil-build DIR or {VARIABLE}. {HOW_TO_BUILD}")


def built(name: str | Path) -> Path:
    """A file or folder of the build, which must exist. An absolute path is taken as it is."""
    path = build_folder() / name
    if not path.exists():
        raise LabError(f"{str(path)!r} is missing, so the lab has no complete build of xenveil. {HOW_TO_BUILD}")
    return path


def built_like(pattern: str) -> Path:
    """Like built(), but takes a glob pattern, for names that have Xen's version in them."""
    return built(next(build_folder().glob(pattern), pattern))
