# SPDX-License-Identifier: MIT
"""What all layers together cost a guest behind driver domains, beside PTI alone and beside Debian on stock Xen."""

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from support import BUILD, TOP
from support.desktop import CLIENT, DOMAINS, SET_UP_APP, SET_UP_DOM0, Desktop
from support.subjects import side_kernel
from xenveil import LAYERS
from xenveil_lab import Guest, Host, LabError, Machine
from xenveil_lab.common import progress

from .meter import SLOWDOWN, marked_work
from .spread import change

WARM_UP, ROUNDS = 2, 6
REQUESTS, FILES, SIZE_KIB = 40, 200, 16
PERIOD_MS = 20 * SLOWDOWN


class Setting(NamedTuple):
    kernel: str
    without: Sequence[str] = ()
    pti: bool = True

    @property
    def is_stock(self) -> bool:
        return self.kernel.startswith("debian")


CONTROL, ALL, FLARE = "Only PTI", "All layers", "FLARE in place of LAZARUS and PTI"
DEBIAN_PTI, DEBIAN = "Debian with PTI", "Debian without PTI"
SETTINGS = {
    CONTROL: Setting("pti", LAYERS),
    ALL: Setting("xenveil"),
    FLARE: Setting("xenveil", ["lazarus"], pti=False),
    DEBIAN_PTI: Setting("debian-6.12", LAYERS),
    DEBIAN: Setting("debian-6.12", LAYERS, pti=False),
}

# The page is read once, so that its new access time reaches the disk before the rounds.
SET_UP_WORK = f"""
mkdir /mnt/www; head -c {SIZE_KIB << 10} /dev/urandom >/mnt/www/page; httpd -h /mnt/www
mkdir /tmp/t; cd /tmp/t; for name in $(seq {FILES}); do head -c {SIZE_KIB << 10} /dev/urandom >$name; done
tar -cf /t.tar .
sleep 1; cat /mnt/www/page >/dev/null; sync
cat >/work <<END
mkdir /mnt/t; tar -C /mnt/t -xf /t.tar; sync; echo 3 >/proc/sys/vm/drop_caches
cat /mnt/t/* >/dev/null; rm -r /mnt/t; sync; echo done
END
nc -ll -p 1 -e sh -e /work >/dev/null 2>&1 &
"""
# dom0 starts every round itself. Bochs skips idle time, so a round that waited for the lab would include many ticks
# and moves, whose number depends on this machine's load.
WORKLOADS = {
    "Web server": f"wget -q -O /dev/null {f'http://{CLIENT}/page ' * REQUESTS}",
    "Files": f"nc {CLIENT} 1 -e grep -q done",
}

# Each round's instructions in each of DOMAINS.
Rounds = list[list[int]]


def build_kernel(setting: str) -> str:
    """Builds the kernel for a setting if necessary, and returns its name in the lab."""
    if setting != CONTROL:
        return SETTINGS[setting].kernel
    options = (f"# CONFIG_XENVEIL_{layer.upper()} is not set" for layer in LAYERS[1:])
    configs = ((TOP / "guest-linux" / name).read_text() for name in ("config", "hardening.config"))
    return side_kernel(SETTINGS[setting].kernel, *configs, *options).name


def _desktop(folder: Path, name: str, also_without: Sequence[str]) -> Desktop:
    _, without, pti = SETTINGS[name]
    period, args = None if "adelie" in without else PERIOD_MS, "pti=on" if pti else "pti=off"
    folder.mkdir()
    return Desktop(folder, [*without, *also_without], period, build_kernel(name), size_kib=1, args=args)


def each_started(settings: Sequence[str], also_without: Sequence[str] = ()) -> Iterator[Guest]:
    """Starts the three domains for each setting in turn, on one host, and yields their client."""
    with tempfile.TemporaryDirectory() as scratch:
        desktops = [_desktop(Path(scratch, str(n)), name, also_without) for n, name in enumerate(settings)]
        files = {"/usr/bin/dom0-probe": BUILD / "probes/dom0-probe", "/usr/bin/marked-work": marked_work()}
        for desktop in desktops:
            files |= desktop.files
        with Host(Machine("intel", stock=SETTINGS[settings[0]].is_stock), files) as host:
            # The disk is in dom0's memory, or the timing of dom0's journal would decide how requests are batched.
            host.run(f"mv disk.img empty.img; mkdir memory; mount -t tmpfs memory memory; {SET_UP_DOM0}")
            for name, desktop in zip(settings, desktops, strict=True):
                host.destroy_guests()
                host.run("rm -f memory/*; cp empty.img memory/disk.img; ln -sf memory/disk.img .")
                yield _start(host, name, desktop)


def _start(host: Host, name: str, desktop: Desktop) -> Guest:
    """Uses xl, which stock Xen has too."""
    progress(f"measuring three domains: {name} (about 2 min)")
    app, pti = desktop.client(host), SETTINGS[name].pti
    for domain in DOMAINS[:-1]:
        host.run(
            f"xl create -q {desktop.folder}/{domain}.cfg\n"
            f"key=/local/domain/$(xl domid {domain})/data/xenveil/backends\n"
            "until xenstore-exists $key; do sleep 1; done; xenstore-read $key | grep -x ready"
        )
    app.__enter__()
    if ("PTI" in app.run("cat /sys/devices/system/cpu/vulnerabilities/meltdown")) != pti:
        raise LabError(f"{name}: the guest runs {'without' if pti else 'with'} PTI")
    app.run(SET_UP_APP + SET_UP_WORK)
    return app


def count(host: Host, work: str) -> Rounds:
    """Xen's count of each domain's time is in instructions, since Bochs takes a nanosecond for each."""
    lines = host.run(
        f"ids=$(for name in {' '.join(DOMAINS)}; do xl domid $name; done)\n"
        "spent() { echo $(for id in $ids; do dom0-probe cpu-time $id; done); }\n"
        f"for _ in $(seq {WARM_UP + ROUNDS}); do {work}; spent; done"
    ).splitlines()
    times = [list(map(int, line.split())) for line in lines[WARM_UP - 1 :]]
    return [[new - old for old, new in zip(*pair, strict=True)] for pair in itertools.pairwise(times)]


@functools.cache
def measure(*settings: str) -> dict[str, dict[str, Rounds]]:
    """Returns the rounds by setting and workload. The settings share a host."""
    return {
        setting: {name: count(app.host, work) for name, work in WORKLOADS.items()}
        for setting, app in zip(settings, each_started(settings), strict=True)
    }


def _totals(rounds: Rounds) -> list[int]:
    return list(map(sum, rounds))


def cost(workload: str) -> float:
    found = measure(CONTROL, ALL)
    return change(_totals(found[ALL][workload]), _totals(found[CONTROL][workload])).value


def report_layers() -> None:
    found = measure(CONTROL, ALL)
    print("\nInstructions in the three domains, on Bochs, an emulator. ± is twice the standard error, in points.\n")
    print(f"| | {CONTROL} | {ALL} | Points in {' | in '.join(DOMAINS)} |\n|---|{'--:|' * 5}")
    for workload in WORKLOADS:
        old, new = found[CONTROL][workload], found[ALL][workload]
        whole = fmean(_totals(old))
        domains = zip(zip(*old, strict=True), zip(*new, strict=True), strict=True)
        points = " | ".join(f"{100 * (fmean(after) - fmean(before)) / whole:.2f}" for before, after in domains)
        print(f"| {workload} | {whole:,.0f} | {change(_totals(new), _totals(old)).percent()} | {points} |")


def report_baselines() -> None:
    found = measure(CONTROL, ALL) | measure(FLARE) | measure(DEBIAN_PTI, DEBIAN)
    print("\nThe same beside Debian's kernel in all three domains, on stock Xen.\n")
    print(f"| | | Instructions | Against {DEBIAN_PTI} | Against {DEBIAN} |\n|---|---|--:|--:|--:|")
    for workload in WORKLOADS:
        totals = {setting: _totals(found[setting][workload]) for setting in (DEBIAN, DEBIAN_PTI, CONTROL, ALL, FLARE)}
        for setting, rounds in totals.items():
            changes = ("" if setting == old else change(rounds, totals[old]).percent() for old in (DEBIAN_PTI, DEBIAN))
            print(f"| {workload} | {setting} | {fmean(rounds):,.0f} | {' | '.join(changes)} |")


def main() -> None:
    report_layers()
    report_baselines()
