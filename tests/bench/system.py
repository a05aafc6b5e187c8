# SPDX-License-Identifier: MIT
"""What all layers together cost a guest behind driver domains, beside a kernel that has only PTI."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from support import BUILD, TOP
from support.desktop import CLIENT, DOMAINS, SET_UP_DOM0, Desktop
from support.subjects import side_kernel
from xenveil import LAYERS
from xenveil_lab import Guest, Host, LabError, Machine
from xenveil_lab.common import progress

ROUNDS = 3
REQUESTS, FILES, SIZE_KIB = 40, 200, 16
# This stands for 20 ms on a CPU that runs two billion instructions a second, since Bochs runs one billion.
PERIOD_MS = 40
CONTROL, WITHOUT_NOPS, ALL = "Only PTI", "All layers but the NOPs", "All layers"

SERVE = f"mkdir /mnt/www; head -c {SIZE_KIB << 10} /dev/urandom >/mnt/www/page; sync; httpd -h /mnt/www"
REQUEST = f"wget -q -O /dev/null {f'http://{CLIENT}/page ' * REQUESTS}"
PACK = f"""
mkdir /tmp/t; cd /tmp/t; for name in $(seq {FILES}); do head -c {SIZE_KIB << 10} /dev/urandom >$name; done
tar -cf /t.tar .
"""
FILE_WORK = """
mkdir /mnt/t; tar -C /mnt/t -xf /t.tar; sync; echo 3 >/proc/sys/vm/drop_caches
cat /mnt/t/* >/dev/null; rm -r /mnt/t; sync
"""

# Instructions, by workload and domain.
Counts = dict[str, dict[str, int]]


def build_kernel(setting: str) -> str:
    """Builds the kernel for a setting if necessary, and returns its name in the lab."""
    if setting == ALL:
        return "xenveil"
    name, off = ("pti", LAYERS[1:]) if setting == CONTROL else ("no-nops", ("diversity_nops",))
    options = (f"# CONFIG_XENVEIL_{option.upper()} is not set" for option in off)
    return side_kernel(name, (TOP / "guest-linux/config").read_text(), *options).name


def _least(host: Host, work: Callable[[], object]) -> dict[str, int]:
    script = ";".join(f"dom0-probe cpu-time {host.run(f'xl domid {name}').strip()}" for name in DOMAINS)
    costs = []
    for _ in range(ROUNDS + 1):
        before = host.run(script).split()
        work()
        costs.append([int(new) - int(old) for old, new in zip(before, host.run(script).split(), strict=True)])
    return dict(zip(DOMAINS, min(costs[1:], key=sum), strict=True))


def count(app: Guest) -> Counts:
    return {
        "Web server": _least(app.host, functools.partial(app.host.run, REQUEST)),
        "Files": _least(app.host, functools.partial(app.run, FILE_WORK)),
    }


@functools.cache
def measure(setting: str) -> Counts:
    kernel = build_kernel(setting)
    progress(f"measuring three domains: {setting} (about 3 min)")
    with tempfile.TemporaryDirectory() as scratch:
        off = setting == CONTROL
        desktop = Desktop(Path(scratch), LAYERS if off else (), None if off else PERIOD_MS, kernel)
        with Host(Machine("intel"), desktop.files | {"/usr/bin/dom0-probe": BUILD / "probes/dom0-probe"}) as host:
            host.run(SET_UP_DOM0)
            app = desktop.client(host)
            desktop.start(app)
            if "PTI" not in app.run("cat /sys/devices/system/cpu/vulnerabilities/meltdown"):
                raise LabError("the guest runs without PTI")
            app.run(SERVE + PACK)
            return count(app)


def cost(workload: str, setting: str) -> float:
    return sum(measure(setting)[workload].values()) / sum(measure(CONTROL)[workload].values()) - 1


def main() -> None:
    control, without_nops, _ = map(measure, (CONTROL, WITHOUT_NOPS, ALL))
    print("\nInstructions in the three domains, on Bochs, an emulator.\n")
    print(f"| | {CONTROL} | {WITHOUT_NOPS} | Points in {' | in '.join(DOMAINS)} | The NOPs |\n|---|{'--:|' * 6}")
    for workload, counts in control.items():
        whole = sum(counts.values())
        shares = " | ".join(f"{100 * (without_nops[workload][name] - counts[name]) / whole:.1f}" for name in DOMAINS)
        rest, total = cost(workload, WITHOUT_NOPS), cost(workload, ALL)
        print(f"| {workload} | {whole:,} | {rest:+.1%} | {shares} | {total - rest:+.1%} |")
