# SPDX-License-Identifier: MIT
"""Which build of the guest kernel a guest runs, and which one it would get at its next boot."""

from pathlib import Path
from typing import TypedDict

from .domains import Domain

KERNELS = Path("/usr/lib/xenveil/kernels")
# libxl knows this link to the newest build's folder too, and follows it once for each boot.
NEWEST = KERNELS / "newest"
# The build puts this into the release of every kernel that it makes.
MARK = "xenveil"


class KernelReport(TypedDict):
    release: str | None
    outdated: bool | None


def newest() -> str | None:
    try:
        return (NEWEST / "id").read_text().partition(" ")[0]
    except FileNotFoundError:
        return None


def report(domain: Domain, newest_release: str | None) -> KernelReport:
    """The release is what dom0 has loaded, whatever the guest says. Only xenveil's kernels can be outdated."""
    layout = domain.layout()
    release = (layout and layout.release) or domain.modules_release()
    comparable = release and newest_release and MARK in release
    return {"release": release, "outdated": release != newest_release if comparable else None}
