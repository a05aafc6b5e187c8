# SPDX-License-Identifier: MIT
"""xenveil protect gives a config that check accepts, or names the cause, and loses nothing either way."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

from support import CACHE, tiny_kernels
from support.images import xenveil
from xenveil import XenveilError, outputs
from xenveil.commands import check, protect
from xenveil.config import xl_syntax
from xenveil.config.conversion import Wishes
from xenveil.config.protection import Protection, protection_on
from xenveil.xen.host import Host

SAMPLES = Path(__file__).with_name("configs")
NEWEST = "/usr/lib/xenveil/kernels/newest"
USUAL = ["kaslr", "fgkaslr", "diversity", "khide", "lazarus", "adelie", "integrity"]
REQUIRE = f"xenveil.require={','.join(USUAL)}"
PLAIN = 'name = "work"\nmemory = 512\nkernel = "/boot/vmlinuz"\nextra = "root=/dev/xvda1"\n'


@pytest.fixture
def write(tmp_path):
    def run(text, name="guest.cfg"):
        (tmp_path / name).write_bytes(os.fsencode(text))
        return tmp_path / name

    return run


def protected(path, *options):
    """Returns the new text, which check must accept, and which a second run must leave as it is."""
    done = xenveil("protect", path, *options)
    assert done.returncode == 0, done.stderr
    again = xenveil("protect", "/dev/stdin", *options, input=done.stdout)
    assert again.stdout == done.stdout, again.stderr
    return done.stdout


def requested(text):
    report = json.loads(xenveil("check", "--json", "/dev/stdin", input=text).stdout)
    assert report["ok"], report
    return report["type"], [name for name, layer in report["layers"].items() if layer["requested"]]


def refusal(*arguments):
    done = xenveil("protect", *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def test_guest_from_xen_tools_keeps_all_but_its_boot_loader():
    old = (SAMPLES / "xen-tools.cfg").read_text()
    assert protected(SAMPLES / "xen-tools.cfg") == old.replace("bootloader = 'pygrub'\n", "") + (
        f'type = "pvh"\nkernel = "{NEWEST}/vmlinuz"\nramdisk = "{NEWEST}/initrd"\n'
        f'extra = "console=hvc0 xenveil.modules=xvdz {REQUIRE}"\n'
        f'disk += ["vdev=xvdz,access=ro,format=raw,target={NEWEST}/modules.img"]\n'
        'kaslr = "function"\nkhide = 1\nintegrity = 1\n'
    )
    assert "give them with --append" in xenveil("protect", SAMPLES / "xen-tools.cfg").stderr


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("xen-tools.cfg", "pvh", None),
        ("pvh-grub.cfg", "pvh", "only the guest's own boot menu says which device is its root"),
        ("hvm-uefi.cfg", "hvm", "only the guest's own boot menu says"),
        ("libvirt-pygrub.xml", "pvh", "only the guest's own boot menu says"),
        ("libvirt-hvm.xml", "hvm", "only the guest's own boot menu says"),
        ("qubes.xml", "pvh", "only Qubes' own initrd assembles /dev/mapper/dmroot"),
    ],
)
def test_config_as_tools_write_it(name, kind, cause):
    if cause:
        assert re.search(f"{cause}.*--root", refusal(SAMPLES / name))
    new = protected(SAMPLES / name, *(["--root", "/dev/xvda3"] if cause else []))
    assert requested(new) == (kind, USUAL)
    assert re.search(r"on_crash\W+restart", new)

    lost = [line for line in (SAMPLES / name).read_text().splitlines() if line not in new.splitlines()]
    boot_words = "bootloader|kernel|initrd|cmdline|<type|bios|loader|nvram|firmware|on_crash"
    assert [line for line in lost if not re.search(boot_words, line)] == []


@pytest.mark.xen
@pytest.mark.parametrize("name", ["pvlinux", "pvhlinux", "hvm"])
def test_xens_own_examples(name):
    (example,) = CACHE.glob(f"fetched/xen/source/tools/examples/xlexample.{name}")
    new = protected(example, *(["--root", "/dev/xvda1"] if name == "hvm" else []))
    assert requested(new) == ("hvm" if name == "hvm" else "pvh", USUAL)
    comments = [[line for line in text.splitlines() if line.startswith("#")] for text in (example.read_text(), new)]
    assert comments[0] == comments[1]


@pytest.mark.parametrize("name", ["xen-tools.cfg", "libvirt-hvm.xml"])
def test_later_run_can_leave_layers_out_and_bring_them_back(write, name):
    first = protected(SAMPLES / name, "--root", "/dev/xvda2")
    fewer = protected(write(first), "--without", "khide,lazarus,adelie", "--boot-files", "/srv/k")
    assert requested(fewer)[1] == ["kaslr", "fgkaslr", "diversity", "flare"]
    assert ("lazarus=off" in fewer, NEWEST in fewer, fewer.count("modules.img")) == (True, False, 1)
    again = protected(write(fewer))
    assert sorted(again.replace('"', " ").split()) == sorted(first.replace('"', " ").split())


def test_parameters_stay_and_those_for_init_stay_last(write):
    config = PLAIN.replace("extra =", "cmdline =").replace(
        "xvda1", r"xvda1 root=/dev/xvda2 a=\"b  c\" console=tty0 -- single"
    )
    new = protected(write(config), "--root", "LABEL=my root", "--append", "net.ifnames=0")
    words = f'root="LABEL=my root" a="b  c" console=tty0 net.ifnames=0 xenveil.modules=xvdz {REQUIRE} -- single'
    assert f"cmdline = {xl_syntax.string(words)}\n" in new


def test_modules_take_a_name_that_is_free(write):
    new = protected(write(f"{PLAIN}disk = ['phy:/dev/a,xvdz1,w', 'vdev=hdy,target=/b']\n"))
    assert ("xenveil.modules=xvdx" in new, "vdev=xvdx," in new) == (True, True)
    lacking = xenveil("check", write(new.replace("vdev=xvdx", "vdev=xvdw")))
    assert 'names "xvdx", which the guest lacks' in lacking.stdout


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (PLAIN.replace("\n", "\r\n"), "guest.cfg:1: xl refuses the carriage returns"),
        (f"\ufeff{PLAIN}", "byte order mark"),
        (PLAIN.replace("/dev/xvda1", "/dev/md0"), 'cannot find the root "/dev/md0"'),
        (PLAIN.replace("root=/dev/xvda1", "\x1b[31m"), "the config does not say which device is its root"),
        (f"{PLAIN}pci = ['03:00.0']\n", "make it HVM first"),
        (f"{PLAIN}nestedhvm = 1\n", "or add --without khide"),
        (PLAIN.replace("xvda1", "xvda1 nokaslr"), "nokaslr"),
        (f"{PLAIN}kalsr = 'base'\n", 'refuses the key "kalsr"'),
        (f"{PLAIN}type = 'hvm'\nxen_platform_pci = 0\n", "with xen_platform_pci = 0 the guest finds no disk"),
        ("<domain type='kvm'/>", "this is no Xen guest"),
    ],
)
def test_what_cannot_be_protected_is_named(write, config, words):
    said = refusal(write(config))
    assert (words in said, "\x1b" in said) == (True, False), said


def test_xml_with_windows_line_ends_and_odd_prefixes(write):
    old = (SAMPLES / "libvirt-pygrub.xml").read_text().replace("\n", "\r\n")
    odd = old.replace("<devices>", "<x:commandline xmlns:x='http://libvirt.org/schemas/domain/xen/1.0'/><devices>")
    path = write(f"\ufeff{odd}", "guest.xml")
    assert xenveil("protect", "--in-place", path, "--root", "LABEL=<caf\xe9>&").returncode == 0
    assert not re.search(rb"[^\r]\n", path.read_bytes())
    assert "root=LABEL=<caf\xe9>&" in check.read_config(path, check.Findings()).cmdline.value
    assert requested(path.read_text()) == ("pvh", USUAL)


def test_in_place_keeps_the_old_file_and_its_mode(write, tmp_path):
    path, earlier = write(PLAIN), write("an earlier copy", "guest.cfg.orig")
    path.chmod(0o640)
    (tmp_path / "link").symlink_to(path.name)
    assert "guest.cfg.orig.1" in xenveil("protect", "--in-place", tmp_path / "link", path).stdout
    assert (requested(path.read_text())[1], path.stat().st_mode & 0o777) == (USUAL, 0o640)
    assert "is protected already" in xenveil("protect", "--in-place", *tmp_path.glob("guest.*")).stdout
    assert sorted(each.name for each in tmp_path.iterdir()) == [path.name, earlier.name, "guest.cfg.orig.1", "link"]
    assert (earlier.read_text(), (tmp_path / "guest.cfg.orig.1").read_text()) == ("an earlier copy", PLAIN)


def test_xendomains_does_not_see_the_old_file(write, tmp_path):
    (tmp_path / "auto").mkdir()
    assert xenveil("protect", "--in-place", write(PLAIN, "auto/work")).returncode == 0
    assert sorted(path.name for path in (tmp_path / "auto").iterdir()) == [".work.orig", "work"]


def test_failed_run_leaves_every_file_as_it_was(write, tmp_path):
    good, bad = write(PLAIN, "good.cfg"), write(PLAIN.replace("root=", "r="), "bad.cfg")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "no file was changed" in refusal("--in-place", good, bad)
    # This name has no room for a suffix, so the failure comes after the first file has been replaced.
    long = write(PLAIN, "x" * 255)
    assert "File name too long; no file was changed" in refusal("--in-place", good, long)
    with pytest.raises(XenveilError, match="not a regular file"):
        outputs.replace_all({good: b"new", Path(os.devnull): b"new"})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before | {long: PLAIN.encode()}


def test_host_decides_on_khide(make_host, write, capsys, monkeypatch):
    # Only root may ask a host, and this one is made of files.
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    amd = make_host("no_vmx")
    assert protection_on(make_host(), []).layers == USUAL
    protection = protection_on(amd, [])
    assert (protection.layers, "leaving out khide" in capsys.readouterr().err) == ([*USUAL[:3], *USUAL[4:6]], True)
    with pytest.raises(XenveilError, match="to drop that, add --without khide"):
        protect.convert(write(f"{PLAIN}type = 'pvh'\nkhide = 1\n"), Wishes(protection, Path(NEWEST)), [], amd)
    with pytest.raises(XenveilError, match=r"cannot give kaslr: .*install xenveil-hypervisor"):
        protection_on(make_host("stock_xen"), [])


def test_host_without_mbec_keeps_khide(make_host, write, capsys, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    host = make_host(integrity="no_mbec")
    protection = protection_on(host, [])
    assert (protection.layers, "leaving out integrity: " in capsys.readouterr().err) == (USUAL[:-1], True)
    asking = write(f"{PLAIN}type = 'pvh'\nkhide = 1\nintegrity = 1\n")
    with pytest.raises(XenveilError, match="to drop that, add --without integrity"):
        protect.convert(asking, Wishes(protection, Path(NEWEST)), [], host)


def test_kernel_without_integrity_keeps_khide(write, tmp_path):
    tiny_kernels.write_without_integrity(tmp_path / "vmlinuz")
    done = xenveil("protect", write(PLAIN), "--boot-files", tmp_path)
    assert "leaving out integrity: the kernel does not support" in done.stderr
    assert (requested(done.stdout)[1], "integrity = 0\n" in done.stdout) == (USUAL[:-1], True)


def test_guest_too_small_for_the_kernel_is_refused(write, tmp_path):
    shutil.copy(tiny_kernels.write(tmp_path, bss_size=80 << 20) / "ours", tmp_path / "vmlinuz")
    assert "memory" in refusal(write(PLAIN.replace("512", "64")), "--boot-files", tmp_path)


OWN_LINES = (
    "vcpus = 2",
    "vif = [ 'bridge=br0', # uplink\n  '' ]",
    "disk = [\n '/dev/a,,xvda',\n]",
    "disk += ['/b,,xvdb']",
)
BOOT_LINES = (
    *("bootloader = 'pygrub'", "bootloader_args = [ '-q',\n '--entry=1' ]", "builder='generic'", "type = 'pv'"),
    *("kernel = '/boot/a'", "kernel += '.gz'", "ramdisk='/boot/b'", "on_crash = 'destroy'", "kaslr = 'base'"),
    *("extra = 'quiet'", "extra += ' a=1'", "root = '/dev/xvda  ro'", "khide = 0", "integrity = 0"),
)


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_of_an_xl_config_keeps_its_comments_and_other_keys(write, tmp_path, seed):
    draw, wishes = random.Random(seed), Wishes(Protection(), Path(NEWEST), "/dev/xvda")
    for _ in range(50):
        lines = ["name='a'", "memory = 512", *draw.sample(OWN_LINES + BOOT_LINES, draw.randrange(15))]
        draw.shuffle(lines)
        ends = ("\n", ";", " ; ", "\n\n  ", " # note {}\n", "\n# kernel = 'note {}'\n")
        old = "".join(line + draw.choice(ends).format(number) for number, line in enumerate(lines))
        new = protect.convert(write(old), wishes, [], Host(tmp_path)).new
        assert protect.convert(write(new), wishes, [], Host(tmp_path)).new == new, old
        assert re.findall("note [0-9]+", new.decode()) == re.findall("note [0-9]+", old), old
        assert all(line in new.decode() for line in lines if line in OWN_LINES), old
        before, after = (xl_syntax.resolve(xl_syntax.parse(text)) for text in (old.encode(), new))
        assert after["disk"].value[:-1] == (before["disk"].value if "disk" in before else []), old
