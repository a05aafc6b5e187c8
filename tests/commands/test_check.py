# SPDX-License-Identifier: MIT
"""xenveil check gives the right answer, or names the cause."""

import gzip
import json
import os
import re

import pytest

from support import BUILD, images, not_kernels, tiny_kernels
from xenveil.commands import check
from xenveil.xen.host import Host
from xenveil_lab import Kernel

# The fixture "run" puts the folder of the tiny kernels in place of this one.
TINY = "/tiny-kernels"
KERNEL, DEBIAN = f"{TINY}/ours", f"{TINY}/distribution"
REQUIRE = "xenveil.require=kaslr,fgkaslr,diversity,khide,lazarus,flare"
XL = f"""\
name = "work"
type = "pvh"
kernel = "{KERNEL}"
cmdline = "console=hvc0 {REQUIRE}"
memory = 1024
kaslr = "function"
khide = 1
"""
XML = f"""\
<domain type='xen' xmlns:xen='http://libvirt.org/schemas/domain/xen/1.0'>
  <name>work</name>
  <memory unit='GiB'>1</memory>
  <os>
    <type>xenpvh</type>
    <kernel>{KERNEL}</kernel>
    <cmdline>console=hvc0 {REQUIRE}</cmdline>
  </os>
  <xen:commandline>
    <xen:arg value='xenveil.kaslr=function'/>
    <xen:arg value='xenveil.khide=1'/>
  </xen:commandline>
</domain>
"""


def changed(config, old, new):
    assert old in config
    return config.replace(old, new)


def xl(old, new):
    return changed(XL, old, new)


def xml(old, new):
    return changed(XML, old, new)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return tiny_kernels.write(tmp_path_factory.mktemp("kernels"), code_size=3 << 19, bss_size=24 << 20)


@pytest.fixture
def run(tmp_path, kernels):
    """Returns the report and its text, on a machine without Xen unless a host is given."""

    def run(config, kernel=None, host=None):
        path = tmp_path / "guest.cfg"
        path.write_bytes(os.fsencode(config.replace(TINY, str(kernels))) if isinstance(config, str) else config)
        report = check.collect(path, kernel, host or Host(tmp_path))
        return report, "\n".join(check.render(report))

    return run


HVM = xl('"pvh"', '"hvm"')
HVM_KHIDE = changed(changed(HVM, 'kaslr = "function"\n', ""), "fgkaslr,", "")
HVM_DISK = 'name = "work"\ntype = "hvm"\nmemory = 1024\nkhide = 1\n'

GOOD = {
    "xl": XL,
    "odd spacing": XL.replace(" = ", "\t =  ").replace("\n", " ;\n\n"),
    "no last newline": XL.rstrip(),
    "anything in a comment": XL + "# \u201ccaf\u00e9\u201d \udcff\r\n",
    "empty ramdisk": XL + 'ramdisk = ""\n',
    "quoted number": xl("khide = 1", "khide = '1'"),
    "appended": xl('"function"', '"func"; kaslr += "tion"'),
    "root and extra": xl("cmdline", 'root = "/dev/nfs ro"\nextra'),
    "as libvirt passes them": xl('kaslr = "function"', 'kaslr = "off"; device_model_args = ["xenveil.kaslr=function"]'),
    "quoted for Linux": xl(REQUIRE, REQUIRE.replace("=", '=\\"') + '\\" lazarus=off lazarus=on cloudflare.id=1'),
    "xml": XML,
    "xml from Windows": "\ufeff" + XML.replace("\n", "\r\n"),
    "xml with another prefix": XML.replace("xen:", "x:").replace(":xen=", ":x="),
    "xml with metadata": xml("<os>", "<metadata><n:xenveil xmlns:n='urn:n'/></metadata><os>"),
}


@pytest.mark.parametrize("config", GOOD.values(), ids=GOOD)
def test_good_config_gets_every_layer(run, make_host, config):
    report, _ = run(config, host=make_host())
    assert (report["ok"], report["name"], report["type"], report["findings"]) == (True, "work", "pvh", [])
    for layer in REQUIRE.partition("=")[2].split(","):
        assert report["layers"][layer] == {"requested": True, "result": "yes", "detail": ""}


INTEGRITY = xl(REQUIRE, f"{REQUIRE},integrity") + "integrity = 1\n"
INTEGRITY_XML = changed(
    xml(REQUIRE, f"{REQUIRE},integrity"),
    "</xen:commandline>",
    "<xen:arg value='xenveil.integrity=1'/></xen:commandline>",
)


@pytest.mark.parametrize("config", [INTEGRITY, changed(INTEGRITY, '"pvh"', '"hvm"'), INTEGRITY_XML])
def test_integrity_is_given_only_by_a_host_with_mbec(run, make_host, config):
    report, text = run(config, host=make_host())
    assert (report["ok"], report["findings"], report["layers"]["integrity"]["result"]) == (True, [], "yes"), text
    report, text = run(config, host=make_host(integrity="no_mbec"))
    assert (report["failed"], "mode-based execute control" in text) == (["integrity"], True)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (changed(INTEGRITY, "khide = 1\n", ""), "integrity builds on khide; set khide = 1"),
        (changed(INTEGRITY, "integrity = 1\n", ""), "the config does not give it; set integrity = 1"),
        (changed(INTEGRITY_XML, "integrity=1", "integrity=0"), "set <xen:arg value='xenveil.integrity=1'/>"),
        (INTEGRITY + "nestedhvm = 1\n", "nestedhvm"),
        (INTEGRITY + "khide_memory = 4\n", "of code and constants, so it panics; raise khide_memory"),
    ],
)
def test_integrity_that_the_config_rules_out(run, config, reason):
    report, _ = run(config)
    assert ("integrity" in report["failed"], reason in report["layers"]["integrity"]["detail"]) == (True, True)


def test_kernel_may_have_khide_without_integrity(run, tmp_path):
    report, text = run(INTEGRITY, tiny_kernels.write_without_integrity(tmp_path / "older"))
    assert (report["failed"], "CONFIG_XENVEIL_INTEGRITY=y" in text) == (["integrity"], True)


@pytest.mark.qemu
def test_real_kernels(run, make_host):
    ours, debian = xl(KERNEL, str(BUILD / "guest/vmlinuz")), xl(KERNEL, str(Kernel("debian-6.1").folder / "vmlinuz"))
    report, text = run(ours, host=make_host())
    assert (report["ok"], report["findings"]) == (True, []), text
    assert "raise khide_memory" in run(ours + "khide_memory = 4\n")[0]["layers"]["khide"]["detail"]
    assert "bare ELF" in run(changed(ours, "vmlinuz", "vmlinux"))[0]["layers"]["kaslr"]["detail"]
    assert run(debian)[0]["failed"] == ["fgkaslr", "diversity", "khide", "lazarus", "flare"]


@pytest.mark.parametrize(
    "config", [HVM + 'pci = ["01:00.0"]\n', HVM_KHIDE, xml("xenpvh", "hvm")], ids=["xl", "khide alone", "xml"]
)
def test_hvm_guest_with_a_kernel_gets_what_it_asks_for(run, make_host, config):
    report, _ = run(config, host=make_host())
    assert (report["ok"], report["type"], report["findings"]) == (True, "hvm", [])
    assert [report["layers"][layer]["result"] for layer in ("kaslr", "khide")] == ["yes", "yes"]


# Each row has a config, the line to blame, and words of the cause and of the remedy.
FAULTY = [
    (XL.replace("\n", "\r\n"), 1, "CRLF", "dos2unix"),
    ("\ufeff" + XL, 1, "BOM", "without one"),
    (XL.encode("utf-16"), 1, "UTF-16", "UTF-8"),
    (XL.encode("utf-16-le"), 1, "UTF-16", "UTF-8"),
    (xl('"function"', "\u201cfunction\u201d"), 6, "smart quote", "plain"),
    (xl('"function"', '"function\u201d'), 6, "smart quote", "plain"),
    (xl('"function"', "\udc93function\udc94"), 6, "0x93 is not UTF-8", "plain quotes"),
    (xl("khide = 1", "khide\u00a0= 1"), 7, "no-break space", "plain space"),
    (xl('"function"', '"function\u200b"'), 6, "zero width space", "remove"),
    (xl('"function"', "function"), 6, '"function"', "in quotes"),
    (xl('"function"', '"function'), 6, "not closed", "add the quote"),
    (xl("khide = 1", "khide = True"), 7, '"True"', "True as 1"),
    (xl("kaslr =", "KASLR ="), 6, '"KASLR"', "lower case"),
    (xl("khide = 1", "khide: 1"), 7, '":"', "key = value"),
    (XL + "# the end", 8, "without a newline", "add one"),
    (XL + 'disk = ["a",\n"b"\n', 10, "end of the file", '"]"'),
    (XL + "a = " + "[" * 5000, 8, "limit of 32", "two"),
    (xl("kaslr =", "kalsr ="), 6, 'refuses the key "kalsr"', 'mean "kaslr"'),
    (XL + "khide_mem = 9\n", 8, 'refuses the key "khide_mem"', 'mean "khide_memory"'),
    (xl("khide =", "k_hide ="), 7, '"k_hide"', 'mean "khide"'),
    (xl("khide =", "xenveil.khide ="), 7, '"xenveil.khide"', 'mean "khide"'),
    *((xl('"work"', f'"{name}"'), 1, "its log", '245 bytes, and no "/"') for name in ("a/b", "\u00e4" * 123)),
    (xl("memory", "memroy"), 5, '"memroy"', 'mean "memory"'),
    *(
        (XL + f'vif = ["mac=00:16:3e:00:00:01, {part}"]\n', 8, "in vif", '"backend=VALUE"')
        for part in ("bakend=net", "backend = net", "Backend=net", "backend")
    ),
    *(
        (XL + f'disk = ["{spec}"]\n', 8, 'trusted" in disk', "xen_blkfront.trusted=0")
        for spec in ("untrusted,vdev=xvda,target=/a", "/a,raw,xvda,rw, trusted")
    ),
    (XL + "fgkaslr = 1\n", 8, '"fgkaslr"', 'kaslr = "function"'),
    (XL + "lazarus = 1\n", 8, '"lazarus"', "xenveil.require= in cmdline"),
    (xl('"function"', '"Function"'), 6, '"kaslr=Function"', '"base" or "off"'),
    (xl('"function"', '["function"]'), 6, "is a list", "single value"),
    (xl("khide = 1", "khide = 01"), 7, '"khide=01"', "1 or 0"),
    (XL + "khide_memory = 1025\n", 8, '"khide_memory=1025"', "1 to 1024"),
    (xl("= 1024", '= "1G"'), 5, '"1G"', "without a unit"),
    (xl('"pvh"', '"PVH"'), 2, '"PVH"', "hvm, pv, pvh"),
    (XL + 'builder = "hvm"\n', 8, "contradicts", "remove builder"),
    (XL + f'extra = "{REQUIRE}"\n', 8, "ignores extra", "move its text"),
    (XL + 'device_model_args = ["kaslr=base"]\n', 8, '"kaslr=" is no setting', "xenveil.kaslr="),
    (xl(KERNEL, f"{TINY}/no-pvh"), None, "cannot boot as a PVH guest", "CONFIG_XEN_PVH=y"),
    (XL + 'pci = ["01:00.0"]\n', 8, "no PCI device", "hvm"),
    (HVM_DISK + 'cmdline = "quiet"\n', 5, "without a kernel", "boot menu"),
    (xl("require=", "requires="), 4, '"xenveil.requires"', 'mean "xenveil.require"'),
    (xl("khide,", "khdie,"), 4, "no layer", 'mean "khide"'),
    (xl("khide,", "khide, "), 4, '"lazarus,flare"', "without spaces"),
    (xl("hvc0 ", "hvc0"), 4, 'value of "console"', "add a space"),
    (xl("hvc0 ", "hvc0 -- "), 4, "goes to init", "move it"),
    (xl("hvc0", "hvc0 " + "x" * 2048), 4, "2,047 bytes", "shorten"),
    (xl("hvc0", "hvc0 xenveil.khide=1"), 4, "ignores", "for the toolstack"),
    (xl("hvc0", "hvc0 flare=disable"), 4, '"flare=disable"', "on or off"),
    (xl("hvc0", "hvc0 khide.tables=readable"), 4, '"khide.tables=readable"', "on or off"),
    (xl("hvc0", "hvc0 adelie.period_ms=5ms"), 4, "ignores", "0 to 3600000"),
    (xl("hvc0", "hvc0 adelie.period=5"), 4, '"adelie.period"', 'mean "adelie.period_ms"'),
    (xl(KERNEL, "/"), 3, "not a file", "check the path"),
    (xml("'xenveil.khide=1'", "\u2018xenveil.khide=1\u2019"), 11, "smart quote", "plain"),
    (xml("xenveil.khide", "xenveil.khdie"), 11, "khdie", "the keys are"),
    (xml("xenveil.khide", "xenviel.khide"), 11, '"xenviel.khide=" is no setting', "xenveil.khide="),
    (xml("xenveil.khide", "-xenveil.khide"), 11, "left to QEMU", "xenveil.khide="),
    (xml("xen:commandline", "xen:commandLine"), 10, "libvirt drops", "directly under"),
    (xml("domain/xen/1.0", "domain/qemu/1.0"), 10, "libvirt drops", "domain/xen/1.0"),
    (xml("<os>", "<os><khide/>"), 4, "drops this <khide>", "xen:arg"),
    (xml("xmlns:xen=", "xmlns:x="), 9, "not declared", "xmlns:xen="),
    (xml("'xen' ", "'kvm' "), 1, "no Xen guest", "type='xen'"),
    (xml("xenpvh", "pvh"), 5, '"pvh"', "xenpvh"),
    (xml("GiB", "GiG"), 3, "size", "MiB"),
    (xml("</os>", "</so>"), 8, "broken", "mismatched tag"),
    ('<!DOCTYPE d [<!ENTITY a "b">]>' + XML, 1, "entity", "write its text"),
    (xml("<os>", "<a>" * 5000), 4, "limit of 64", "close"),
]


@pytest.mark.parametrize(("config", "line", "cause", "remedy"), FAULTY, ids=[row[2] for row in FAULTY])
def test_fault_is_named_with_its_line(run, config, line, cause, remedy):
    report, text = run(config)
    errors = [each for each in report["findings"] if each["kind"] == "error" and each["line"] == line]
    assert not report["ok"]
    assert any(cause in each["message"] and remedy in each["message"] for each in errors), text


@pytest.mark.parametrize(("values", "warns"), [("off", True), ("N", True), ("on", False), ("off 1", False)])
def test_readable_tables_are_warned_of(run, values, warns):
    report, text = run(xl("hvc0", " ".join(["hvc0", *(f"khide.tables={value}" for value in values.split())])))
    assert report["ok"]
    assert ("a reader can find every function" in text) == warns


DENIED = [
    (xl('type = "pvh"\n', ""), "kaslr", 'PV guests; set type = "pvh"'),
    (xl('"pvh"', '"p"'), "lazarus", "PV guest"),
    (XL + "pvshim = 1\n", "khide", "without pvshim"),
    (XL + "hap = 0\n", "khide", "remove hap = 0"),
    (XL + "nestedhvm = 1\n", "khide", "nestedhvm"),
    (XL + 'altp2m = "External"\n', "khide", "altp2m key"),
    (XL + "khide_memory = 1\n", "khide", "raise khide_memory"),
    (XL + "khide = 0\n", "khide", "set khide = 1"),
    (xl('"function"', '"base"'), "fgkaslr", 'set kaslr = "function"'),
    (xl("hvc0", "hvc0 nokaslr"), "kaslr", "nokaslr"),
    (xl("hvc0", "hvc0 mem=32M"), "kaslr", "no room"),
    (xl("memory = 1024\n", ""), "kaslr", "no room"),
    (xl("hvc0", "hvc0 lazarus=0"), "lazarus", "has lazarus=off"),
    (xl(KERNEL, DEBIAN), "fgkaslr", "no shuffle plan"),
    (xl(KERNEL, DEBIAN), "flare", "CONFIG_XENVEIL_FLARE=y"),
    (xl(KERNEL, f"{TINY}/elf"), "kaslr", "bare ELF"),
    (xl(KERNEL, DEBIAN), "khide", "CONFIG_XENVEIL_KHIDE=y"),
    (xml("khide=1", "khide=0"), "khide", "set <xen:arg value='xenveil.khide=1'/>"),
    (xl(KERNEL, __file__), "khide", "not a Linux kernel"),
    (HVM_DISK + 'kaslr = "base"\n', "kaslr", "own disk"),
    (HVM_DISK + "altp2mhvm = 1\n", "khide", "remove the altp2mhvm key"),
    (HVM + 'bios = "ovmf"\n', "fgkaslr", "remove bios="),
    *((HVM + f'firmware = "{name}"\n', "kaslr", "remove firmware=") for name in ("uefi", "u", "OVMF")),
    (changed(HVM, KERNEL, "/usr/lib/xen/boot/hvmloader"), "kaslr", "own disk"),
    (xl(f'kernel = "{KERNEL}"', 'firmware = "pvgrub64"'), "kaslr", "is GRUB"),
    (HVM_KHIDE + 'bios_path_override = "/bios"\n', "khide", "remove bios_path_override="),
    (changed(HVM_KHIDE, "hvc0", "hvc0 nokaslr"), "khide", "remove that word"),
    (changed(HVM, "1024", "160") + 'vga = "qxl"\n', "kaslr", "raise memory="),
    (xml("xenpvh</type>", "hvm</type><loader type='pflash'/>"), "kaslr", "remove <loader>"),
    (xml("<type>xenpvh", "<type machine='xenpvh'>xen"), "kaslr", "<type>xenpvh"),
    (xml("<os>", "<features><hap state='off'/></features><os>"), "khide", "<hap state='off'/>"),
    (xml("<os>", "<currentMemory>32768</currentMemory><os>"), "kaslr", "no room"),
]


@pytest.mark.parametrize(("config", "layer", "reason"), DENIED, ids=[row[2] for row in DENIED])
def test_layer_that_would_not_be_in_force(run, config, layer, reason):
    report, _ = run(config)
    assert (report["ok"], layer in report["failed"]) == (False, True)
    assert reason in report["layers"][layer]["detail"]


@pytest.mark.parametrize("keys", ['firmware = "bios"', 'bios = "ovmf"; firmware = "seabios"'])
def test_firmware_that_comes_to_seabios_is_no_obstacle(run, keys):
    assert run(HVM + keys)[0]["ok"]


def test_hvmloader_as_a_kernel_is_a_boot_from_disk(run, make_host):
    report, text = run('name = "a"; builder = "hvm"; kernel = "/usr/lib/xen/boot/hvmloader"', host=make_host())
    assert (report["ok"], "boots from its own disk" in text) == (True, True), text


@pytest.mark.qemu
def test_file_that_is_no_kernel_is_named(run, tmp_path):
    not_kernels.write(tmp_path)
    for name, words in not_kernels.WORDS.items():
        path = tmp_path / name
        plain = f"name = 'a'; type = 'pvh'; memory = 256; kernel = '{path}'\n"
        said = [images.xenveil("inspect", path).stderr]
        for config, layer in ("kaslr = 'base'", "kaslr"), ("extra = 'xenveil.require=lazarus'", "lazarus"):
            report, _ = run(plain + config)
            assert report["failed"] == [layer]
            said.append(report["layers"][layer]["detail"])
        assert all(word in text for word in words for text in said), said
        assert run(plain)[0]["ok"] == name.endswith("grub")


@pytest.mark.parametrize(
    ("words", "result"),
    [("", "no"), ("lazarus=off", "yes"), ("flare=on", "yes"), ("xenveil.require=flare", "yes")],
)
def test_flare_is_on_by_default_only_without_lazarus(run, words, result):
    report, text = run(xl(REQUIRE, f"xenveil.require=kaslr,fgkaslr,khide {words}"))
    assert (report["ok"], report["layers"]["flare"]["result"]) == (True, result)
    assert ("flare      off\n" in text) == (result == "no")


def test_what_goes_to_init_is_not_required(run):
    assert not run(xl(REQUIRE, "-- xenveil.require=adelie"))[0]["layers"]["adelie"]["requested"]


@pytest.mark.qemu
def test_image_from_randomize_needs_the_room_that_it_names(run, high_image, tmp_path):
    image, said = high_image
    room = int(re.search(r"needs 512 MiB, in which a ramdisk of up to (\d+) MiB fits", said)[1])
    for memory, size, words in (512, room, None), (512, 160, "beside its ramdisk"), (256, 1, "for the kernel;"):
        with (tmp_path / "initrd").open("wb") as file:
            file.truncate(size << 20)
        report, text = run(f"name='a'; type='pvh'; memory={memory}; kernel='{image}'; ramdisk='{file.name}'")
        assert report["ok"] == (not words), text
        assert not words or (words in text and f"randomize --memory {memory}" in text)
    assert "raise memory= above" in run(f"name='a'; type='pvh'; kernel='{KERNEL}'")[1]


def test_ramdisk_takes_its_unpacked_room(run, tmp_path):
    config = xl("1024", "48") + f'ramdisk = "{tmp_path}/initrd"\n'
    for size, fits in (1, True), (8, False):
        (tmp_path / "initrd").write_bytes(gzip.compress(bytes(size << 20), 1))
        assert run(config)[0]["ok"] == fits


def test_image_from_randomize_needs_no_key_and_takes_none(run, kernels, tmp_path):
    image = images.randomize(kernels / "ours", tmp_path / "image")
    config = xl(KERNEL, str(image))
    assert "already randomized" in run(config)[0]["layers"]["kaslr"]["detail"]
    report, _ = run(changed(config, '"function"', '"off"'))
    assert (report["ok"], report["layers"]["kaslr"]["result"]) == (True, "yes")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (xl(REQUIRE, ""), "add xenveil.require=kaslr,fgkaslr,khide"),
        (HVM_DISK, "readable copy of the kernel"),
        (XL + "memory = 512\n", "replaces the memory of line 5"),
        (XL + "maxmem = 512\n", "maxmem is below memory"),
        (XL + "dhcp = 'dhcp'\n", 'ignores the key "dhcp"'),
        ("name = 'a'; bootloader = 'pygrub'", "asks for no protection"),
        (
            f"name='a';type='pvh';kaslr='base';memory=512;kernel='{DEBIAN}';extra='xenveil.require=kaslr'",
            "ignores xenv",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_warning_does_not_fail(run, config, words):
    report, text = run(config)
    assert report["ok"], text
    assert any(each["kind"] == "warning" and words in each["message"] for each in report["findings"]), text


def test_it_says_what_it_cannot_know(run, kernels):
    for config in xl(f'kernel = "{KERNEL}"', 'bootloader = "pygrub"'), xl(KERNEL, "/srv/elsewhere/vmlinuz"):
        report, text = run(config)
        assert report["ok"]
        assert {name for name, layer in report["layers"].items() if layer["result"] != "unknown"} == {"integrity"}
        assert "--kernel" in text
        assert "cannot know: whether the host" in text
        assert run(config, kernels / "ours")[0]["layers"]["khide"]["result"] == "yes"
        assert "khide" in run(config, kernels / "distribution")[0]["failed"]
    assert "nested_hvm" in run(xml("<os>", "<cpu mode='host-passthrough'/><os>"))[1]


def test_in_dom0_the_host_counts(run, make_host):
    assert run(XL, host=make_host("no_altp2m"))[0]["failed"] == ["khide"]
    assert run(XL, host=make_host("stock_xen"))[0]["failed"] == ["kaslr", "fgkaslr", "khide"]
    assert run(XL, host=make_host(stock=True))[0]["failed"] == ["kaslr", "fgkaslr", "khide"]


def test_command_line(tmp_path, kernels):
    config = tmp_path / "a 'b\x1b.cfg"
    config.write_text(xl("work", "\x1b[31m$(c)").replace(TINY, str(kernels)))
    good = images.xenveil("check", config)
    assert (good.returncode, good.stderr) == (0, "")
    assert good.stdout.startswith("\\x1b[31m$(c) (PVH)\n")
    assert "\x1b" not in good.stdout

    config.write_text("kaslr = base\n")
    bad = images.xenveil("check", "--json", config)
    assert (bad.returncode, json.loads(bad.stdout)["findings"][0]["line"]) == (1, 1)
    assert images.xenveil("check").returncode == 2

    config.write_text("a = 1\n" * 10_001)
    for path, words in (
        (config, "10,000 lines"),
        ("/dev/zero", "limit of 1 MiB"),
        (kernels, "has no *.cfg and no *.xml"),
        (tmp_path / "none", "check the path"),
    ):
        refused = images.xenveil("check", path)
        assert (refused.returncode, words in refused.stdout + refused.stderr) == (1, True)
