# SPDX-License-Identifier: MIT
"""Where the whole system's cost is: Bochs's samples by function, with all layers and with only PTI."""

import bisect
import re
import tempfile
from collections import Counter
from pathlib import Path

from support import BUILD
from support.desktop import CLIENT, DOMAINS
from xenveil_lab import Host, Kernel
from xenveil_lab.common import tool
from xenveil_lab.host import GUEST_CONSOLES

from . import system
from .meter import Meter

ROUNDS = 4
SHOWN = 60
# This is SAMPLE_TICKS in lab/bochs/meter.cc.
INSTRUCTIONS_A_SAMPLE = 499
XEN = range(0xFFFF82D000000000, 0xFFFF82D100000000)
IMAGE_START = 0xFFFFFFFF80000000
LIST_MODULE_SYMBOLS = "grep -F ] /proc/kallsyms | grep -i ' t '"

# Instructions in a round, by domain and function.
Profile = Counter[tuple[str, str]]


class Symbols:
    """Takes text in the format of System.map and /proc/kallsyms."""

    def __init__(self, text: str):
        found = re.findall(r"^([0-9a-f]{16}) [tTwW] (\S+)(\s\[\w+\])?", text, re.M)
        names = {
            int(address, 16): f"{name.removesuffix('.moving')} {module.strip()}" for address, name, module in found
        }
        self._addresses = sorted(names)
        self._names = [names[address].strip() for address in self._addresses]

    def __getitem__(self, address: int) -> str:
        return self._names[bisect.bisect(self._addresses, address) - 1]


def _fetched(host: Host, name: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        host.get(name, copy := Path(scratch, "copy"))
        return copy.read_text(errors="replace")


def _module_symbols(host: Host, domain: str) -> str:
    """A driver domain has no agent, but a shell on its console, which dom0 logs."""
    domid = int(host.run(f"xl domid {domain}"))
    host.ask_guest(domid, "built-in shell", " ", 600)
    host.ask_guest(domid, "symbols-end", f"{LIST_MODULE_SYMBOLS}; echo symbols-''end", 600)
    return _fetched(host, f"{GUEST_CONSOLES}/guest-{domain}.log")


def _name(symbols: Symbols, address: int) -> str:
    if address >= IMAGE_START:
        return symbols[address]
    return "(a generation's own pages)" if address >> 63 else "(user space)"


def measure(setting: str) -> dict[str, Profile]:
    """Each setting has a host of its own, since Bochs numbers the domains in the order in which they first run."""
    profiles = {}
    # KASLR costs a running guest nothing, and without it System.map has the kernel's addresses.
    for app in system.each_started([setting], also_without=["kaslr"]):
        host = app.host
        modules = [_module_symbols(host, domain) for domain in DOMAINS[:-1]]
        # ext4 has too many symbols for the console.
        app.run(f"{LIST_MODULE_SYMBOLS} >/mnt/www/symbols; sync")
        host.run(f"wget -q http://{CLIENT}/symbols")
        modules.append(_fetched(host, "symbols"))
        core = (Kernel(system.SETTINGS[setting].kernel).folder / "System.map").read_text()
        guests = [Symbols(core + text) for text in modules]
        xen = Symbols(tool("nm", BUILD / "xen/boot/xen-syms").decode())

        Meter(host.scratch)
        samples = host.scratch / "meter.samples"
        for workload, work in system.WORKLOADS.items():
            samples.write_bytes(b"")
            host.run(f"{work}; marked-work start; for _ in $(seq {ROUNDS}); do {work}; done; marked-work stop")
            profile = profiles[workload] = Profile()
            for line, hits in Counter(samples.read_text().splitlines()).items():
                number, address = (int(word, 16) for word in line.split())
                if address in XEN:
                    profile["Xen", xen[address]] += hits * INSTRUCTIONS_A_SAMPLE // ROUNDS
                elif number:
                    name = _name(guests[number - 1], address)
                    profile[DOMAINS[number - 1], name] += hits * INSTRUCTIONS_A_SAMPLE // ROUNDS
    return profiles


def main() -> None:
    control, layers = measure(system.CONTROL), measure(system.ALL)
    for workload, old in control.items():
        new = layers[workload]
        print(f"\n{workload}: instructions in a round, sampled on Bochs. Xen's include its work for dom0.\n")
        print(f"| Domain | Function | {system.CONTROL} | {system.ALL} | Difference |\n|---|---|--:|--:|--:|")
        for domain in *DOMAINS, "Xen":
            before, after = (sum(hits for key, hits in each.items() if key[0] == domain) for each in (old, new))
            print(f"| {domain} | (all) | {before:,} | {after:,} | {after - before:+,} |")
        for key in sorted({*old, *new}, key=lambda key: -abs(new[key] - old[key]))[:SHOWN]:
            print(f"| {' | '.join(key)} | {old[key]:,} | {new[key]:,} | {new[key] - old[key]:+,} |")
