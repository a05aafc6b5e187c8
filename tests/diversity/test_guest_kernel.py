# SPDX-License-Identifier: MIT
"""The guest kernel as it is installed: diversified, without its seed, and closed to the guest's users."""

import os
import re
import subprocess

import pytest

from support import BUILD, CACHE, TOP, release_of
from support.census import Census
from support.probing import PROBES, PlainProbed
from xenveil.kernel import kernel_file
from xenveil_lab import LabError, PlainGuest, make_initrd

pytestmark = pytest.mark.qemu

GUEST = BUILD / "guest"
MODULE = """
#include <linux/module.h>
static int start(void) { pr_info("first\\n"); pr_info("second\\n"); return 0; }
static void stop(void) { }
module_init(start);
module_exit(stop);
MODULE_LICENSE("GPL");
"""


def release():
    return release_of()


def install(root, then=""):
    script = f'"$0" "$1" && cd "$1" && {then or "true"}'
    command = ["fakeroot", "sh", "-c", script, TOP / "scripts/install-guest", root]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    (folder / "boot").mkdir()
    make_initrd(folder / f"boot/initrd.img-{release()}").chmod(0o644)
    done = install(folder, "tar -cf installed.tar boot lib")
    assert done.returncode == 0, done.stderr
    return folder


def build_module(root, folder, *arguments):
    """Builds a module against the installed headers, as DKMS does."""
    folder.mkdir()
    (folder / "Kbuild").write_text(f"obj-m := {folder.name}.o\n")
    (folder / f"{folder.name}.c").write_text(MODULE)
    command = ["make", "-s", "-C", root / f"usr/src/linux-headers-{release()}", f"M={folder}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def modules(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    assert build_module(root, folder / "fitting") == ""
    # GCC 11 lacks the flag that CONFIG_INIT_STACK_ALL_ZERO needs, so the option is turned off.
    assert "will NOT be diversified" in build_module(
        root, folder / "misfit", "CC=gcc-11", "CONFIG_INIT_STACK_ALL_ZERO="
    )
    return [folder / name / f"{name}.ko" for name in ("fitting", "misfit")]


@pytest.fixture(scope="module")
def initrd(root, modules, tmp_path_factory):
    files = [PROBES / "guest-probe", PROBES / "probe.ko", root / "installed.tar", *modules]
    return make_initrd(tmp_path_factory.mktemp("initrd") / "initrd", files=files)


def test_image_holds_the_kernel_that_was_linked():
    assert len({kernel_file.read(GUEST / name)[0].build_id for name in ("vmlinuz", "vmlinux")}) == 1


def test_embedded_file_is_not_served_from_the_cache(tmp_path):
    """The assembly source stays the same when the embedded payload changes, so ccache sees no difference."""
    (tmp_path / "piggy.S").write_text('.incbin "payload"\n')
    command = [TOP / "scripts/compilers/gcc", "-Wp,-MMD,piggy.d", "-c", "-o", "piggy.o", "piggy.S"]
    settings = {"PATH": "/usr/bin", "CCACHE_DIR": tmp_path / "cache", "CCACHE_DEPEND": "1"}
    for payload in b"the first", b"the other":
        (tmp_path / "payload").write_bytes(payload)
        os.utime(tmp_path / "piggy.S", (0, 0))
        subprocess.run(command, cwd=tmp_path, env=settings, check=True)
        assert payload in (tmp_path / "piggy.o").read_bytes()


def disassemble(path, *options):
    return subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", *options, path], text=True)


def lifted_share(listing):
    return len(re.findall(r"\tcall .*\n(?:.*%rsp,-0x8\(%rsp\)\n)?.*\tjmp ", listing)) / listing.count("\tcall ")


def test_core_and_modules_are_diversified(modules):
    fitting, misfit = (lifted_share(disassemble(module, "--disassemble=init_module")) for module in modules)
    assert (fitting, misfit) == (1, 0)
    assert lifted_share(disassemble(next(GUEST.glob("lib/**/fuse.ko")))) > 0.5
    assert lifted_share(disassemble(GUEST / "vmlinux", "--disassemble=tcp_sendmsg_locked")) > 0.3
    assert "\tnop" in disassemble(GUEST / "vmlinux", "--disassemble=csum_partial_copy_generic") + disassemble(
        GUEST / "vmlinux", "--disassemble=__copy_user_nocache"
    )


def test_little_code_is_left_as_it_was():
    functions = Census(GUEST / "vmlinux").functions
    assert sum(each.size for each in functions if not each.diversified) < sum(each.size for each in functions) / 100


def test_seed_is_nowhere_in_what_is_installed(root):
    seed = (CACHE / "linux/obj/diversify.seed").read_text().strip()

    def holders(*folders):
        paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
        return [path.name for path in paths if re.search(pattern, path.read_bytes())]

    pattern = b"|".join(re.escape(form) for form in (seed.encode(), seed.upper().encode(), bytes.fromhex(seed)))
    assert holders(root, GUEST, CACHE / "linux/obj/scripts", CACHE / "linux/obj/init", CACHE / "logs") == []
    assert re.search(pattern, (CACHE / "linux/obj/diversify.seed").read_bytes())


def test_user_cannot_open_the_code_and_misfit_module_is_reported(initrd):
    with PlainGuest(GUEST / "vmlinuz", initrd, memory=512) as guest:
        guest.run("chmod 755 /; tar -xf /installed.tar -C /tmp; echo nobody:x:65534:65534::/:/bin/sh >/etc/passwd")
        files = guest.run("cd /tmp; ls boot/*; find lib -name '*.ko'").split()
        assert {f"boot/initrd.img-{release()}", f"boot/vmlinuz-{release()}"} < set(files)
        assert len(files) > 10
        script = f"cd /tmp; for f in {' '.join(files)}; do head -c 1 $f >/dev/null 2>&1 && echo $f; done; true"
        assert guest.run(f"su nobody -c '{script}'") == f"boot/config-{release()}"
        assert guest.run(script).split() == files

        log = guest.run("dmesg -c >/dev/null; insmod /fitting.ko; insmod /misfit.ko; dmesg")
        assert (log.count("second"), re.findall(r"module (\w+) is not diversified", log)) == (2, ["misfit"])


def test_required_diversity_refuses_the_misfit_module(initrd):
    with PlainGuest(GUEST / "vmlinuz", initrd, "xenveil.require=diversity") as guest:
        assert guest.attempt("insmod /misfit.ko").status != 0
        assert guest.run("insmod /fitting.ko; cut -d ' ' -f 1 /proc/modules") == "fitting"


def test_oops_is_a_panic_by_default(initrd):
    oops = "(echo oops 0 >/sys/kernel/debug/probe/run) || dmesg"
    with PlainProbed(GUEST / "vmlinuz", initrd) as guest:
        default = guest.run("sysctl -n kernel.panic_on_oops")
        assert "Oops" in guest.run(f"sysctl kernel.panic_on_oops=0; {oops}")
        assert guest.run("cut -f 1 /proc/sys/kernel/printk") == "1"
        with pytest.raises(LabError, match="Kernel panic - not syncing"):
            guest.run(f"sysctl kernel.panic_on_oops={default}; {oops}")


def test_link_out_of_the_guests_root_is_not_followed(tmp_path):
    for name in "root", "host":
        (tmp_path / name).mkdir()
    (tmp_path / "root/lib").symlink_to(tmp_path / "host")
    assert "is a link that leads out of it" in install(tmp_path / "root").stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["host", "lib", "root"]
