# SPDX-License-Identifier: MIT
"""What a firewall domain costs beside a plain bridge, and how soon its client is back after a restart."""

import tempfile
from pathlib import Path

from support import BUILD, release_of, routed
from support.routed import SERVER, Shell
from support.subjects import full_kernel
from xenveil_lab import Guest, Host, Kernel, Machine
from xenveil_lab.common import progress

ROUNDS, MIB = 3, 8
PERIOD_MS = 40
BRIDGE = "brctl addbr xenbr0; ip link set xenbr0 address 02:00:00:00:00:01"
DOMAINS = {
    "bridge": "net --name bridge --vif bridge=xenbr0 --memory 128",
    "net": "net --dhcp --vif bridge=xenbr0 --memory 128",
    "firewall": "firewall",
}
RULES = """out ip daddr 192.168.0.0/16 drop
out icmp type echo-request accept
out udp dport 53 accept
out tcp dport { 80, 443 } accept
out drop
"""


def _set_up(host: Host) -> None:
    host.run(f"modprobe -a bridge xen-netback; {BRIDGE}")
    routed.serve_outside(host, "xenbr0")


def _instructions_per_byte(guest: Guest, server: str) -> float:
    script, costs = f"dom0-probe cpu-time $(xl domid {server})", []
    for _ in range(ROUNDS):
        before = int(guest.host.run(script))
        guest.run(f"wget -q -O /dev/null http://{SERVER}/large")
        costs.append(int(guest.host.run(script)) - before)
    return min(costs) / (MIB << 20)


def _seconds_without_network(guest: Guest, victim: str) -> float:
    """The client keeps the time itself, as the emulator's clock races ahead between two commands."""
    clock, probe = "cut -d ' ' -f 1 /proc/uptime", f"timeout 1 wget -q -O /dev/null http://{SERVER}/small"
    guest.run(
        f"rm -f /gap; (while now=$({clock}) && {probe}; do sleep 0.5; done; echo $now\n"
        f"until {probe}; do sleep 0.5; done; {clock}; touch /gap) >/times 2>/dev/null &"
    )
    guest.host.run(f"xl destroy {victim}; xl create -q all/{victim}.cfg", 1800)
    lost, back = map(float, guest.run("until [ -e /gap ]; do sleep 1; done; cat /times", 1800).split())
    return back - lost


def _on_bochs(scratch: Path) -> None:
    initrd = routed.client_initrd(scratch)
    files = Kernel().files(scratch) | {
        f"/lab/{initrd.name}": initrd,
        "/usr/bin/dom0-probe": BUILD / "probes/dom0-probe",
    }
    with Host(Machine("intel"), files) as host:
        _set_up(host)
        host.run(f"head -c {MIB}m /dev/urandom >www/large; echo >www/small")
        for options in DOMAINS.values():
            host.run(f"xenveil driver-domain {options} -o all --period {PERIOD_MS}", 1800)
        host.put("/etc/xenveil/firewall/filtered.rules", RULES.encode())
        bridged, filtered = routed.client(host, "bridged", "bridge"), routed.client(host, "filtered")
        host.run("xenveil start all", 3600, "starting five domains")
        for guest in bridged, filtered:
            routed.go_online(guest)
            routed.wait_until_it_fetches(guest)
        plain, cost = _instructions_per_byte(bridged, "bridge"), _instructions_per_byte(filtered, "firewall")
        host.run("xl destroy bridged; xl destroy bridge")
        gaps = {victim: _seconds_without_network(filtered, victim) for victim in ("net", "firewall")}
    print(f"\nOn Bochs, an emulator, with every layer. Instructions in the domain for each byte of {MIB} MiB by HTTP:")
    print(f"a plain bridge {plain:.2f}, a firewall with five rules {cost:.2f} ({cost / plain - 1:+.1%}).")
    for victim, seconds in gaps.items():
        print(f"With 'xl destroy' and 'xl create' of {victim}, the client had no network for {seconds:.1f} emulated s.")


def _idle_memory() -> None:
    release = release_of(full_kernel())
    files = {
        "/lab/full": full_kernel() / "vmlinuz",
        f"/usr/lib/modules/{release}": full_kernel() / "lib/modules" / release,
    }
    with Host(Machine("amd"), files) as host:
        _set_up(host)
        for kernel, path in ("small", "vmlinuz"), ("full", "full"):
            options = f"--name {kernel} --kernel {path} --vif bridge=xenbr0 --period {routed.PERIOD_MS}"
            host.run(f"xenveil driver-domain firewall -o all {options}; xenveil start all/{kernel}.cfg; sleep 10", 1800)
            size = int(host.run(f"xenstore-read /local/domain/$(xl domid {kernel})/memory/target")) >> 10
            free = int(Shell(host, kernel).run("awk '/MemAvailable/ { print $2 }' /proc/meminfo")) >> 10
            print(f"An idle firewall on the {kernel} kernel has {size} MiB, of which {free} are available.")


def main() -> None:
    progress("measuring the firewall (about 10 min)")
    with tempfile.TemporaryDirectory() as scratch:
        _on_bochs(Path(scratch))
    _idle_memory()
