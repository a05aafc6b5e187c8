# SPDX-License-Identifier: MIT
"""What hardware would feel of a guest with two vCPUs: exits, IPIs, TLB flushes and wake-ups, beside instructions."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from support.moving import moves, report, set_period
from xenveil_lab import Guest, Host, Kernel, make_initrd
from xenveil_lab.common import progress
from xenveil_lab.guest import Setting

from . import pace
from .meter import SLOWDOWN, Meter, MeteredMachine, marked_work
from .spread import mean

ROUNDS = 3
PERIOD_MS = 20 * SLOWDOWN
# dom0 has the first CPU, and each vCPU one of the others. So all that these two run is the guest's, or Xen's for it.
GUEST_CPUS = (1, 2)
DISK = "/dev/xvda"
MORE_MODULES = (
    *("ext4", "fuse", "overlay", "erofs", "e1000", "e1000e", "nvme", "ahci", "xhci-pci", "usb-storage"),
    *("bridge", "tun", "veth", "nft_ct", "nft_masq", "dm-crypt", "dm-snapshot", "xen-netfront"),
)
PROTECTION: dict[str, dict[str, Setting]] = {
    "intel": {"kaslr": "function", "khide": 1, "integrity": 1},
    "amd": {"kaslr": "function"},
}
MITIGATIONS = ("meltdown", "spectre_v2", "retbleed", "spec_rstack_overflow", "indirect_target_selection")

DEBIAN, STILL, MOVING = "Debian on stock Xen", "`adelie.period_ms=0`", "Moves every 20 ms"
WORKLOADS = {"rest": "Idle", "read": "200 reads of 4 KiB"}
COLUMNS = {
    "instructions": "Instructions",
    "guest_instructions": "of them in the guest",
    "exits": "Exits",
    "halts": "Wake-ups",
    "ipis": "IPIs",
    "call_ipis": "of them calls",
    "whole_flushes": "Flushes: whole TLB",
    "xen_flushes": "whole, by Xen",
    "context_flushes": "one address space",
    "address_flushes": "one address",
}
ADELIE_COLUMNS = {"rounds": "Rounds of moves", "mover_wakeups": "Wake-ups of the mover"}

Rounds = Sequence[Counter[str]]


@dataclass
class Figures:
    mitigations: dict[str, str] = field(default_factory=dict)
    # The keys are a workload and a setting.
    workloads: dict[tuple[str, str], Rounds] = field(default_factory=dict)
    # The key is the number of modules. The first rounds are without moves, and the second with them.
    moves: dict[int, tuple[Rounds, Rounds]] = field(default_factory=dict)


@contextlib.contextmanager
def _boot(name: str, stock: bool) -> Iterator[tuple[Guest, Meter]]:
    kernel = Kernel("debian-6.12" if stock else "xenveil")
    with tempfile.TemporaryDirectory() as scratch:
        files = [marked_work(), *([] if stock else kernel.drivers(*MORE_MODULES))]
        initrd = make_initrd(Path(scratch, "initrd"), kernel.drivers("xen-blkfront"), files)
        machine = MeteredMachine(name, cpus=1 + len(GUEST_CPUS), stock=stock, xen_args=["dom0_vcpus_pin"])
        with Host(machine, {"/lab/kernel": kernel.folder / "vmlinuz", "/lab/initrd": initrd}) as host:
            host.run("head -c 1048576 /dev/zero >disk")
            guest = Guest(host, "bench", memory=256, vcpus=len(GUEST_CPUS), cpus=list(map(str, GUEST_CPUS)))
            guest.settings |= {"kernel": "/lab/kernel", "ramdisk": "/lab/initrd", "disk": ["/lab/disk,raw,xvda,rw"]}
            guest.settings |= {} if stock else PROTECTION[name]
            # The guest ends with its host, which is quicker than destroying it.
            guest.__enter__()
            guest.run(f"until [ -e {DISK} ]; do usleep 10000; done; sleep 3")
            yield guest, Meter(host.scratch)


def _rounds(guest: Guest, meter: Meter, action: str) -> Rounds:
    return pace.count(guest, meter, action, DISK, ROUNDS, GUEST_CPUS)


def _still_and_moving(guest: Guest, meter: Meter, action: str) -> tuple[Rounds, Rounds]:
    set_period(guest, 0)
    still = _rounds(guest, meter, action)
    set_period(guest, PERIOD_MS)
    return still, _rounds(guest, meter, action)


def _mitigations(guest: Guest) -> str:
    lines = guest.run(f"cd /sys/devices/system/cpu/vulnerabilities; grep . {' '.join(MITIGATIONS)}").splitlines()
    return ". ".join(line.replace(":", ": ", 1) for line in lines if not line.endswith(":Not affected"))


def measure(name: str) -> Figures:
    figures = Figures()
    progress(f"counting events on the {name} host: Debian's kernel (about 1 min)")
    with _boot(name, stock=True) as (guest, meter):
        figures.mitigations[DEBIAN] = _mitigations(guest)
        for action in WORKLOADS:
            figures.workloads[action, DEBIAN] = _rounds(guest, meter, action)

    progress(f"counting events on the {name} host: xenveil's kernel (about 2 min)")
    with _boot(name, stock=False) as (guest, meter):
        figures.mitigations["xenveil"] = (
            f"{_mitigations(guest)}. Bits of entropy in a module's place: {report(guest)['entropy_bits']}"
        )
        for action in WORKLOADS:
            figures.workloads[action, STILL], figures.workloads[action, MOVING] = _still_and_moving(
                guest, meter, action
            )
        figures.moves[len(moves(guest))] = _still_and_moving(guest, meter, "call")
        guest.run(";".join(f"insmod /{path.name}" for path in Kernel().drivers(*MORE_MODULES)) + "; sleep 3")
        figures.moves[len(moves(guest))] = _still_and_moving(guest, meter, "call")
    return figures


def _cell(values: Sequence[float], digits: int) -> str:
    value, spread = mean(values)
    digits = 0 if abs(value) >= 1000 else digits
    return f"{value:,.{digits}f}" + (f" ± {spread:,.{digits}f}" if round(spread, digits) else "")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def _print_workloads(figures: Figures, columns: dict[str, str]) -> None:
    _print_row("In a second", "", *columns.values())
    print(f"|---|---|{'--:|' * len(columns)}")
    for action, title in WORKLOADS.items():
        for setting in DEBIAN, STILL, MOVING:
            rounds = figures.workloads[action, setting]
            _print_row(title, setting, *(_cell([each[name] / pace.SECONDS for each in rounds], 0) for name in columns))


def _print_moves(figures: Figures, columns: dict[str, str]) -> None:
    _print_row("A round of moves", *columns.values())
    print(f"|---|{'--:|' * len(columns)}")
    for modules, (still, moving) in figures.moves.items():
        pairs = list(zip(still, moving, strict=True))
        cells = (_cell([(new[name] - old[name]) / new["rounds"] for old, new in pairs], 2) for name in columns)
        _print_row(f"{modules} module{'s' * (modules > 1)}", *cells)


def report_on(name: str) -> None:
    figures = measure(name)
    columns = {key: title for key, title in COLUMNS.items() if key in figures.workloads["rest", DEBIAN][0]}
    print(f"\nA guest with two vCPUs on the {name} host, an emulator. ± is twice the standard error.\n")
    for kernel, mitigations in figures.mitigations.items():
        print(f"- {kernel}: {mitigations}.")
    if name == "amd":
        print("- QEMU does not show when Xen empties a guest's TLB. Without PCIDs, every write of CR3 is a flush.")
    print()
    _print_workloads(figures, columns | ADELIE_COLUMNS)
    print()
    _print_moves(figures, columns)


def main() -> None:
    for name in PROTECTION:
        report_on(name)
