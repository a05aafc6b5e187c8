# SPDX-License-Identifier: MIT
"""The packages in a chroot of a real Debian dom0: its apt, its GRUB scripts and its xen-tools."""

import json
import os
import re
import subprocess

import pytest

from debian_dom0 import APT, INSTALL, ROLE, SERIES, Chroot
from support import BUILD, TOP
from xenveil_lab.common import tool

pytestmark = [pytest.mark.xen, pytest.mark.long]

RELEASED = "191feee"
PROGRAMS = f"/usr/lib/xen-{SERIES}/bin"
XL_MANUAL = "/usr/share/man/man5/xl.cfg.5.gz"
XEN_FILES = f"sha256sum /boot/grub/grub.cfg {PROGRAMS}/* /usr/lib/x86_64-linux-gnu/libx[el]* {XL_MANUAL}"
LEFTOVERS = "find / -xdev -name '*xenveil*' ! -path '/mnt/*'"
PURGE = f"{APT} purge '?name(xenveil)'"


@pytest.fixture(scope="module")
def shared_dom0(debs, tmp_path_factory):
    return Chroot(tmp_path_factory.mktemp("dom0"), debs, "GRUB_CMDLINE_XEN=dom0_mem=1G")


@pytest.fixture
def dom0(shared_dom0, debs):
    """Every test starts from stock Xen."""
    yield shared_dom0
    shared_dom0.debs = debs
    shared_dom0.run(f"{PURGE}; rm -rf /guest /var/lib/xenveil /etc/xenveil")


@pytest.fixture
def released_debs(tmp_path):
    """Today's build, packed by the scripts of the last release, with a version from before today's."""
    tool("tar", "-x", "-C", tmp_path, data=tool("git", "archive", RELEASED, cwd=TOP))
    (tmp_path / "build").symlink_to(BUILD)
    environment = os.environ | {"SOURCE_DATE_EPOCH": "1700000000"}
    subprocess.run([tmp_path / "scripts/build-debs", tmp_path / "debs"], env=environment, check=True, timeout=600)
    return tmp_path / "debs"


def test_install_adds_an_entry_and_purge_leaves_stock_xen(dom0):
    stock_files, (stock_default, stock_entries) = dom0.run(XEN_FILES), dom0.menu()
    dom0.run(INSTALL)
    default, entries = dom0.menu()
    hypervisor, *modules = entries.pop("Debian GNU/Linux, with xenveil")
    assert (default, entries) == ("xenveil", stock_entries)
    assert hypervisor[0].endswith("/boot/xenveil/xen.gz")
    assert {"altp2m=1", "dom0_mem=1G"} <= set(hypervisor)
    assert modules == stock_entries[stock_default][1:] != []
    assert "boot_default" not in dom0.attempt("xenveil doctor --json").stdout

    linked = dom0.run(f"ldd -r {PROGRAMS}/x[el]* {PROGRAMS}/libxl-save-helper 2>&1 || true")
    assert f"libxenlight.so.{SERIES} =>" in linked
    assert not re.search("not found|undefined symbol", linked)

    dom0.run(
        "sed -i 's/^#XEN_OVERRIDE_GRUB_DEFAULT=/XEN_OVERRIDE_GRUB_DEFAULT=0/' /etc/default/grub.d/xen.cfg; update-grub"
    )
    assert dom0.menu()[0] == "0"
    dom0.run("sed -i 's/^XEN_OVERRIDE_GRUB_DEFAULT=0/#XEN_OVERRIDE_GRUB_DEFAULT=/' /etc/default/grub.d/xen.cfg")

    for verb in "remove", "purge":
        dom0.run(f"{APT} {verb} '?name(xenveil)'")
        assert dom0.menu() == (stock_default, stock_entries)
    assert dom0.run(XEN_FILES) == stock_files
    assert dom0.run(LEFTOVERS) == ""


def test_apt_says_when_debian_has_fixed_what_ours_were_built_from(dom0):
    assert "linux-source" not in dom0.run(f"{INSTALL} 2>&1")
    series = (TOP / "guest-linux/upstream").read_text().strip()
    dom0.run(
        "mkdir /srv/fixes; cd /srv/fixes\n"
        f"printf '%s\\n' 'Package: linux-source-{series}' 'Version: {series}.999-1' 'Architecture: all' >Packages\n"
        "mv /etc/apt/sources.list .; echo 'deb [trusted=yes] file:/srv/fixes ./' >/etc/apt/sources.list"
    )
    try:
        assert f"lacks the fixes in Debian's {series}.999-1; run 'make update debs'" in dom0.run(f"{APT} update 2>&1")
    finally:
        dom0.run("mv /srv/fixes/sources.list /etc/apt; rm -r /srv/fixes /var/lib/apt/lists/_srv*")


def test_packages_upgrade_those_of_the_last_release(dom0, released_debs, debs):
    stock_files = dom0.run(XEN_FILES)
    dom0.debs = released_debs
    dom0.run(f"{INSTALL}; echo '# the operator was here' >/etc/xenveil/auto/work.cfg")
    menu, diversions = dom0.menu(), set(dom0.run("dpkg-divert --list xenveil-toolstack").splitlines())
    conffiles = "dpkg-query -Wf '${Conffiles}\\n' 'xenveil*' | awk 'NF { print $1, $3 }'"
    released_conffiles = dom0.run(conffiles)
    assert (menu[0], len(diversions)) == ("xenveil", 4)

    # An upgrade that fails half-way must give Debian's manual page back. A file of another package makes it fail.
    dom0.debs = debs
    dom0.run(
        "mkdir -p /tmp/clash/DEBIAN /tmp/clash/usr/share/doc/xenveil-toolstack; cd /tmp/clash\n"
        "touch usr/share/doc/xenveil-toolstack/changelog.gz\n"
        "printf '%s\\n' 'Package: clash' 'Version: 1' 'Architecture: all' >DEBIAN/control\n"
        "dpkg-deb --build . ../clash.deb; dpkg -i ../clash.deb; rm -r /tmp/clash*"
    )
    assert "trying to overwrite" in dom0.attempt("dpkg -i /mnt/xenveil-toolstack_*").stderr
    assert set(dom0.run("dpkg-divert --list xenveil-toolstack").splitlines()) == diversions
    assert dom0.run(f"sha256sum {XL_MANUAL}") in stock_files
    dom0.run("dpkg --purge clash")

    # With no terminal, a question about a conffile would make this fail.
    assert "5 upgraded, 0 newly installed, 0 to remove" in dom0.run(INSTALL)
    assert dom0.run("dpkg --audit; dpkg --verify $(dpkg-query -Wf '${Package} ' '*xenveil*')") == ""
    assert set(dom0.run("dpkg-divert --list xenveil-toolstack").splitlines()) == diversions | {
        f"diversion of {XL_MANUAL} to /usr/lib/xenveil/stock/xl.cfg.5.gz by xenveil-toolstack"
    }
    assert "khide_memory" in dom0.run(f"zcat {XL_MANUAL}")
    assert dom0.run(conffiles) == f"/etc/apt/apt.conf.d/80xenveil-updates \n{released_conffiles}"
    assert dom0.run("find /etc -name '*xenveil*.dpkg-*'") == ""
    assert dom0.run("cat /etc/xenveil/auto/work.cfg") == "# the operator was here\n"
    assert dom0.run("readlink -e /lib/systemd/system/multi-user.target.wants/xenveil*").endswith("-domains.service\n")
    assert dom0.run("stat -c %a /lib/modules/*xenveil* /usr/lib/xenveil/kernels/vmlinuz-*") == "700\n600\n"
    assert dom0.menu() == menu

    dom0.run(f"rm /etc/xenveil/auto/work.cfg; {PURGE}")
    assert (dom0.run(XEN_FILES), dom0.run(LEFTOVERS)) == (stock_files, "")


@pytest.mark.parametrize("pygrub", ["", "pygrub=1"])
def test_xen_tools_makes_a_protected_guest(dom0, pygrub):
    dom0.run(f"{INSTALL}; mkdir -p /guest/etc")
    assert "add --template=" in dom0.attempt(ROLE).stderr
    dom0.make_guest(pygrub)
    assert dom0.run("find /guest") == "/guest\n/guest/etc\n"
    report = json.loads(dom0.run("xenveil check --json /etc/xen/work.cfg"))
    granted = [name for name, layer in report["layers"].items() if layer["requested"] and layer["result"] == "yes"]
    assert granted == ["kaslr", "fgkaslr", "diversity", "khide", "lazarus", "adelie", "integrity"]
    assert not re.search("/boot/dom0|pygrub", dom0.run("cat /etc/xen/work.cfg"))


def test_guest_gets_the_kernel_in_boot_with_a_secret_initrd(debs, tmp_path):
    guest = Chroot(tmp_path, debs, "")
    guest.run(f"{APT} purge 'xen-hypervisor-*'; {APT} install /mnt/in-guest/* /mnt/linux-modules*")
    assert guest.run("stat -c %a /boot/vmlinuz-*xenveil* /boot/initrd.img-*xenveil*") == "600\n600\n"
    assert "-xenveil" in guest.run("cat /boot/grub/grub.cfg")
    guest.run(PURGE)
    assert guest.run(LEFTOVERS) == ""
