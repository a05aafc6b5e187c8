# SPDX-License-Identifier: MIT
"""make demo: one kernel as a stock guest and as a protected one, and then a system with driver domains."""

import sys
import tempfile
from pathlib import Path

from support import BUILD
from support.desktop import DOMAINS, FETCH, SET_UP_DOM0, Desktop
from xenveil_lab import Guest, Host, Kernel, LabError, Machine
from xenveil_lab.common import progress

FUNCTION = "commit_creds"


def look_inside(guest: Guest) -> dict[str, str]:
    symbols = guest.symbols("_stext", FUNCTION)
    code = bytes.fromhex(guest.run(f"/guest-probe read {symbols[FUNCTION]:x} 10"))
    physical = int(guest.run("grep 'Kernel code' /proc/iomem").split("-")[0], 16)
    return {
        "kernel's address": f"{symbols['_stext']:x}",
        "physical address": f"{physical:x}",
        f"{FUNCTION}()": f"{symbols[FUNCTION]:x}",
        "its offset": f"{symbols[FUNCTION] - symbols['_stext']:x}",
        "its first bytes": code[:8].hex(" "),
        "its next bytes": code[8:].hex(" "),
    }


def compare(host: Host) -> None:
    progress("booting a stock guest and a protected one (about 20 s each)")
    with (
        Guest(host, "stock") as stock,
        Guest(host, "protected", args="xenveil.require=fgkaslr,khide", kaslr="function", khide=1) as protected,
    ):
        left, right = look_inside(stock), look_inside(protected)
    print("\nRead by root in each running guest, from /proc/kallsyms, /proc/iomem and /proc/kcore. 90 is NOP.\n")
    print(f"{'':20}{'stock':28}" + 'kaslr = "function", khide = 1')
    for row in left:
        print(f"{row:20}{left[row]:28}{right[row]}", flush=True)


def show_desktop(host: Host, desktop: Desktop) -> None:
    progress("booting a network domain, a storage domain and their client (about 2 min)")
    host.run(SET_UP_DOM0)
    app = desktop.client(host)
    print(f"\n# xenveil start\n{desktop.start(app)}")
    stored = app.run(FETCH.format("file"))
    print(
        f"app fetches a file through net, and stores it through storage.\nServed: {desktop.checksum}\nStored: {stored}"
    )
    if stored != desktop.checksum:
        raise LabError("the checksums differ")
    for command in "xenveil status", *(f"xenveil audit {name}" for name in DOMAINS):
        print(f"\n# {command}\n{host.run(command)}", end="", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        desktop = Desktop(Path(scratch) / "desktop", period_ms=5)
        files = Kernel().files(Path(scratch), [BUILD / "probes/guest-probe"]) | desktop.files
        progress("the host is emulated by Bochs. To try it yourself: build/bin/xenveil-lab shell")
        with Host(Machine("intel"), files) as host:
            compare(host)
            show_desktop(host, desktop)


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"demo: {error}")
