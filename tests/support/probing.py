# SPDX-License-Identifier: MIT
"""What the tests ask of guests, through tests/probes/."""

import errno
import io
import json
import shutil
import subprocess
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile

from support import BUILD
from xenveil.xen.hypervisor import STATUS_FIELDS
from xenveil_lab import Guest, PlainGuest
from xenveil_lab.initrd import GUEST_AGENT, add_busybox

PROBES = BUILD / "probes"
SELFTESTS = sorted(BUILD.glob("selftests/[!.]*"))
PAGE = 4096
NOP = b"\x90"
STOCK_TEXT = 0xFFFFFFFF81000000
# A leaf function without any patch site, longer than a probe's 64 bytes.
PLAIN_FUNCTION = "__siphash_unaligned"
# These options give an intel host two CPUs. They also turn on executable superpages, which Xen leaves off by default on
# the CPU that Bochs models.
TWO_CPUS = {"cpus": 2, "xen_args": ["ept=exec-sp"]}
# These functions are in the probe module, which stays loaded, so their addresses can be cached too.
PROBE_FUNCTIONS = ("probe_fuzz",)
# Many tests ask for these symbols, so they are looked up together: a pass over kallsyms takes seconds, for one name or
# for all.
USUAL_SYMBOLS = (
    *("_stext", "_etext", "page_offset_base", "vmalloc_base", "vmemmap_base"),
    *(PLAIN_FUNCTION, "copy_from_kernel_nofault", "khide_canary", "vfs_write", *PROBE_FUNCTIONS),
)


class Probes:
    """A mixin for guests of our kernel, which loads the probe module and runs its probes."""

    domid = 0

    def wait_until_ready(self):
        super().wait_until_ready()
        self.run(f"insmod /probe.ko domid={self.domid}")

    def symbols(self, *names):
        if not self._core_symbols:
            found = super().symbols(*names, *USUAL_SYMBOLS)
            self._core_symbols |= {name: found[name] for name in PROBE_FUNCTIONS if name in found}
            return {name: found[name] for name in names if name in found}
        return super().symbols(*names)

    def probe(self, name, argument=0):
        """The probe's bytes, or the name of its errno."""
        answer = self.run(f"exec 3<>/sys/kernel/debug/probe/run; echo {name} {argument:x} >&3; cat <&3")
        return errno.errorcode[int(answer.split()[1])] if answer.startswith("error") else bytes.fromhex(answer)


class Probed(Probes, Guest):
    def gfn(self, address):
        return int.from_bytes(self.probe("gfn", address), "little")

    def counters(self):
        """Returns the fields of struct xen_khide_status. 'xenveil status' has them too, but Python starts slowly."""
        values = self.host.run(f"dom0-probe counters {self.domid}").split()
        return dict(zip(STATUS_FIELDS, map(int, values), strict=True))


class PlainProbed(Probes, PlainGuest):
    pass


@dataclass(frozen=True)
class Layout:
    text: int
    physical: int
    direct_map: int
    vmalloc: int
    vmemmap: int
    module: int | None


def layout_of(guest):
    names = ("page_offset_base", "vmalloc_base", "vmemmap_base")
    symbols = guest.symbols("_stext", *names)
    values = guest.run("".join(f"/guest-probe read {symbols[name]:x} 8; echo\n" for name in names)).split()
    physical, *modules = guest.run("grep 'Kernel code' /proc/iomem; cut -d ' ' -f 6 /proc/modules").splitlines()
    return Layout(
        symbols["_stext"],
        int(physical.split("-")[0], 16),
        *(int.from_bytes(bytes.fromhex(value), "little") for value in values),
        int(modules[0], 16) if modules else None,
    )


def address_of(guest, name):
    return guest.symbols(name)[name]


def read_kernel(guest, address, size=64):
    return bytes.fromhex(guest.run(f"/guest-probe read {address:x} {size:x}"))


def read_function(guest, name=PLAIN_FUNCTION):
    return read_kernel(guest, address_of(guest, name))


def scan_text(guest, bytes_per_page):
    """Reads the core text through /proc/kcore: (pages, bytes that are not NOPs, pages that have some)."""
    text = guest.symbols("_stext", "_etext")
    answer = guest.run(f"/guest-probe scan {text['_stext']:x} {text['_etext']:x} {bytes_per_page:x}", 3600)
    total, other, pages = map(int, answer.split())
    assert total == -(-(text["_etext"] - text["_stext"]) // PAGE) * bytes_per_page
    return total // bytes_per_page, other, pages


def run_workload(guest, rounds=10):
    """Runs the fork, file and socket loops, which fail if any data comes back wrong."""
    guest.run(f"for loop in fork file socket; do /guest-probe loop $loop {rounds}; done")


def complaints(guest):
    """Returns the first line of each warning and oops in the kernel's log."""
    # Bochs's CPUID contradicts itself on the number of cores, which Linux warns of on stock Xen too.
    # Under Xen, QEMU's CPUID now and then gives a wrong size for XSAVE, and Linux warns and does without XSAVE.
    emulators = "topology_common.c| fpu__init_system_xstate"
    return guest.attempt(f"dmesg | grep -E 'WARNING: CPU|BUG:|Oops|rcu: INFO|UBSAN:' | grep -vE '{emulators}'").output


def assert_healthy(guest):
    found = complaints(guest)
    assert not found, found


def audit(guest, options=""):
    result = guest.host.attempt(f"xenveil audit --json {options} {guest.name} 2>/tmp/audit.err || cat /tmp/audit.err")
    report, end = json.JSONDecoder().raw_decode(result.output) if result.output[:1] == "{" else (None, 0)
    assert report, result.output
    assert bool(report["failed"]) == bool(result.output[end:].strip())
    return report


def run_selftests(guest):
    """Returns each selftest's exit status. Some fail on any emulated machine, so compare with a control."""
    names = [path.name for path in SELFTESTS]
    statuses = guest.run(
        "".join(f"timeout -s KILL 60 /{name} >/dev/null 2>&1 && echo 0 || echo $?\n" for name in names)
    )
    return dict(zip(names, map(int, filter(str.isdecimal, statuses.splitlines())), strict=True))


def linked_address(name):
    return next(int(line.split()[0], 16) for line in (BUILD / "guest/System.map").open() if line.split()[2] == name)


def linked_bytes(name, size=64):
    """The start of a function in our vmlinux."""
    address = linked_address(name)
    text = ELFFile(io.BytesIO((BUILD / "guest/vmlinux").read_bytes())).get_section_by_name(".text.shuffled")
    return text.data()[address - text["sh_addr"] :][:size]


def free_pages(host):
    """How many pages Xen has free once all guests are gone, and it has finished freeing them."""
    host.destroy_guests()
    host.run("sleep 2")
    # Xen keeps a dead guest's log of events until dom0 takes it.
    take = "from xenveil.xen.hypervisor import Hypervisor; list(iter(Hypervisor().take_event, None))"
    host.run(f"PYTHONPATH=$(which xenveil) python3 -c '{take}'")
    return int(host.run("dom0-probe free-pages 0"))


def make_disk(image, folder, size="16M"):
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", "-d", folder, image, size], check=True)
    return image


def assert_refused(guest, *words, result=None):
    """Checks that xl fails, says all these words in one line, and leaves nothing behind."""
    result = result or guest.create()
    assert result.status != 0
    assert any(all(word in line for word in words) for line in result.output.splitlines()), result.output
    assert guest.host.run("xl list | tail -n +3; ls /var/lib/xen | grep -v '^userdata-.\\.0\\.' || true") == ""


def make_agent_root(folder):
    """Returns a disk with busybox, whose init runs the lab's agent. Linux runs its poweroff when dom0 asks for that."""
    add_busybox(root := folder / "root")
    shutil.copy(BUILD / GUEST_AGENT, root)
    init = "mount -t proc proc /proc\nmount -t sysfs sysfs /sys\nexec /guest-agent"
    for name, text in {"init": init, "poweroff": "exec busybox poweroff -f"}.items():
        (root / "usr/bin" / name).unlink()
        (root / "usr/bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (root / "usr/bin" / name).chmod(0o755)
    return make_disk(folder / "root.img", root)
