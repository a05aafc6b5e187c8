# SPDX-License-Identifier: MIT
"""xenveil.require= is the only guard on a host that has fallen back to stock Xen."""

import subprocess

import pytest

from support import BUILD
from support.probing import STOCK_TEXT, address_of, audit
from support.surveying import UNPROTECTED
from xenveil_lab import Guest, make_initrd
from xenveil_lab.common import EMULATED_QEMU


@pytest.mark.xen
class TestOnStockXen:
    @pytest.fixture(scope="class")
    def host(self, boot_host):
        with boot_host("amd", stock=True) as running:
            yield running

    def test_keys_alone_are_ignored(self, host):
        with Guest(host, "silent", kaslr="base", khide=1) as guest:
            assert address_of(guest, "_stext") == STOCK_TEXT
            assert not any(layer["active"] for layer in guest.layers().values() if layer["source"] != "guest")
            assert "not xenveil's Xen" in host.run("xenveil status")

    def test_status_and_audit_count_every_required_layer(self, host):
        """The guest stays paused, so it stands for a kernel that ignores xenveil.require=."""
        required = ["kaslr", "fgkaslr", "diversity", "khide"]
        guest = Guest(host, "deaf", args=f"xenveil.require={','.join(required)}")
        assert guest.create("-p").status == 0
        layers, report = guest.layers(), audit(guest)
        guest.destroy()
        assert [name for name, layer in layers.items() if layer["requested"] and not layer["active"]] == required
        assert report["failed"] == required

    @pytest.mark.parametrize(
        ("layer", "remedy"),
        [
            pytest.param("kaslr", 'kaslr = "base"', marks=pytest.mark.long),
            pytest.param("fgkaslr", 'kaslr = "function"', marks=pytest.mark.long),
            ("khide", "khide = 1"),
            pytest.param("lazarus", "no lazarus=off", marks=pytest.mark.long),
            pytest.param("flare", "no flare=off", marks=pytest.mark.long),
            pytest.param("khdie", "no such layer", marks=pytest.mark.long),
        ],
    )
    def test_guest_powers_off_before_init(self, host, layer, remedy):
        cmdline = f"console=hvc0 xenveil.require={layer} {UNPROTECTED}"
        guest = Guest(host, layer, cmdline=cmdline, kaslr="base", khide=1, on_crash="restart")
        assert guest.create().status == 0
        guest.wait_until_gone()
        console = guest.console()
        assert f"{layer} is required but not in force" in console
        assert remedy in console
        assert "Run /init" not in console
        assert not guest.find()


@pytest.mark.qemu
@pytest.mark.parametrize(("args", "boots"), [("xenveil.require=kaslr", True), ("nokaslr xenveil.require=kaslr", False)])
def test_kernel_is_an_ordinary_bzimage(tmp_path, args, boots):
    command = [
        *f"{EMULATED_QEMU} -m 256 -nographic -no-reboot -nic none -monitor none".split(),
        *("-kernel", BUILD / "guest/vmlinuz", "-initrd", make_initrd(tmp_path / "initrd")),
        *("-append", f"console=ttyS0 panic=-1 rdinit=/bin/poweroff {args} -- -f"),
    ]
    console = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300).stdout
    assert (b"Run /bin/poweroff as init process" in console) == boots
    assert (b"kaslr is required but not in force" in console) != boots
