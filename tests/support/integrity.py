# SPDX-License-Identifier: MIT
"""Integrity's counters, and the work that must not touch them."""

FIELDS = ("state", "constant_pages", "refused_fetches", "refused_writes", "refused_registers")
REFUSALS = FIELDS[2:]
TRACING = "cd /sys/kernel/debug/tracing\n"
BALLOON = "/sys/devices/system/xen_memory/xen_memory0/info/current_kb"


def counters(guest):
    """Returns the fields of struct xen_khide_integrity. 'xenveil status' has them too, but Python starts slowly."""
    return dict(zip(FIELDS, map(int, guest.host.run(f"dom0-probe integrity {guest.domid}").split()), strict=True))


def refusals(guest):
    found = counters(guest)
    return {name: found[name] for name in REFUSALS if found[name]}


def plug_and_unplug_a_cpu(guest):
    """The second round starts a vCPU that has run before, whose MSRs are set already."""
    for _ in range(2):
        guest.xl("vcpu-set --ignore-host", "2")
        guest.run("until echo 1 >/sys/devices/system/cpu/cpu1/online; do sleep 0.1; done 2>/dev/null")
        assert guest.run("nproc; taskset 2 /guest-probe loop fork 2 >/dev/null") == "2"
        guest.xl("vcpu-set --ignore-host", "1")
        guest.run("until [ $(nproc) = 1 ]; do sleep 0.1; done")


def balloon(guest, *sizes):
    for megabytes in sizes:
        guest.xl("mem-set", str(megabytes))
        guest.run(f"until [ $(( ($(cat {BALLOON}) + 512) / 1024 )) = {megabytes} ]; do sleep 0.1; done")


def migrate(guest):
    old = guest.domid
    guest.host.run(f"xl migrate -s '' {guest.name} 'xl migrate-receive' 2>&1", 3600)
    guest.find()
    assert guest.domid != old
