# SPDX-License-Identifier: MIT
"""A Debian dom0 with the packages boots through its own GRUB menu: twice into our Xen, and then into Debian's."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from debian_dom0 import INSTALL, MIB, Chroot
from support import BUILD
from support.debian_root import root_archive
from xenveil_lab import make_initrd
from xenveil_lab.common import EMULATED_QEMU, tool
from xenveil_lab.initrd import add_busybox

pytestmark = [pytest.mark.xen, pytest.mark.long]

# This is the lab's amd machine, with the same CPU features turned off to avoid QEMU's bugs. Its clock counts
# instructions, so that systemd's timeouts do not depend on how fast the emulator runs.
QEMU = (
    f"{EMULATED_QEMU} -accel tcg,thread=single -cpu EPYC,-rdtscp,-monitor,-xsavec -m 2560 -display none "
    "-monitor none -nic none -no-reboot -icount shift=0 -drive file=disk.img,format=raw,cache=unsafe"
)
GRUB_SETTINGS = """
GRUB_TIMEOUT=1
GRUB_TERMINAL=console
GRUB_CMDLINE_XEN="console=com1 com1=115200 dom0_mem=1G,max:1G bootscrub=0 spec-ctrl=no,eager-fpu xpti=0 smap=hvm"
GRUB_CMDLINE_LINUX="console=hvc0 mitigations=off"
"""
APP_INITTAB = "::sysinit:/bin/sh -c 'dmesg | grep bounce.buffer; ip link show eth0; echo app-is-up'\n"
XML = """<domain type='xen' xmlns:xen='http://libvirt.org/schemas/domain/xen/1.0'>
    <name>{name}</name><memory unit='MiB'>256</memory>
    <os><type>{type}</type><kernel>/root/vmlinuz</kernel><initrd>/root/initrd</initrd>
    <cmdline>console=hvc0 quiet {args}</cmdline></os>{settings}</domain>"""
KASLR = "<xen:commandline><xen:arg value='xenveil.kaslr={}'/></xen:commandline>"
FILES = {
    "etc/systemd/system/steps.service": "[Unit]\nAfter=xen.service xenveil-domains.service\n"
    "[Service]\nExecStart=/root/dom0-steps\n[Install]\nWantedBy=multi-user.target\n",
    "root/plain.cfg": 'name = "plain"; type = "pvh"; memory = 256; kernel = "/vmlinuz"; ramdisk = "/root/initrd"\n'
    'cmdline = "console=hvc0 quiet"\n',
    **{
        f"root/{name}.xml": XML.format(name=name, type=kind, args=args, settings=settings)
        for name, kind, args, settings in (
            ("virt", "xenpvh", "xenveil.require=kaslr,fgkaslr", KASLR.format("function")),
            ("bare", "xenpvh", "", ""),
            ("off", "xenpvh", "", KASLR.format("off")),
            ("legacy-1", "linux", "", ""),
        )
    },
}


def pack_guest(folder, target):
    """Packs a root for xen-tools, which gives up unless Debian's kernel seems installed there or can be fetched."""
    folder.mkdir()
    tool("tar", "--no-same-owner", "-C", folder, "-xf", root_archive("debian"))
    shutil.copy(BUILD / "lab/debian-6.1/vmlinuz", folder / "boot/vmlinuz-6.1")
    (folder / "boot/initrd.img-6.1").touch()
    with (folder / "var/lib/dpkg/status").open("a") as status:
        status.write("Package: linux-image-amd64\nStatus: install ok installed\nArchitecture: amd64\nVersion: 6.1\n\n")
    tool("tar", "--owner=0", "--group=0", "-C", folder, "-cf", target, ".")
    shutil.rmtree(folder)


def prepare(dom0):
    for name, text in FILES.items():
        (dom0.root / name).write_text(text)
    for path in Path(__file__).with_name("dom0-steps"), BUILD / "guest/vmlinuz":
        shutil.copy(path, dom0.root / "root")
    pack_guest(dom0.root / "guest", dom0.root / "root/guest.tar")
    dom0.run(f"{INSTALL}; systemctl enable steps")
    make_initrd(dom0.root / "root/initrd")
    add_busybox(dom0.root / "root/app")
    (dom0.root / "root/app/etc/inittab").write_text(APP_INITTAB)
    # libvirtd exits unless the user of its QEMU driver exists.
    dom0.run("echo libvirt-qemu:x:900:900::/:/bin/false >>/etc/passwd; echo libvirt-qemu:x:900: >>/etc/group")
    # libvirtd also exits unless one of its CPU models fits the host. They all need VME, which QEMU does not emulate.
    dom0.run("sed -i /vme/d /usr/share/libvirt/cpu_map/x86_486.xml")


@pytest.fixture(scope="module")
def step(debs, tmp_path_factory):
    """step(NAME) is the output of that step, which must have ended with the given status."""
    folder = tmp_path_factory.mktemp("machine")
    dom0 = Chroot(tmp_path_factory.mktemp("dom0"), debs, GRUB_SETTINGS)
    prepare(dom0)
    dom0.write_disk(folder / "disk.img")
    for boot in "first", "second", "third":
        subprocess.run([*QEMU.split(), "-serial", f"file:{boot}.log"], cwd=folder, check=True, timeout=3600)

    def result(name, status=0):
        output = tool("debugfs", "-R", f"cat /results/{name}", f"disk.img?offset={MIB}", cwd=folder)
        text, _, ending = output.decode(errors="replace").rpartition("\nstatus ")
        assert ending == f"{status}\n", f"{text}\nThe consoles are in {folder}."
        return text

    return result


def test_default_entry_is_our_xen_with_debians_kernel(step):
    release, _, info = step("ours").partition("\n")
    assert release.endswith("-amd64")
    assert "-xenveil" in info
    assert "altp2m=1" in info
    assert {warning["name"] for warning in json.loads(step("doctor"))["warnings"]} <= {"security_updates"}


def test_guest_from_xen_tools_boots_and_passes_the_audit(step):
    step("create")
    step("work")
    assert "lazarus" in step("audit")


def test_guests_and_their_driver_domains_come_back_after_a_reboot(step):
    assert "Started app." in step("driver-domains")
    assert re.search("bounce buffer: enabled.*eth0", step("app"), re.S)
    domains = {domain["name"]: domain for domain in json.loads(step("back"))["domains"]}
    assert domains.keys() == {"app", "net", "storage", "work"}
    for domain in domains.values():
        off = [name for name, layer in domain["layers"].items() if not layer["active"]]
        assert off == ["khide", "flare", "integrity"]
        assert {device["state"] for device in domain["devices"]} <= {"connected"}
    assert [device["backend"]["name"] for device in domains["app"]["devices"]] == ["net", "storage"]
    stopped = re.findall(r"^Stopped (\w+)\.$", step("stopped"), re.M)
    assert (set(stopped[:2]), set(stopped[2:])) == ({"app", "work"}, {"net", "storage"})


def test_packaged_service_reconnects_a_client_and_the_packages_have_what_images_need(step):
    assert "Reconnected vif0 of app to net." in step("reconnect")
    assert step("other-kinds").count("Wrote ") == 2


def test_unmodified_libvirt_starts_a_protected_guest(step):
    assert "fgkaslr    on" in step("libvirt")
    assert "libvirtd holds" not in step("libvirt")
    assert "libvirtd holds an earlier libxl" in step("stale")


def test_policy_binds_libvirt_and_the_packaged_watcher_reports_its_refusals(step):
    assert "kaslr      on" in step("policy-default")
    step("policy-exempt")
    step("policy-minimum", 1)
    step("policy-broken", 1)
    for name, words in ("off", ":2: this host requires kaslr"), ("legacy-1", ':4: there is no key "khdie"'):
        assert re.search(f"^{name}: it was refused .*policy.conf{words}", step("refusals"), re.M)
        assert re.search(f"libxl: .*policy.conf{words}", step("refusals"))


def test_stock_entry_runs_plain_guests_and_no_protected_one(step):
    assert "xenveil" not in step("stock")
    assert "the running Xen is not xenveil's" in step("refused", 6)
    step("plain")
    assert re.findall(r"^(\S+) +\d+ +\d+ +\d+ ", step("none"), re.M) == ["Domain-0"]
    assert "the running Xen is not xenveil's" in step("none")


def test_purge_leaves_stock_xen_on_which_a_protected_guest_stops(step):
    step("purge")
    step("plain-after-purge")
    assert "kaslr is required but not in force" in step("work-after-purge")
