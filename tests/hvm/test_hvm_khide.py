# SPDX-License-Identifier: MIT
"""KHide hides an HVM guest's code, while the driver of an emulated card moves and carries data."""

import shutil
from pathlib import Path

import pytest

from support.moving import CONNECT_CARDS, moves, new_data, transfer
from support.probing import NOP, PROBES, assert_healthy, assert_refused, audit, linked_bytes, read_function
from support.probing import PLAIN_FUNCTION as CORE_FUNCTION
from xenveil import LAYERS
from xenveil_lab import HvmGuest, Kernel, make_initrd
from xenveil_lab.common import tool

pytestmark = pytest.mark.xen

MODULE_FUNCTION = "dummy_xmit"
DRIVER_FUNCTION = "e1000_xmit_frame"
# The two network cards are wired to each other and to nothing else.
CARDS = [
    *"-netdev hubport,id=left,hubid=0 -device e1000,netdev=left,romfile=".split(),
    *"-netdev hubport,id=right,hubid=0 -device e1000,netdev=right,romfile=".split(),
]


def make_boot_disk(folder, kernel):
    """A disk with the kernel and a boot loader of its own."""
    for path in "ISOLINUX/isolinux.bin", "syslinux/modules/bios/ldlinux.c32":
        shutil.copy(Path("/usr/lib") / path, folder)
    shutil.copy(Kernel(kernel).folder / "vmlinuz", folder)
    make_initrd(folder / "initrd", files=[PROBES / "guest-probe"])
    (folder / "isolinux.cfg").write_text("default vmlinuz initrd=initrd console=hvc0 quiet\n")
    image = folder.with_suffix(".img")
    tool(
        *"xorriso -as mkisofs -quiet -isohybrid-mbr /usr/lib/ISOLINUX/isohdpfx.bin -b isolinux.bin".split(),
        *("-no-emul-boot", "-boot-load-size", "4", "-boot-info-table", "-o", image, folder),
    )
    return image


def own_disk(host, folder, kernel):
    """Gives dom0 a disk with that kernel, and returns the settings of a guest that boots from it."""
    (folder / "disk").mkdir()
    host.add({"/lab/boot.img": make_boot_disk(folder / "disk", kernel)})
    return {"boot": "c", "memory": 256, "hdtype": "ahci", "disk": ["vdev=xvda,backendtype=qdisk,target=/lab/boot.img"]}


@pytest.fixture(scope="module")
def host(boot_host):
    files = {"/lab/debian": Kernel("debian-6.1").folder / "vmlinuz"}
    with boot_host("intel", files=files, extras=Kernel().modules("e1000")) as running:
        yield running


def assert_carries_data(guest):
    checksum = new_data(guest, 32)
    assert transfer(guest, "e1000 to e1000e") == checksum
    assert_healthy(guest)


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({"kernel": "/lab/debian"}, "kernel does not support KHide", "CONFIG_XENVEIL_KHIDE=y"),
        ({"altp2mhvm": 1}, "altp2m views", "remove the altp2mhvm key"),
    ],
)
def test_refusal_names_cause_and_remedy(host, settings, cause, remedy):
    assert_refused(HvmGuest(host, "refused", khide=1, **settings), cause, remedy)


def test_control_can_be_read_and_stays_put(host):
    with HvmGuest(host, "control", args="adelie.period_ms=0", kaslr="base") as guest:
        guest.run("insmod /dummy.ko")
        assert read_function(guest) == linked_bytes(CORE_FUNCTION)
        assert read_function(guest, MODULE_FUNCTION) != NOP * 64
        assert audit(guest, "--expect khide,adelie")["failed"] == ["khide", "adelie"]


class TestWithEveryLayer:
    @pytest.fixture(scope="class")
    def guest(self, host):
        args = f"xen_emul_unplug=unnecessary xenveil.require={','.join(LAYERS)}"
        keys = {"kaslr": "function", "khide": 1, "integrity": 1}
        with HvmGuest(host, "cards", args=args, **keys, device_model_args=CARDS) as running:
            running.run("insmod /dummy.ko numdummies=0")
            yield running

    @pytest.fixture(scope="class")
    def connected(self, guest):
        """The driver takes about a minute of emulation to start its cards."""
        guest.run(f"insmod /e1000.ko{CONNECT_CARDS}")

    @pytest.mark.long
    def test_driver_moves_and_carries_data(self, guest, connected):
        before = moves(guest)["e1000"]
        assert_carries_data(guest)
        assert moves(guest)["e1000"] > before

    def test_code_reads_as_nops(self, guest):
        assert read_function(guest) == read_function(guest, MODULE_FUNCTION) == NOP * 64
        assert [layer["active"] for layer in guest.layers().values()] == [True] * len(LAYERS)
        assert audit(guest, "--expect kaslr,fgkaslr,khide,lazarus,flare,adelie,integrity")["failed"] == []

    @pytest.mark.long
    def test_save_and_restore(self, host, guest, connected):
        guest.xl("save", "cards.saved")
        host.run("xl restore cards.saved; rm cards.saved")
        guest.find()
        assert read_function(guest) == read_function(guest, DRIVER_FUNCTION) == NOP * 64
        assert_carries_data(guest)


@pytest.mark.long
def test_khide_alone_brings_a_base_and_works_beside_a_display(host):
    with HvmGuest(host, "display", args="xenveil.require=kaslr,khide", khide=1, vga="stdvga", vnc=1) as guest:
        assert read_function(guest) == NOP * 64
        assert [guest.layers()["kaslr"][key] for key in ("source", "active")] == ["builder", True]


@pytest.mark.long
@pytest.mark.parametrize("khide", [0, 1], ids=["control", "khide"])
def test_kernel_from_its_own_disk(host, tmp_path, khide):
    with HvmGuest(host, "disk", khide=khide, **own_disk(host, tmp_path, "xenveil")) as guest:
        assert read_function(guest) == (NOP * 64 if khide else linked_bytes(CORE_FUNCTION))
        assert audit(guest, "--expect kaslr,khide")["failed"] == ([] if khide else ["khide"])


@pytest.mark.long
def test_guest_from_its_own_disk_that_has_not_sealed_is_stopped(host, tmp_path, request):
    host.run("xl set-parameters khide-deadline=5")
    request.addfinalizer(lambda: host.run("xl set-parameters khide-deadline=300"))
    guest = HvmGuest(host, "unsealed", khide=1, on_crash="restart", **own_disk(host, tmp_path, "debian-6.1"))
    assert guest.create().status == 0
    guest.wait_until_gone()
    assert "did not seal its code within 5 s" in host.run("xl dmesg")
    assert not guest.find()
