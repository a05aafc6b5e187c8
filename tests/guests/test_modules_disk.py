# SPDX-License-Identifier: MIT
"""A protected guest gets its modules from dom0, keeps them over a restore, and takes the newest build at a reboot."""

import shutil
import subprocess

import pytest

from support import BUILD, TOP, release_of
from support.probing import PROBES, assert_healthy, assert_refused, make_disk
from support.save_files import write_at
from support.subjects import full_kernel
from xenveil.xen.releases import KERNELS, NEWEST
from xenveil_lab import Guest, Kernel, make_initrd
from xenveil_lab.initrd import GUEST_AGENT, add_busybox

pytestmark = pytest.mark.xen

MIB = 1 << 20
INIT = "#!/bin/sh\nmount -t proc proc /proc\nmount -t sysfs sysfs /sys\nexec /guest-agent\n"
# QEMU has to translate a module's code again after every move.
SLOWLY = "adelie.period_ms=1000"
# The last byte of the disk is padding, and tells the two builds of these tests apart.
WHICH_BUILD = "dd if=/dev/xvdz bs=512 skip=$(($(cat /sys/block/xvdz/size) - 1)) iflag=direct 2>/dev/null | tr -d '\\0'"
PASSPHRASE = "open sesame"
UUID = "78766c62-0000-4000-8000-000000000004"


@pytest.fixture(scope="module")
def release():
    return release_of()


@pytest.fixture(scope="module")
def boot_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boot")
    subprocess.run([TOP / "scripts/build-boot-files", BUILD / "guest", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def root_image(tmp_path_factory):
    root = tmp_path_factory.mktemp("disk") / "root"
    add_busybox(root)
    for program in BUILD / GUEST_AGENT, PROBES / "guest-probe":
        shutil.copy(program, root)
    (root / "usr/bin/init").unlink()
    (root / "usr/bin/init").write_text(INIT)
    (root / "usr/bin/init").chmod(0o755)
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\nuser:x:1000:1000::/:/bin/sh\n")
    (root / "lib/modules/6.1.0-1-amd64").mkdir(parents=True)
    image = make_disk(root.with_name("root.img"), root)
    subprocess.run(["/sbin/tune2fs", "-U", UUID, image], check=True)
    return image


@pytest.fixture(scope="module")
def shared_host(boot_host, boot_files, root_image, release):
    with boot_host("amd", files={"/lab/root.img": root_image, f"{KERNELS}/{release}": boot_files}) as running:
        running.run(f"ln -sfn {release} {NEWEST}")
        yield running
        running.run(f"ln -sfn lab {NEWEST}")


@pytest.fixture
def host(shared_host, release):
    shared_host.run(f"ln -sfn {release} {NEWEST}; cp root.img work.img")
    yield shared_host
    shared_host.destroy_guests()


class Protected(Guest):
    """A guest whose config is what 'xenveil protect' makes of one that boots with pygrub."""

    def __init__(self, host, disks="['/lab/work.img,raw,xvda,rw']", root="/dev/xvda", memory=160, args=""):
        super().__init__(host, "work")
        host.put("old.cfg", f"name = 'work'\nmemory = {memory}\nbootloader = 'pygrub'\ndisk = {disks}\n".encode())
        self.text = host.run(f"xenveil protect old.cfg --root {root} --append 'quiet {SLOWLY} {args}' 2>/dev/null")

    def config(self):
        return self.text


def test_no_code_lies_where_a_probe_for_file_systems_reads(boot_files):
    image = (boot_files / "modules.img").read_bytes()
    starts = [image.index(path.read_bytes()) for path in BUILD.glob("guest/lib/modules/*/kernel/**/*.ko")]
    assert min(starts) > 8 * MIB
    assert image.endswith(bytes(4 * MIB))


def test_the_same_build_gives_the_same_disk(boot_files, tmp_path):
    subprocess.run([TOP / "scripts/build-boot-files", BUILD / "guest", tmp_path], check=True)
    assert (tmp_path / "id").read_text() == (boot_files / "id").read_text()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_guest_keeps_its_modules_over_a_restore_and_gets_the_newest_at_a_reboot(host, release):
    folder = f"/lib/modules/{release}"
    with Protected(host) as guest:
        assert guest.run("modprobe bridge; cut -d ' ' -f 1 /proc/modules").split()[:3] == ["bridge", "stp", "llc"]
        assert "Permission denied" in guest.attempt(f"su user -c 'ls {folder}/kernel'").output
        assert "Read-only" in guest.attempt(f"touch {folder}/kernel/new").output
        assert guest.run(f"ls {folder}/build/Makefile; find /lib/modules -xdev -type f").endswith("Makefile")
        options = {line.split()[1]: line.split()[3] for line in guest.run("cat /proc/mounts").splitlines()}
        assert (options["/"][:2], "nosuid" in options["/dev"], "noexec" in options["/run"]) == ("ro", True, True)

        hidden = (
            f"cd {KERNELS}/{release}; mv id /tmp; xl save work /lab/work.saved; status=$?; mv /tmp/id .; exit $status"
        )
        assert "this host has none" in host.attempt(hidden).output
        guest.xl("save", "work.saved")
        upgrade = f"{release}.2"
        host.run(
            f"cd {KERNELS}; cp -r {release} {upgrade}; ln -sfn {upgrade} {NEWEST}; echo '{upgrade} 0' >{upgrade}/id\n"
            f"cd {upgrade}; truncate -s $(($(stat -c %s modules.img) - 1)) modules.img; printf 2 >>modules.img"
        )
        for damage, words in ("rm id", "this host has none"), ("echo 0 >>id", "this host has others of that name"):
            host.run(f"cd {KERNELS}/{release}; cp id /tmp/id; {damage}")
            result = host.attempt(f"xl restore work.saved; status=$?; mv /tmp/id {KERNELS}/{release}; exit $status")
            assert_refused(guest, words, f"xenveil-guest-kernel-{release}", result=result)

        # A second save shows that a restored guest still knows its build. The request is there when the guest
        # wakes, so that it is saved before its disks have connected again.
        host.run(
            "xl restore -p work.saved; xl save work again.saved & control=/local/domain/$(xl domid work)/control\n"
            'until [ "$(xenstore-read $control/shutdown)" = suspend ]; do usleep 100000; done\n'
            "xl unpause work; wait $!; xl restore again.saved; rm work.saved again.saved"
        )
        guest.find()
        assert guest.run(f"modprobe veth; {WHICH_BUILD}") == ""
        assert_healthy(guest)

        guest.run("(sleep 1; reboot -f) >/dev/null 2>&1 &")
        guest.wait_for_next_boot()
        assert guest.run(f"modprobe veth; {WHICH_BUILD}") == "2"
    host.run(f"rm -r {KERNELS}/{upgrade}")


@pytest.mark.long
def test_guest_saved_on_the_small_kernel_reboots_into_the_full_one(host, release, tmp_path):
    upgrade = release_of(full_kernel())
    subprocess.run([TOP / "scripts/build-boot-files", full_kernel(), tmp_path], check=True)
    running = "modprobe veth; uname -r; cat /lib/modules/$(uname -r)/kernel/.release"
    with Protected(host, memory=256) as guest:
        guest.xl("save", "work.saved")
        host.add({f"{KERNELS}/{upgrade}": tmp_path})
        host.run(f"ln -sfn {upgrade} {NEWEST}; xl restore work.saved; rm work.saved")
        guest.find()
        assert guest.run(running).split() == [release, release]

        guest.run("(sleep 1; reboot -f) >/dev/null 2>&1 &")
        guest.wait_for_next_boot()
        assert guest.run(running).split() == [upgrade, upgrade]
        assert_healthy(guest)
    host.run(f"rm -r {KERNELS}/{upgrade}")


def test_guest_without_a_kernel_is_refused(host):
    guest = Protected(host)
    host.run(f"rm {NEWEST}")
    assert_refused(guest, "there is no guest kernel in", "install xenveil-guest-kernel")


@pytest.mark.long
def test_root_that_cannot_be_written_stays_as_it_is(host):
    with Protected(host, "['/lab/work.img,raw,xvda,ro']") as guest:
        assert "veth" in guest.run("modprobe veth; cat /proc/modules")
    host.run("cmp root.img work.img")


@pytest.mark.long
def test_full_root_still_boots_and_shows_debians_modules(host):
    host.run(
        "modprobe ext4; mount -o loop work.img /mnt; touch /mnt/usr/lib/modules/6.1.0-1-amd64/kept\n"
        "cat /dev/zero >/mnt/filler || true; i=0; while mkdir /mnt/etc/$i; do i=$((i + 1)); done; umount /mnt"
    )
    with Protected(host) as guest:
        assert guest.run("modprobe veth; ls /lib/modules/6.1.0-1-amd64") == "kept"
        assert (
            "Read-only" in guest.attempt("mount -o remount,rw /; rm /filler; mkdir /lib/modules/6.1.0-2-amd64").output
        )
        assert "the root is full or read-only" in guest.console()


@pytest.mark.long
def test_folders_of_earlier_builds_go_unless_dkms_has_used_them(host, release):
    with Protected(host) as guest:
        guest.run(
            f"mount -o remount,rw /; cd /lib/modules; umount {release}/kernel; cp -a {release} used\n"
            f"mv {release} unused; rm used/modules.dep; touch used/modules.dep; cd /; mount -o remount,ro /"
        )
    with guest:
        assert guest.run("ls /lib/modules").split() == ["6.1.0-1-amd64", release, "used"]


@pytest.mark.long
def test_modules_of_another_build_stop_the_boot(host, boot_files, release):
    last_digit = (boot_files / "modules.img").read_bytes().rindex(f"\0{release}\n\0".encode()) + len(release)
    host.run(f"cp {NEWEST}/modules.img other.img; {write_at('other.img', last_digit, b'x')}")
    guest = Protected(host)
    guest.text = guest.text.replace(f"{NEWEST}/modules.img", "/lab/other.img")
    assert guest.create().status == 0
    guest.wait_until_gone()
    assert f"has the modules of Linux {release[:-1]}x, not of {release}" in guest.console()


@pytest.mark.long
def test_copy_of_the_root_stops_the_boot(host):
    guest = Protected(host, "['/lab/work.img,raw,xvda,rw', '/lab/root.img,raw,xvdb,ro']", f"UUID={UUID}")
    assert guest.create().status == 0
    guest.wait_until_gone()
    assert f"several disks are UUID={UUID} (/dev/xvda /dev/xvdb)" in guest.console()


@pytest.mark.long
def test_plain_disk_is_no_root_while_a_named_luks_volume_is_shut(host):
    guest = Protected(host, root=f"UUID={UUID}")
    guest.text = guest.text.replace("quiet", "quiet rd.luks.uuid=luks-78766c62-0000-4000-8000-000000000005")
    assert guest.create().status == 0
    guest.wait_until_gone()
    assert f"there is no UUID={UUID}; check root=, rd.luks.uuid= and" in guest.console()


FORMAT = f"printf '{PASSPHRASE}' | cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --offset 4096"
LUKS = f"""{FORMAT} $disk -
printf '{PASSPHRASE}' | cryptsetup open -d - $disk secret; disk=/dev/mapper/secret"""
LVM = "lvm vgcreate vg $disk; lvm lvcreate -Zn -L 20M -n root vg; disk=/dev/vg/root"
# This volume comes before the root, has the same passphrase, and is no root.
SWAP = f"lvm lvcreate -Zn -L 8M -n a vg; {FORMAT} /dev/vg/a -"
COPY = "cp /dev/xvdb $disk"
SNAPSHOT = "lvm lvcreate -s -L 8M -n a vg/root"
CRYPTTAB = """mount $disk /mnt; touch /mnt/current
echo "xvda_crypt UUID=$(cryptsetup luksUUID /dev/xvda) none luks" >/mnt/etc/crypttab; umount /mnt; sync"""
LVM_WITH_SWAP = LVM.replace("; lvm lvcreate", f"; {SWAP}; lvm lvcreate")


@pytest.mark.parametrize(
    ("steps", "root", "passphrases", "name"),
    [
        pytest.param((LUKS, LVM, COPY), "/dev/mapper/vg-root", 1, "xvda_crypt", id="lvm on luks"),
        pytest.param(
            (LVM_WITH_SWAP, LUKS, COPY), "/dev/mapper/safe", 2, "safe", id="luks on lvm", marks=pytest.mark.long
        ),
        pytest.param((LVM, COPY, SNAPSHOT), f"UUID={UUID}", 0, "vg-a", id="snapshot", marks=pytest.mark.long),
    ],
)
def test_root_is_found_on_lvm_and_luks(host, boot_files, tmp_path, steps, root, passphrases, name):
    # The volumes are made in a guest, with the tools of the initrd under test.
    drivers = Kernel().drivers("xen-blkfront", "ext4", "aes_generic", "ecb", "xts", "dm-crypt", "dm-snapshot")
    agent = make_initrd(tmp_path / "agent", drivers)
    (tmp_path / "both").write_bytes((boot_files / "initrd").read_bytes() + agent.read_bytes())
    host.run("rm work.img; truncate -s 64M work.img")
    disks = ["/lab/work.img,raw,xvda,rw", "/lab/root.img,raw,xvdb,ro"]
    with Guest(host, "maker", args="adelie.period_ms=0", ramdisk=tmp_path / "both", disk=disks) as maker:
        maker.run("\n".join(["export DM_DISABLE_UDEV=1; disk=/dev/xvda", *steps, CRYPTTAB]))

    guest = Protected(host, root=root)
    assert guest.create().status == 0
    for number in range(1, passphrases + 1):
        host.run(
            f"until [ $(grep -c 'Enter passphrase' /var/log/xen/console/guest-work.log) = {number} ]; do\n"
            "xl domid work; sleep 1; done\n"
            f"echo '{PASSPHRASE}' >$(xenstore-read /local/domain/{guest.domid}/console/tty)"
        )
    guest.wait_until_ready()
    assert name in guest.run("modprobe veth; ls /current /dev/mapper").split()
    devices = guest.run("ls -d /sys/block/dm-*").split()
    assert guest.run("cat /run/udev/data/*").count("DM_UDEV_PRIMARY_SOURCE_FLAG=1") == len(devices)
    assert_healthy(guest)


@pytest.mark.long
def test_guest_that_asks_for_usb_devices_is_ready_for_them(host):
    with Protected(host, args="xenveil.usb=on") as guest:
        assert "vhci_hcd" in guest.run("cat /proc/modules")
        host.run(f"until xenstore-exists /local/domain/{guest.domid}/data/xenveil/takes-usb; do sleep 0.2; done", 60)
