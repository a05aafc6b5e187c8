# SPDX-License-Identifier: MIT
"""With kernel=, an HVM guest gets a new layout at every start, and QEMU sees nothing of it."""

import json

import pytest

from support import tiny_kernels
from support.probing import STOCK_TEXT, address_of, assert_healthy, assert_refused, audit, linked_address, run_workload
from xenveil_lab import HvmGuest

pytestmark = pytest.mark.xen

FUNCTIONS = ("vfs_read", "vfs_write", "commit_creds", "tcp_sendmsg", "do_exit", "kfree", "ip_rcv", "do_sys_open")
REQUIRE = "xenveil.require=kaslr,fgkaslr,diversity,lazarus,flare,adelie"
QEMU_ARGUMENTS = "tr '\\0' ' ' </proc/$(xenstore-read /local/domain/{}/image/device-model-pid)/cmdline"


@pytest.fixture(scope="module")
def host(boot_host, tmp_path_factory):
    # They are as large in memory as a real kernel, but take no time to unpack.
    tiny = tiny_kernels.write(tmp_path_factory.mktemp("tiny"), bss_size=26 << 20)
    with boot_host("amd", kernels=("xenveil", "debian-6.1"), files={"/lab/tiny": tiny}) as running:
        yield running


def order_of(guest):
    return sorted(FUNCTIONS, key=guest.symbols(*FUNCTIONS).get)


def linked_order():
    return sorted(FUNCTIONS, key=linked_address)


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({"boot": "c"}, "own disk", "kernel="),
        ({"bios": "ovmf"}, "without a BIOS", "remove bios="),
        ({"firmware": "uefi"}, "without a BIOS", "remove firmware="),
        ({"args": "xenveil.require=khide"}, "does not give it", "khide = 1"),
        ({"args": "nokaslr"}, '"nokaslr"', "remove that word"),
        ({"memory": 19}, "no room", "raise memory="),
        ({"memory": 40, "kernel": "/lab/xenveil"}, "no room", "raise memory="),
        ({"kernel": "/lab/none"}, "kernel cannot be read", "check kernel="),
        ({"ramdisk": "/lab/none"}, "ramdisk cannot be read", "check ramdisk="),
        ({"kernel": "/lab/tiny/truncated"}, "truncated", "copy or install it again"),
        ({"kernel": "/lab/tiny/distribution"}, "no shuffle plan", 'use "base"'),
        ({"khide": 1}, "AMD", "kaslr still works"),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_refusal_names_cause_and_remedy_and_check_foretells_it(host, settings, cause, remedy):
    settings = {"kaslr": "function", "kernel": "/lab/tiny/ours", **settings}
    assert_refused(HvmGuest(host, "refused", **settings), cause, remedy)
    checked = host.attempt("xenveil check refused.cfg")
    assert (checked.status, "Traceback" in checked.output) == (1, False), checked.output


def test_without_a_key_the_kernel_still_has_to_give_what_is_required(host):
    assert_refused(HvmGuest(host, "refused", "debian-6.1", "xenveil.require=kaslr,flare"), '"flare", but the kernel')


@pytest.mark.long
def test_without_a_key_qemu_boots_the_linked_order(host):
    with HvmGuest(host, "control", args="xenveil.require=kaslr") as guest:
        assert audit(guest)["failed"] == []
        assert order_of(guest) == linked_order()
        assert "-kernel /lab/xenveil" in host.run(QEMU_ARGUMENTS.format(guest.domid))
        assert audit(guest, "--expect fgkaslr")["failed"] == ["fgkaslr"]


class TestShuffledGuest:
    @pytest.fixture(scope="class")
    def guest(self, host):
        # On this emulator, an HVM guest's Linux now and then finds the sizes of XSAVE inconsistent, and warns.
        with HvmGuest(host, "shuffled", args=f"{REQUIRE} reboot=bios noxsave", kaslr="function") as running:
            yield running

    def test_it_is_a_whole_pc(self, guest):
        facts = "cd /sys; cat hypervisor/guest_type class/dmi/id/product_name; cat bus/pci/devices/*/vendor"
        kind, product, *vendors = guest.run(facts).splitlines()
        assert (kind, product, set(vendors)) == ("HVM", "HVM domU", {"0x8086", "0x5853"})
        assert "DSDT" in guest.run("ls /sys/firmware/acpi/tables")
        run_workload(guest, 2)
        assert_healthy(guest)

    @pytest.mark.long
    def test_commands_know_its_layout(self, host, guest):
        assert [name for name, layer in guest.layers().items() if not layer["active"]] == ["khide", "integrity"]
        assert audit(guest, "--expect kaslr,fgkaslr,lazarus,flare")["failed"] == []
        host.run("xenveil check shuffled.cfg")
        log = f"{address_of(guest, 'vfs_read') + 5:x}"
        assert "(vfs_read+0x5/" in host.run(f"echo {log} | xenveil symbolize shuffled")

    def test_layout_is_only_in_a_root_only_record(self, host, guest):
        text, record = address_of(guest, "_stext"), json.loads(host.run("cat /var/lib/xen/*.xenveil-layout"))
        assert record["virtual_offset"] == text - STOCK_TEXT
        assert int(guest.run("grep 'Kernel code' /proc/iomem").split("-")[0], 16) == record["physical_address"]
        arguments = host.run(QEMU_ARGUMENTS.format(guest.domid))
        assert "xenfv" in arguments
        assert not any(word in arguments for word in ("-kernel", "-initrd", "-append", "xenveil"))
        public = host.run("xl list -l; xenstore-ls; xl dmesg; cat /var/log/xen/*.log") + guest.run("dmesg")
        private = host.run("cat /var/lib/xen/*.xenveil-layout") + guest.run("grep -m 1 -w _stext /proc/kallsyms")
        for secret in f"{text:x}", f" {text - STOCK_TEXT}", record["seed"]:
            assert (secret in private, secret in public) == (True, False)
        assert host.run("stat -c %a:%u /var/lib/xen/*.xenveil-layout") == "600:0\n"

    @pytest.mark.long
    def test_layout_survives_save_and_restore(self, host, guest):
        before = guest.symbols(*FUNCTIONS), guest.layers()["fgkaslr"]
        guest.xl("save", "shuffled.saved")
        host.run("xl restore shuffled.saved; rm shuffled.saved")
        guest.find()
        assert (guest.symbols(*FUNCTIONS), guest.layers()["fgkaslr"]) == before

    def test_every_boot_has_a_new_order(self, guest):
        """reboot=bios enters the firmware again, which must not start the old kernel."""
        first = order_of(guest)
        guest.run("(sleep 0.5; reboot -f) &")
        guest.wait_for_next_boot()
        assert linked_order() != first != order_of(guest) != linked_order()


@pytest.mark.long
class TestWithBaseAlone:
    @pytest.fixture
    def guest(self, host):
        with HvmGuest(host, "reset", kaslr="base", maxmem=224, on_reboot="soft-reset") as running:
            yield running

    def test_control_keeps_the_linked_order(self, guest):
        assert order_of(guest) == linked_order()
        assert audit(guest, "--expect kaslr,fgkaslr")["failed"] == ["fgkaslr"]

    def test_soft_reset_is_refused_and_leaves_no_domain(self, host, guest):
        guest.xl("reboot")
        guest.wait_until_gone()
        assert 'set on_soft_reset = "restart"' in host.run("cat /var/log/xen/xl-reset.log")
        assert not guest.find()


@pytest.mark.long
def test_debians_kernel_gets_a_base_beside_a_display(host):
    with HvmGuest(host, "debian", "debian-6.1", kaslr="base", memory=256, vga="stdvga", vnc=1) as guest:
        record = json.loads(host.run("cat /var/lib/xen/*.xenveil-layout"))
        assert address_of(guest, "_stext") == STOCK_TEXT + record["virtual_offset"] != STOCK_TEXT
        assert audit(guest)["failed"] == []


@pytest.mark.long
def test_kernel_runs_above_the_pci_hole(host):
    """The PCI hole leaves 256 MiB of RAM below it, and memmap= reserves so much of that that the kernel cannot fit."""
    args = "memmap=224M$32M swiotlb=noforce"
    with HvmGuest(host, "high", args=args, kaslr="function", memory=400, mmio_hole=3840) as guest:
        assert int(guest.run("grep 'Kernel code' /proc/iomem").split("-")[0], 16) >= 1 << 32


@pytest.mark.long
def test_without_acpi_the_mp_table_names_the_cpus(host):
    with HvmGuest(host, "legacy", kaslr="base", acpi=0, vcpus=2) as guest:
        assert guest.run("nproc") == "2"
