# SPDX-License-Identifier: MIT
"""What 'xenveil driver-domain' writes and refuses, and the order that 'start' finds."""

import gzip
import json
import lzma
import os
import random
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest

from support import BUILD, BUSYBOX, TOP
from xenveil import LAYERS, XenveilError
from xenveil.commands import sequencer
from xenveil.config import xl_syntax
from xenveil.ramdisk import images, installation, module_files, reader, wifi
from xenveil_lab.common import tool

ALL_BUT_FLARE = dict.fromkeys(LAYERS, (True, "yes")) | {"flare": (False, "no")}


@pytest.fixture
def modules(tmp_path):
    """A tree of links to the built modules. A test that changes a file must remove its link first."""
    (built,) = BUILD.glob("guest/lib/modules/*")
    return shutil.copytree(built, tmp_path / "modules", copy_function=os.symlink)


def replace(link, data):
    link.unlink()
    link.write_bytes(data)


def xenveil(*arguments):
    return subprocess.run([BUILD / "bin/xenveil", *arguments], capture_output=True, text=True, timeout=120)


def make(kind, folder, *options):
    done = xenveil("driver-domain", kind, "-o", folder, *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def keys(path):
    return {key: each.value for key, each in xl_syntax.resolve(xl_syntax.parse(path.read_bytes())).items()}


def verdicts(report):
    return {name: (layer["requested"], layer["result"]) for name, layer in report["layers"].items()}


def drivers(initrd):
    names = tool(BUSYBOX, "cpio", "-t", data=initrd.read_bytes()).decode().split()
    return [name.partition("-")[2].removesuffix(".ko") for name in names if name.endswith(".ko")]


@pytest.mark.parametrize(
    ("kind", "some"),
    [
        ("net", {"xen-netback", "bridge", "e1000e"}),
        ("firewall", {"xen-netback", "xen-netfront", "nft_masq"}),
        ("storage", {"xen-blkback", "nvme"}),
        ("usb", {"xen-blkback", "xhci-pci", "usb-storage", "usbip-host"}),
    ],
)
@pytest.mark.xen
def test_each_kind_asks_for_every_layer_and_would_get_it(tmp_path, kind, some):
    folder = tmp_path / 'a "new"\\ $(folder)'
    make(kind, folder)
    report = json.loads(xenveil("check", "--json", folder / f"{kind}.cfg").stdout)
    assert report["ok"]
    assert verdicts(report) == ALL_BUT_FLARE
    assert "flare" not in keys(folder / f"{kind}.cfg")["cmdline"]
    assert keys(folder / f"{kind}.cfg")["kernel"] == str(folder / f"{kind}.vmlinuz")
    assert some <= set(drivers(folder / f"{kind}.initrd"))
    assert "ext4" not in drivers(folder / f"{kind}.initrd")
    assert {(folder / f"{kind}.{part}").stat().st_mode & 0o777 for part in ("vmlinuz", "initrd")} == {0o600}


@pytest.mark.xen
def test_options_reach_the_config(tmp_path):
    make("net", tmp_path, *"--name lan --pci 03:00.0 --without khide,fgkaslr,flare --driver tun --period 5".split())
    config = keys(tmp_path / "lan.cfg")
    assert [config[key] for key in ("name", "type", "pci", "kaslr", "khide", "integrity")] == [
        "lan",
        "hvm",
        ["03:00.0,seize=1"],
        "base",
        "0",
        "0",
    ]
    assert config["cmdline"].endswith("require=kaslr,diversity,lazarus,adelie flare=off adelie.period_ms=5")
    assert "tun" in drivers(tmp_path / "lan.initrd")


@pytest.mark.xen
def test_qemu_emulates_no_card_display_or_keyboard(tmp_path):
    make("net", tmp_path, "--pci", "03:00.0", "--vif", "bridge=xenbr0")
    config = keys(tmp_path / "net.cfg")
    assert (config["vif"], config["vga"], config["vnc"]) == (["bridge=xenbr0,type=vif"], "none", "0")
    assert config["device_model_args_hvm"] == ["-machine", "i8042=off"]


@pytest.mark.xen
def test_new_image_is_made_as_the_old_one_was(tmp_path):
    (networks := tmp_path / "wifi.conf").write_text('network={\nssid="home"\npsk="open sesame"\n}\n')
    networks.chmod(0o600)
    make("net", tmp_path, "--wifi", networks, "--driver", "tun")
    recipe = images.Recipe.of(reader.read(tmp_path / "net.initrd"))
    assert (recipe.kind, recipe.routes, recipe.wifi) == ("net", True, wifi.config_from(networks))
    assert recipe.drivers == drivers(tmp_path / "net.initrd")[:-2]


@pytest.mark.qemu
def test_drivers_are_found_by_a_devices_alias():
    (folder,) = BUILD.glob("lab/debian-dom0/lib/modules/*")
    modules = module_files.ModuleFiles(folder)
    assert modules.for_device("pci:v000010ECd00008168sv00001043sd00008677bc02sc00i00") == ["realtek", "r8169"]
    wireless = modules.for_device("pci:v00008086d00002723sv00008086sd00000084bc02sc80i00")
    assert {"iwlwifi", "iwlmvm", "mac80211", "ccm", "cmac"} <= {path.stem for path in modules.in_order(wireless)}
    assert modules.for_device("pci:v0000FFFEd0000FFFEsv00000000sd00000000bcFFsc00i00") == []


@pytest.mark.parametrize(("without", "ending"), [("lazarus", " lazarus=off pti=off"), ("lazarus,flare", " flare=off")])
@pytest.mark.xen
def test_pti_goes_off_only_for_flare_alone(tmp_path, without, ending):
    make("net", tmp_path, "--without", without)
    config = tmp_path / "net.cfg"
    assert keys(config)["cmdline"].endswith(ending)
    assert (",flare," in keys(config)["cmdline"]) == (without == "lazarus")
    assert "pti=off" not in xenveil("check", config).stdout
    config.write_text(config.read_text().replace(" pti=off", ""))
    assert ("add pti=off" in xenveil("check", config).stdout) == (without == "lazarus")


@pytest.mark.xen
def test_edited_config_survives_a_new_image(tmp_path):
    make("net", tmp_path)
    first = (tmp_path / "net.cfg").read_text()
    assert "differs" not in make("net", tmp_path)
    (tmp_path / "net.cfg").write_text(first + "vcpus = 2\n")
    assert "net.cfg.new" in make("net", tmp_path, "--driver", "tun")
    assert (tmp_path / "net.cfg").read_text() == first + "vcpus = 2\n"
    assert '--driver: "tun"' in (tmp_path / "net.cfg.new").read_text()
    assert "tun" in drivers(tmp_path / "net.initrd")


@pytest.mark.xen
def test_compressed_modules_give_the_same_image(modules, tmp_path):
    packers = {
        "xz": partial(lzma.compress, preset=0),
        "gz": partial(gzip.compress, compresslevel=1),
        "zst": lambda data: tool("zstd", data=data),
    }
    index = (modules / "modules.dep").read_text()
    for name, (suffix, pack) in zip(("bridge", "llc", "e1000"), packers.items(), strict=True):
        (path,) = modules.rglob(f"{name}.ko")
        path.with_suffix(f".ko.{suffix}").write_bytes(pack(path.read_bytes()))
        path.unlink()
        index = index.replace(f"/{name}.ko", f"/{name}.ko.{suffix}")
    replace(modules / "modules.dep", index.encode())
    make("net", tmp_path / "plain")
    make("net", tmp_path / "packed", "--modules", modules)
    assert (tmp_path / "plain/net.initrd").read_bytes() == (tmp_path / "packed/net.initrd").read_bytes()


PACKERS = {"gz": "gzip -1", "xz": "xz -0", "zst": "zstd"}


@pytest.mark.parametrize("suffix", PACKERS)
def test_packed_module_is_read_up_to_the_limit(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(module_files, "MAX_SIZE", 2 << 20)
    path, packed = tmp_path / f"table.ko.{suffix}", tool(*PACKERS[suffix].split(), data=bytes(1 << 20))
    path.write_bytes(packed * 2)
    assert module_files.read(path) == bytes(2 << 20)
    for data, cause in (packed * 3, "limit of 2 MiB"), (packed[:-1], "corrupt"), (b"", "corrupt"):
        path.write_bytes(data)
        with pytest.raises(XenveilError, match=cause):
            module_files.read(path)


@pytest.mark.parametrize(("running", "chosen"), [(None, "4.20"), ("4.9", "4.9"), ("5.0", "4.20")])
def test_xl_is_that_of_the_running_xen_or_else_the_newest(tmp_path, monkeypatch, running, chosen):
    for folder in "usr/sbin", "usr/lib/xen-common/bin", "usr/lib/xen-4.9/bin", "usr/lib/xen-4.20/bin":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "xl").touch(0o755)
    monkeypatch.setattr(installation, "roots", lambda: [tmp_path])
    monkeypatch.setattr(installation, "running_series", lambda: running)
    assert installation.find("xl", "xen-utils") == tmp_path / f"usr/lib/xen-{chosen}/bin/xl"


@pytest.mark.parametrize(("layer", "mark"), [("adelie", b".rodata..adelie"), ("diversity", b"diversified=Y")])
@pytest.mark.xen
def test_driver_that_the_domain_would_refuse_is_named(modules, tmp_path, layer, mark):
    (path,) = modules.rglob("e1000.ko")
    replace(path, path.read_bytes().replace(mark, mark[:-1] + b"N"))
    done = xenveil("driver-domain", "net", "-o", tmp_path / "out", "--modules", modules)
    assert done.returncode == 1
    assert re.search(f"e1000 .*--without {layer}$", done.stderr)
    make("net", tmp_path / "out", "--modules", modules, "--without", layer)


DEBIAN = BUILD / "lab/debian-6.12"


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        (["--kernel", DEBIAN / "vmlinuz"], 1, "add --without fgkaslr,diversity,khide,lazarus,flare,adelie,integrity"),
        (["--kernel", "/absent"], 1, "check the path"),
        (["--modules", "/absent"], 1, "--modules"),
        (["--modules", DEBIAN / "lib/modules/*"], 1, "is not for Linux"),
        (["--driver", "absent"], 1, "has no driver 'absent'"),
        (["--vif", "bridge=a\nkhide = 0"], 1, "printable"),
        (["--without", "adelie", "--period", "5"], 1, "no meaning"),
        (["--vif", "brdge=x"], 1, 'write "bridge=VALUE"'),
        (["--pci", "banana"], 1, "no PCI address"),
        (["--memory", "16"], 1, "--memory 128 or more"),
        (["-o", "/etc/xen/auto/"], 1, "write to /etc/xenveil/auto"),
        (["--wifi", "/absent"], 1, "check the path"),
        (["--name", "Domain-0"], 1, "dom0's name"),
        (["--name", "../up"], 2, "start with a letter"),
        (["--period", "0"], 2, "milliseconds"),
    ],
)
@pytest.mark.xen
def test_refusal_leaves_nothing(tmp_path, options, status, complaint):
    if str(options[-1]).endswith("/*"):
        options = [*options[:-1], *options[-1].parent.iterdir()]
    done = xenveil("driver-domain", "net", "-o", tmp_path / "a/b", *options)
    assert (done.returncode, complaint in done.stderr, list(tmp_path.iterdir())) == (status, True, []), done.stderr


def write_config(folder, name, backends):
    specs = [f"mac=00:16:3e:00:00:01, backend={each}" for each in backends]
    disks = ["backend=0,vdev=xvda,target=/a,backend=part of the path"]
    text = f'name = "{name}"\nkernel = "/k"\nvif = {json.dumps(specs)}\ndisk = {json.dumps(disks)}\n'
    (folder / f"{name}.cfg").write_text(text)


@pytest.mark.parametrize("seed", range(20))
def test_every_backend_comes_before_its_clients(tmp_path, seed):
    draw = random.Random(seed)
    names = draw.sample("abcdefghij", 10)
    needs = {name: draw.sample(names[:at], draw.randint(0, min(at, 3))) for at, name in enumerate(names)}
    for name, backends in needs.items():
        write_config(tmp_path, name, backends)
    guests = sequencer.of_configs([tmp_path, tmp_path / "a.cfg"], 1)
    order = guests.order()
    assert (sorted(order), guests.failures) == (sorted(names), [])
    assert all(order.index(backend) < order.index(name) for name in names for backend in needs[name])


def test_cycle_and_unreadable_config_hold_up_only_themselves(tmp_path):
    for name, backends in {"a": ["b"], "b": ["a"], "own": ["own"], "other": []}.items():
        write_config(tmp_path, name, backends)
    (tmp_path / "c.cfg").write_bytes(b'name = "c"\r\n')
    guests = sequencer.of_configs([tmp_path], 1)
    assert ["CRLF" in failure for failure in guests.failures] == [True]
    assert sorted(guests.order()) == ["a", "b", "other", "own"]


def test_folder_without_a_config_says_so(tmp_path):
    (tmp_path / "app.conf").touch()
    guests = sequencer.of_configs([tmp_path], 1)
    assert list(guests.start()) == list(guests.stop(False)) == [f"{tmp_path} has no *.cfg."]


def test_closed_folder_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "closed").mkdir(0)
    script = "import pathlib, xenveil.commands.sequencer as s; s.of_configs([pathlib.Path('closed')], 1)"
    unprivileged = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    environment = {**os.environ, "PYTHONPATH": str(BUILD / "bin/xenveil")}
    done = subprocess.run(
        [*unprivileged, sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert b"cannot read the folder 'closed': Permission denied; use sudo" in done.stderr


@pytest.mark.qemu
def test_guests_initrd_has_its_drivers_and_nothing_of_this_machines(tmp_path):
    assert xenveil("initrd", "-o", tmp_path / "initrd", "--driver", "tun").returncode == 0
    assert (tmp_path / "initrd").stat().st_mode & 0o777 == 0o600
    assert {"xen-blkfront", "ext4", "tun"} <= set(drivers(tmp_path / "initrd"))
    assert b"\netc" not in tool(BUSYBOX, "cpio", "-t", data=(tmp_path / "initrd").read_bytes())
    done = xenveil("initrd", "-o", tmp_path / "other", "--driver", "absent")
    assert (done.returncode, "has no driver" in done.stderr, (tmp_path / "other").exists()) == (1, True, False)


@pytest.mark.qemu
def test_example_asks_for_every_layer():
    example = TOP / "driver-domain/example/app.cfg"
    report = json.loads(xenveil("check", "--json", "--kernel", BUILD / "guest/vmlinuz", example).stdout)
    assert report["ok"]
    assert verdicts(report) == ALL_BUT_FLARE
