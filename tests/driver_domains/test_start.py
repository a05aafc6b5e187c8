# SPDX-License-Identifier: MIT
"""'xenveil start' says "Started" only of a guest that has come past every refusal, and otherwise gives its reason."""

import random
import struct

import pytest

from support import BUILD
from support.headers import assert_facts
from support.probing import make_disk
from support.surveying import UNPROTECTED
from xenveil.xen import console_ring, domains
from xenveil_lab import Guest
from xenveil_lab.common import tool
from xenveil_lab.initrd import add_busybox

# Modules do not move here, because QEMU would translate their code again after every move.
STILL = "adelie.period_ms=0"


@pytest.mark.xen
def test_definitions_are_xens():
    facts = {
        "offsetof(struct xencons_interface, out)": console_ring.OUT,
        "sizeof(((struct xencons_interface *)0)->out)": console_ring.OUT_SIZE,
        "offsetof(struct xencons_interface, out_prod)": console_ring.OUT_PRODUCED,
        f"(sizeof(struct xen_domctl_getdomaininfo) <= {domains.INFO_ROOM})": 1,
        "offsetof(struct xen_domctl_getdomaininfo, flags)": 4,
        "XEN_DOMINF_dying": domains.DYING,
        "XEN_DOMINF_shutdown": domains.SHUT_DOWN,
        "XEN_DOMINF_shutdownshift": domains.REASON_SHIFT,
    }
    names = "poweroff", "reboot", "crash", "watchdog"
    facts |= {f"SHUTDOWN_{name}": code for name, code in zip(names, domains.ENDINGS, strict=True)}
    assert_facts(facts, *(BUILD / f"xen/usr/include/xen/{name}.h" for name in ("domctl", "sched", "io/console")))


def test_ring_gives_the_last_whole_lines():
    for seed in range(200):
        draw, page = random.Random(seed), bytearray(4096)
        lines = [draw.randbytes(draw.randint(1, 60)).hex() for _ in range(draw.randrange(100))]
        text = "".join(f"{line}\r\n" for line in lines).encode()
        for at, byte in enumerate(text):
            page[console_ring.OUT + at % console_ring.OUT_SIZE] = byte
        struct.pack_into("<I", page, console_ring.OUT_PRODUCED, len(text))
        found = console_ring.lines_of(bytes(page))
        assert found == lines[len(lines) - len(found) :]
        assert len(found) >= min(len(lines), 15)
        assert all(console_ring.lines_of(draw.randbytes(4096)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    tool(BUILD / "bin/xenveil", "initrd", "-o", folder / "initrd")
    add_busybox(folder / "root")
    (folder / "root/etc/inittab").write_text("::sysinit:/bin/echo guest-ready\n")
    return {"/lab/initrd": folder / "initrd", "/lab/root.img": make_disk(folder / "root.img", folder / "root")}


def start(*guests, options=""):
    host = guests[0].host
    for guest in guests:
        host.put(f"/lab/{guest.name}.cfg", guest.config().encode())
    return host.attempt(f"xenveil start {options} " + " ".join(f"/lab/{guest.name}.cfg" for guest in guests))


def from_disk(host, name, args):
    disk = ["vdev=xvda,access=ro,backendtype=phy,target=/lab/root.img"]
    return Guest(host, name, args=f"{STILL} root=/dev/xvda {args}", ramdisk="/lab/initrd", disk=disk)


@pytest.mark.long
@pytest.mark.xen
class TestOnAmd:
    @pytest.fixture(scope="class")
    def host(self, boot_host, files):
        with boot_host("amd", kernels=("xenveil", "debian-6.12"), files=files) as running:
            yield running

    def test_initrd_is_waited_for(self, host):
        good, bad = from_disk(host, "good", ""), from_disk(host, "bad", "init=/absent")
        result = start(bad, good)
        assert (result.status, result.output.count("Started"), "Started good." in result.output) == (1, 1, True)
        assert "bad did not start: it has powered off: initrd: /dev/xvda has no /absent" in result.output
        good.find()
        good.wait_until_ready()
        good.destroy()

    def test_late_guest_is_left_running(self, host):
        late = from_disk(host, "late", "rootfstype=absent")
        result = start(late, options="--timeout 1")
        assert (result.status, "late is left running, but after 1 s" in result.output, late.find()) == (1, True, True)
        late.destroy()

    def test_crash_is_named_and_so_is_what_it_leaves(self, host):
        guest = Guest(host, "crash", args="rdinit=/bin/false", driver_domain=1, on_crash="preserve")
        assert "it has crashed: Kernel panic - not syncing: Attempted to kill init" in start(guest).output
        result = start(guest)
        assert (result.status, "has crashed, and is still there" in result.output) == (1, True)
        guest.destroy()

    def test_kernel_that_never_reports_is_not_waited_for(self, host):
        guest = Guest(host, "debian", "debian-6.12", "xenveil.require=kaslr", kaslr="base", memory=256)
        assert start(guest).output == "Started debian.\n"
        guest.destroy()


@pytest.mark.long
@pytest.mark.xen
def test_refusals_on_stock_xen_are_named(boot_host):
    """Stock Xen's toolstack ignores the keys, so only the guest can notice that a layer is missing."""
    with boot_host("amd", stock=True) as host:
        for layer in "kaslr", "khide", "lazarus":
            result = start(Guest(host, layer, args=f"xenveil.require={layer} {UNPROTECTED}", kaslr="base", khide=1))
            assert (result.status, "Started" in result.output) == (1, False), result.output
            assert f"it has powered off: {layer} is required but not in force: " in result.output
