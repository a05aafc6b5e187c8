# SPDX-License-Identifier: MIT
"""make demo: one kernel, booted as a stock guest and as a protected one, and read from the inside."""

import sys
import tempfile
from pathlib import Path

from xenveil_lab import BUILD, Guest, Host, Kernel, LabError, Machine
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


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        files = Kernel().files(Path(scratch), [BUILD / "probes/guest-probe"])
        with Host(Machine("intel"), files) as host:
            progress("booting a stock guest and a protected one (about 20 s each)")
            with (
                Guest(host, "stock") as stock,
                Guest(host, "protected", args="xenveil.require=fgkaslr,khide", kaslr="function", khide=1) as protected,
            ):
                left, right = look_inside(stock), look_inside(protected)
                print("\nRead by root in each running guest, from /proc/kallsyms, /proc/iomem and /proc/kcore:\n")
                print(f"{'':20}{'stock':28}" + 'kaslr = "function", khide = 1')
                for row in left:
                    print(f"{row:20}{left[row]:28}{right[row]}")
                print("\n90 is NOP. In dom0:\n\n# xenveil status")
                print(host.run("xenveil status"))
                print("The host was emulated by Bochs. To try it yourself: build/bin/xenveil-lab shell")


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"demo: {error}")
