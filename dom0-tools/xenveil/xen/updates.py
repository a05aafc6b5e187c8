# SPDX-License-Identifier: MIT
"""Says when Debian has fixed Xen or Linux since our packages were built. It goes by apt's lists as they are."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator

from . import releases
from .host import Host

REMEDY = "run 'make update debs', and install the new packages"


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"}).stdout


def _field(host: Host, package: str, field: str) -> str:
    """Returns an empty string unless the package is installed."""
    database, shown = f"--admindir={host.root / 'var/lib/dpkg'}", f"${{db:Status-Status}} ${{{field}}}"
    state, _, value = _output("dpkg-query", database, "-Wf", shown, package).partition(" ")
    return value if state == "installed" else ""


def _newer(host: Host, package: str, version: str) -> str | None:
    """Returns a later version of Debian's package, whether it is installed or only offered."""
    policy = _output("apt-cache", "-o", f"Dir={host.root}", "policy", package) if shutil.which("apt-cache") else ""
    for other in *re.findall(r"Candidate: ([0-9]\S*)", policy), _field(host, package, "Version"):
        if other and not subprocess.run(["dpkg", "--compare-versions", other, "gt", version]).returncode:
            return str(other)
    return None


def _lacks(host: Host, package: str, source: str, peer: str) -> str | None:
    """`peer` is a package that Debian builds from the same source, with {} for the series."""
    built = re.fullmatch(rf"{source} \(= ((\d+\.\d+)\S*)\)", _field(host, package, "Built-Using"))
    if not built or not (newer := _newer(host, peer.format(built[2]), built[1])):
        return None
    return f"{package} is built from {source.title()} {built[1]}, and lacks the fixes in Debian's {newer}; {REMEDY}"


def missing_fixes(host: Host) -> Iterator[str]:
    if not shutil.which("dpkg-query"):
        return
    hypervisor = _lacks(host, "xenveil-hypervisor", "xen", "xen-hypervisor-{}-amd64")
    if xen := hypervisor or _lacks(host, "xenveil-toolstack", "xen", "xen-utils-{}"):
        yield xen
    newest = host.read(f"{releases.NEWEST.relative_to('/')}/id").partition(" ")[0]
    if newest and (linux := _lacks(host, f"xenveil-guest-kernel-{newest}", "linux", "linux-source-{}")):
        yield f"{linux}, and then run 'xenveil restart --outdated'"
