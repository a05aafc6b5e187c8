# SPDX-License-Identifier: MIT
"""How status and metrics grow with the number of guests, and what the watcher uses while nothing happens."""

import statistics

from xenveil_lab import Host, Machine

FEW, MANY, RUNS = 5, 50, 3
IDLE_SECONDS = 120
CONFIG = "type = 'pvh'\nmemory = 128\nkernel = '/lab/vmlinuz'\nkaslr = 'base'\n"


def _seconds(host: Host, command: str) -> float:
    script = f"cut -d ' ' -f 1 /proc/uptime; xenveil {command} >/dev/null; cut -d ' ' -f 1 /proc/uptime"
    runs = (list(map(float, host.run(script).split())) for _ in range(RUNS))
    return statistics.median(end - start for start, end in runs)


def _watcher_ms(host: Host) -> int:
    fields = host.run("cat /proc/$(cat watcher.pid)/stat").split()
    return (int(fields[13]) + int(fields[14])) * 10


def main() -> None:
    taken: dict[int, dict[str, float]] = {}
    with Host(Machine("amd", memory=8192)) as host:
        for number in range(1, MANY + 1):
            host.put("guest.cfg", f"name = 'guest{number}'\n{CONFIG}".encode())
            host.run("xl create -q -p -e guest.cfg")
            if number in (FEW, MANY):
                taken[number] = {command: _seconds(host, command) for command in ("status", "metrics")}
        host.run("setsid xenveil watch >watch.log 2>&1 </dev/null & echo $! >watcher.pid")
        host.run("until grep -q watching watch.log; do sleep 1; done; sleep 2")
        before = _watcher_ms(host)
        host.run(f"sleep {IDLE_SECONDS}")
        after = _watcher_ms(host)

    print(f"\nWhole hosts, in seconds on the emulated amd host with paused guests, median of {RUNS}")
    print(f"{'':10}{FEW:>8}{MANY:>8}{'ratio':>8}")
    for command, few in taken[FEW].items():
        print(f"{command:10}{few:8.2f}{taken[MANY][command]:8.2f}{taken[MANY][command] / few:8.1f}")
    print(f"The watcher of {MANY} guests used {after - before} ms of CPU in {IDLE_SECONDS} s without an event.")
