# SPDX-License-Identifier: MIT
"""What the Debian packages hold, and that dpkg leaves stock Xen as it found it."""

import gzip
import hashlib
import io
import re
import shutil
import subprocess
import tarfile

import pytest

from debian_dom0 import SERIES
from support import BUILD, release_of
from xenveil.commands import doctor
from xenveil.xen.host import Host
from xenveil.xen.releases import KERNELS
from xenveil_lab import LabError
from xenveil_lab.common import tool

pytestmark = pytest.mark.xen

LIBXL = f"usr/lib/x86_64-linux-gnu/libxenlight.so.{SERIES}"
XL_MANUAL = "usr/share/man/man5/xl.cfg.5.gz"
STOCK = f"xen-utils-{SERIES}, libxenmisc{SERIES}, xen-hypervisor-{SERIES}-amd64, xen-hypervisor-common"


@pytest.fixture(scope="module")
def contents(debs):
    """Each package's file and its members, by the package's name without the kernel's release."""
    found = {}
    for deb in debs.rglob("*.deb"):
        with tarfile.open(fileobj=io.BytesIO(tool("dpkg-deb", "--fsys-tarfile", deb))) as archive:
            found[deb.name.partition("_")[0].removesuffix(f"-{release()}")] = deb, archive.getmembers()
    return found


def release():
    return release_of()


def test_kernel_code_is_for_root_alone(contents):
    secret = set()
    for name, (deb, members) in contents.items():
        for member in members:
            assert (member.uid, member.gid) == (0, 0)
            assert member.issym() or not member.mode & 0o6022, member.name
            if re.search(r"/((unpacked-)?vmlinu[xz]|System.map)-\d|\.ko\b|/initrd$|/modules.img$", member.name):
                assert (member.mode, deb.stat().st_mode & 0o777) == (0o600, 0o600), member.name
                secret.add(name)
            assert member.mode == 0o700 or member.name != f"./lib/modules/{release()}"
            assert not member.name.endswith(".seed")
    assert secret == {"xenveil-guest-kernel", "linux-modules", "linux-image"}


def test_guest_kernel_stays_out_of_the_boot_folder_of_dom0(debs, contents):
    for_dom0 = [member for deb, members in contents.values() if deb.parent == debs for member in members]
    in_boot = {each.name for each in for_dom0 if each.isfile() and each.name.startswith("./boot/")}
    assert in_boot == {"./boot/xenveil/xen.gz"}


def test_command_comes_with_manual_and_completion(contents):
    assert {
        "./usr/bin/xenveil",
        "./usr/share/man/man1/xenveil.1.gz",
        "./usr/share/bash-completion/completions/xenveil",
        "./usr/share/doc/xenveil/installing.md",
    } <= {member.name for member in contents["xenveil"][1]}


def test_no_maintainer_script_stops_the_guests(contents):
    """debhelper's default is to restart a unit at an upgrade, and stopping ours shuts the host's guests down."""
    control_files = tool("dpkg-deb", "--ctrl-tarfile", contents["xenveil"][0])
    assert b"daemon-reload" in control_files
    calls = re.findall(rb"(?:deb-systemd-invoke|systemctl.*(?:stop|start)).*", control_files)
    assert set(re.findall(rb"xenveil-(\w+)\.service", b"".join(calls))) == {b"watch", b"connect"}


@pytest.mark.parametrize(
    "names",
    [
        pytest.param("xenveil xenveil-hypervisor xenveil-toolstack", id="dom0"),
        pytest.param(
            "xenveil-guest-kernel linux-modules linux-image linux-headers", id="kernel", marks=pytest.mark.long
        ),
    ],
)
def test_lintian_finds_no_error(contents, names):
    command = "lintian", "--no-cfg", "--allow-root", "--fail-on=error", *(contents[name][0] for name in names.split())
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Root:
    """A folder that dpkg installs into. One made-up package, "stock", stands for all of Debian's Xen packages."""

    def __init__(self, folder):
        self.path, self._package = folder / "root", folder / "stock"
        (self.path / "var/lib/dpkg").mkdir(parents=True)
        shutil.copytree(BUILD / "lab/stock-xen", self._package, symlinks=True, ignore=shutil.ignore_patterns("share"))
        (self._package / "DEBIAN").mkdir(mode=0o755)
        (self._package / XL_MANUAL).parent.mkdir(parents=True)
        (self._package / XL_MANUAL).write_bytes(gzip.compress(b"Debian's page"))

    def dpkg(self, *arguments):
        options = "--force-script-chrootless --force-not-root --force-depends --force-unsafe-io --log=/dev/null".split()
        return tool("dpkg", f"--root={self.path}", *options, *arguments).decode()

    def install_stock(self, version):
        (self._package / "DEBIAN/control").write_text(
            f"Package: stock\nVersion: {version}\nArchitecture: amd64\nProvides: {STOCK}\n"
            "Maintainer: m\nDescription: d\n"
        )
        with (self._package / LIBXL).open("ab") as library:
            library.write(version.encode())
        tool("dpkg-deb", "-Znone", "--root-owner-group", "--build", self._package, self._package.with_suffix(".deb"))
        self.dpkg("--install", self._package.with_suffix(".deb"))

    def files(self, folder=None):
        top = folder or self.path
        return {
            str(path.relative_to(top)): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in top.rglob("*")
            if path.is_file() and not {"dpkg", "DEBIAN", "alternatives.log"} & set(path.relative_to(top).parts)
        }

    def is_stock(self):
        return self.files() == self.files(self._package)

    def has_our_toolstack(self):
        host = Host(self.path)
        host.series = SERIES
        # If Debian's diverted library had stayed in this folder, ldconfig would now point the link back at it.
        tool("ldconfig", "-n", (self.path / LIBXL).parent)
        return host.toolstack_obstacle is None


def test_removal_lists_the_configs_that_lose_their_protection(contents, tmp_path):
    root = Root(tmp_path)
    configs = {
        "asks.cfg": 'kaslr = "base"\r\n',
        "guarded.cfg": 'khide = 1\nextra = "xenveil.require=khide"\n',
        "plain.cfg": 'name = "plain"\n# kaslr = "base"\n',
    }
    (root.path / "etc/xen").mkdir(parents=True)
    for name, text in configs.items():
        (root.path / "etc/xen" / name).write_text(text)
    root.install_stock("1")

    def named_at_removal():
        root.dpkg("--install", contents["xenveil-toolstack"][0])
        lists = root.dpkg("--remove", "xenveil-toolstack").partition("UNPROTECTED")[2].split("xenveil.require=")
        return [re.findall(r"(\w+)\.cfg$", each, re.M) for each in lists]

    assert named_at_removal() == [["asks"], ["guarded"]]
    (root.path / "etc/xenveil").mkdir()
    (root.path / "etc/xenveil/policy.conf").write_text('kaslr = "base"\n')
    assert named_at_removal() == [["asks", "plain"], ["guarded"]]


def test_install_upgrade_and_purge(contents, tmp_path):
    names = "xenveil", "xenveil-toolstack", "xenveil-hypervisor", "xenveil-guest-kernel", "linux-modules"
    ours = [contents[name][0] for name in names]
    root = Root(tmp_path)
    root.install_stock("1")
    assert (root.is_stock(), root.has_our_toolstack()) == (True, False)

    root.dpkg("--install", *ours)
    assert (root.is_stock(), root.has_our_toolstack()) == (False, True)
    assert b"khide_memory" in gzip.decompress((root.path / XL_MANUAL).read_bytes())
    assert "dummy.ko" in (root.path / f"lib/modules/{release()}/modules.dep").read_text()
    assert list(root.path.glob(doctor.PACKAGED_KERNELS))
    newest = (root.path / "etc/alternatives/xenveil-guest-kernel").readlink()
    assert newest == KERNELS / release()
    files = root.path / newest.relative_to("/")
    assert {path.name for path in files.iterdir() if path.is_file()} == {"vmlinuz", "initrd", "modules.img", "id"}
    kernel = (files / "vmlinuz").resolve()
    # The builder reads all of a kernel that is newer than its copy.
    assert kernel.with_name(f"unpacked-{kernel.name}").stat().st_mtime >= kernel.stat().st_mtime
    subprocess.run([root.path / "usr/bin/xenveil", "check", "--help"], check=True, stdout=subprocess.DEVNULL)

    with pytest.raises(LabError, match="This is a Xen host"):
        root.dpkg("--install", contents["linux-image"][0])

    root.install_stock("2")
    assert root.has_our_toolstack(), "Debian's security update must not take the protection away"
    root.dpkg("--install", contents["xenveil-toolstack"][0])
    assert root.has_our_toolstack()

    for name in "var/lib/xenveil/layouts/work.jsonl", "var/cache/xenveil/kernels/partial":
        (root.path / name).parent.mkdir(parents=True)
        (root.path / name).touch()
    root.dpkg("--purge", *(deb.name.partition("_")[0] for deb in ours))
    assert (root.is_stock(), root.has_our_toolstack()) == (True, False)
    assert tool("dpkg-divert", f"--root={root.path}", "--list") == b""
