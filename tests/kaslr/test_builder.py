# SPDX-License-Identifier: MIT
"""What the domain builder takes, what it refuses, and what it keeps secret."""

import gzip
import json

import pytest

from support import BUILD, XEN_SERIES, images, not_kernels
from support.probing import STOCK_TEXT, address_of, assert_healthy, assert_refused, audit, run_workload
from xenveil_lab import Guest, Kernel

pytestmark = pytest.mark.xen

CACHE = "/var/cache/xenveil/kernels"
PACKAGED = "/usr/lib/xenveil/kernels/test"


@pytest.fixture(scope="module")
def host(boot_host, tmp_path_factory):
    kernel = images.our_kernel()
    payload = images.payload(kernel)
    elf = payload[: images.elf_size(payload)]
    variants = {
        "truncated": kernel[: len(kernel) // 2],
        "truncated-elf": elf[: len(elf) // 2],
        "no-relocations": images.repack(kernel, elf),
        "elf": elf,
        "elf-and-relocations": payload,
        "short-stream": images.repack(kernel, payload[:-4000], claimed_size=len(payload)),
        "bomb": images.repack(kernel, b"\0" * 4096, claimed_size=1 << 31),
        "wild-relocation": images.repack(kernel, payload + b"\x00\x00\x00\xbf"),
        "scrambled": kernel[:100_000] + kernel[100_000:-200_000][::-1] + kernel[-200_000:],
        "inflating-ramdisk": gzip.compress(bytes(100 << 20), 1),
        "text": b"not a kernel\n" * 100,
        "lying-bomb": images.repack(kernel, payload[:64] + bytes(400 << 20), "zstd", claimed_size=1 << 20),
        "newer-plan": images.repack(kernel, images.with_plan_word(payload, 0, 2)),
        "bad-plan": images.repack(kernel, images.with_plan_word(payload, 3, 5)),
        "debian": (Kernel("debian-6.1").folder / "vmlinuz").read_bytes(),
        **{name: images.repack(kernel, payload, name) for name in images.COMPRESSORS},
    }
    folder = tmp_path_factory.mktemp("images")
    for name, data in variants.items():
        (folder / name).write_bytes(data)
    not_kernels.write(folder)
    images.randomize(BUILD / "guest/vmlinuz", folder / "randomized")
    files = {"/lab/images": folder, "/lab/debian-xl": BUILD / f"lab/stock-xen/usr/lib/xen-{XEN_SERIES}/bin/xl"}
    with boot_host("amd", files=files) as running:
        yield running


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({"type": "pv"}, "PV guests", 'type = "pvh"'),
        ({"pvshim": 1}, "PV guests", "without pvshim"),
        ({"kaslr": "yes"}, 'unknown setting "kaslr=yes"', '"base" or "off"'),
        ({"kaslr": 1}, 'unknown setting "kaslr=1"', '"base" or "off"'),
        ({"kaslr": ["base"]}, "kaslr is a list", "single value"),
        ({"khide": "on"}, 'unknown setting "khide=on"', "1 or 0"),
        ({"khide_memory": 5000}, "khide_memory=5000", "1 to 1024"),
        ({"device_model_args": ["xenveil.kalsr=base"]}, "kalsr", "the keys are"),
        ({"khide": 1}, "AMD", "kaslr still works"),
        ({"integrity": "on"}, 'unknown setting "integrity=on"', "1 or 0"),
        ({"integrity": 1}, "integrity builds on khide", "set khide = 1"),
        ({"args": "nokaslr"}, '"nokaslr"', "remove that word"),
        ({"memory": 32}, "no room", "raise memory="),
        ({"memory": 96, "ramdisk": "images/inflating-ramdisk"}, "no room", "raise memory="),
        ({"kernel": "images/truncated"}, "truncated", "copy or install it again"),
        ({"kernel": "images/truncated-elf"}, "truncated", "copy or install it again"),
        ({"kernel": "images/no-relocations"}, "no relocations", "CONFIG_RANDOMIZE_BASE=y"),
        ({"kernel": "images/elf"}, "no relocations", "bzImage"),
        ({"kernel": "images/elf-and-relocations"}, "bare ELF", "bzImage"),
        ({"kernel": "images/short-stream"}, "corrupt", "copy or install it again"),
        ({"kernel": "images/scrambled"}, "corrupt", "copy or install it again"),
        ({"kernel": "images/wild-relocation"}, "relocations are truncated or corrupt", "install the image again"),
        ({"kernel": "images/bomb"}, "512 MiB", "smaller"),
        ({"kernel": "images/text"}, "not a Linux kernel", "bzImage"),
        ({"kernel": "images/lying-bomb"}, "corrupt", "copy or install it again"),
        ({"kernel": "images/randomized"}, "already randomized", "the one that it was made from"),
        ({"kernel": "images/debian", "kaslr": "function"}, "no shuffle plan", 'use "base"'),
        ({"kernel": "images/newer-plan", "kaslr": "function"}, "newer format", "upgrade xenveil"),
        ({"kernel": "images/bad-plan", "kaslr": "function"}, "plan is corrupt", "install the image again"),
        *(({"kernel": f"images/{name}"}, *not_kernels.WORDS[name]) for name in ("pvh-grub", "unified", "unpacked")),
        ({"kaslr": "off", "kalsr": "base"}, 'no key "kalsr"', 'mean "kaslr"'),
        ({"xenveil.require": "khide"}, 'no key "xenveil.require"', "in cmdline"),
        ({"kaslr": "off", "device_model_args": ["kaslr=base"]}, "is no setting", "xenveil.kaslr="),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_refusal_names_cause_and_remedy(host, settings, cause, remedy):
    assert_refused(Guest(host, "refused", **{"kaslr": "base", **settings}), cause, remedy)


@pytest.mark.parametrize(
    ("required", "settings", "cause", "remedy"),
    [
        ("khide", {"kernel": "images/debian"}, "the kernel lacks it", "xenveil's guest kernel"),
        ("kaslr,lazarus", {"kernel": "images/debian", "kaslr": "base"}, '"lazarus", but the kernel lacks', "xenveil's"),
        ("kaslr", {"kernel": "images/debian"}, "does not give it", 'kaslr = "base"'),
        ("khide", {"kaslr": "base"}, "does not give it", "khide = 1"),
        ("integrity", {"kaslr": "base"}, "does not give it", "khide = 1 and integrity = 1"),
        ("adelie", {"type": "pv"}, "PV guests", 'type = "pvh"'),
        ("flare flare=off", {}, "has flare=off", "remove that"),
        ("khdie", {"kernel": "images/debian"}, '"khdie", but there is no such layer', "choose from"),
        ("lazarus", {"kernel": "images/pvh-grub"}, "is GRUB", "guest's own kernel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_required_layer_that_cannot_be_given(host, required, settings, cause, remedy):
    assert_refused(Guest(host, "refused", args=f"xenveil.require={required}", **settings), cause, remedy)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "images/debian", "kaslr": "base", "args": "xenveil.require=kaslr"},
        {"kernel": "images/randomized", "args": "xenveil.require=kaslr,fgkaslr,diversity,lazarus,flare,adelie"},
        {"kernel": "images/pvh-grub", "video_memory": 8},
    ],
    ids=lambda settings: settings["kernel"],
)
def test_guest_that_lacks_nothing_is_built(host, settings):
    guest = Guest(host, "content", **settings)
    created = guest.create("-p")
    guest.destroy()
    assert created.status == 0, created.output


def boot_menu(host, kernel, args):
    """xl takes any program for a boot loader if it writes out its choice, so a script stands in for a boot menu."""
    script = f"""#!/bin/sh
        for each; do case $each in --output=*) output=${{each#*=}} ;; esac; done
        cp /lab/{kernel} /tmp/chosen
        printf 'kernel /tmp/chosen\\0args {args}\\0' >"$output"
    """
    host.put("menu", script.encode())
    host.run("chmod +x menu; truncate -s 1M menu.img")
    return {"bootloader": "/lab/menu", "disk": ["/lab/menu.img,raw,xvda,ro"]}


def test_boot_menus_requirement_counts(host):
    guest = Guest(host, "menu", **boot_menu(host, "images/debian", "xenveil.require=khide"))
    assert_refused(guest, '"khide", but the kernel lacks it')


@pytest.mark.parametrize("compression", images.COMPRESSORS)
def test_every_compression_is_randomized(host, compression, long):
    guest = Guest(host, compression, kaslr="base", kernel=f"images/{compression}")
    if long:
        with guest:
            assert address_of(guest, "_stext") != STOCK_TEXT
    else:
        assert guest.create("-p").status == 0
        record = json.loads(host.run(f"cat /var/lib/xen/userdata-d.{guest.domid}.*.xenveil-layout"))
        guest.destroy()
        assert (record["mode"], record["virtual_offset"] > 0) == ("base", True)


class TestUnpackedCopies:
    @pytest.fixture(autouse=True)
    def empty_cache(self, host):
        host.run(f"rm -rf {CACHE}; mkdir -p {PACKAGED}; ln -s {PACKAGED} packaged")
        host.run("cp vmlinuz packaged/; ln -s packaged/vmlinuz linked")
        yield
        host.run(f"rm -rf {CACHE} {PACKAGED} /var/cache/entry packaged linked")

    @staticmethod
    def start(host, **settings):
        """Returns what xl said, the guest's layout, and the cache's entries with their modes and inodes."""
        guest = Guest(host, "copy", **{"kaslr": "base", "kernel": "linked", **settings})
        created = guest.create("-p")
        assert created.status == 0, created.output
        layout = json.loads(host.run(f"cat /var/lib/xen/userdata-d.{guest.domid}.*.xenveil-layout"))
        guest.destroy()
        entries = host.run(f"stat -c '%a %i' {CACHE}/* 2>/dev/null || true").splitlines()
        return created.output, (layout["build_id"], layout["release"]), entries

    def test_packaged_copy_boots_without_the_cache_unless_it_is_stale(self, host):
        host.run("cp images/unpacked packaged/unpacked-vmlinuz")
        with Guest(host, "copy", kaslr="function", kernel="linked") as guest:
            assert address_of(guest, "_stext") != STOCK_TEXT
            assert_healthy(guest)
        assert host.attempt(f"ls {CACHE}").status != 0

        host.run("cp images/debian packaged/vmlinuz")
        said, (_, release), entries = self.start(host)
        assert "unpacked-vmlinuz was made from another kernel" in said and "install the kernel again" in said
        assert (release.startswith("6.1."), len(entries)) == (True, 1)

    def test_cache_is_used_again_and_rebuilt_when_damaged(self, host):
        first = said, kernel, entries = self.start(host)
        assert (said, [entry[:3] for entry in entries], host.run(f"stat -c %a {CACHE}")) == ("", ["600"], "700\n")
        # The link keeps the entry's inode from being given to a new one.
        host.run(f"ln {CACHE}/* /var/cache/entry")
        assert self.start(host) == first

        host.run("printf damage | dd of=/var/cache/entry bs=1M seek=5 conv=notrunc status=none")
        said, same, rebuilt = self.start(host)
        assert ("is damaged" in said, same, len(rebuilt), rebuilt == entries) == (True, kernel, 1, False)

    def test_boot_menus_choice_shares_the_entry_of_its_kernel(self, host):
        first = self.start(host)
        host.run(f"ln {CACHE}/* /var/cache/entry")
        assert self.start(host, kernel="images/text", **boot_menu(host, "vmlinuz", "quiet")) == first

    @pytest.mark.parametrize(("options", "cause"), [("size=1M", "No space left"), ("ro", "Read-only")])
    def test_disk_that_takes_no_entry_stops_no_start(self, host, options, cause):
        host.run(f"mount -t tmpfs -o {options} none /var/cache")
        try:
            said, _, entries = self.start(host)
        finally:
            host.run("umount /var/cache")
        assert ("cannot be cached" in said, entries) == (True, [])
        assert cause in said


def test_client_built_against_stock_libxl_can_ask(host):
    """Debian's own xl runs on our libraries, and passes the setting in the way that libvirt does."""
    guest = Guest(host, "extra", device_model_args=["xenveil.kaslr=base"])
    host.put("extra.cfg", guest.config().encode())
    host.run("./debian-xl create -p extra.cfg")
    assert guest.layers()["kaslr"]["active"]
    guest.destroy()


def test_off_and_zero_ask_for_nothing(host):
    with Guest(host, "off", kaslr="off", khide=0, integrity=0) as guest:
        assert address_of(guest, "_stext") == STOCK_TEXT
        assert {name: layer for name, layer in guest.layers().items() if layer["source"] != "guest"} == {
            "kaslr": {"requested": False, "active": False, "source": "builder"},
            "fgkaslr": {"requested": False, "active": False, "source": "builder"},
            "khide": {"requested": False, "active": False, "source": "xen", "state": "off"},
            "integrity": {"requested": False, "active": False, "source": "xen", "state": "off"},
        }


def test_status_treats_names_as_text(host):
    name = "a 'b\x1b[31m$(c)"
    host.put("odd.cfg", f'name = "{name}"\ntype = "pvh"\nkernel = "vmlinuz"\nmemory = 96\n'.encode())
    host.run("xl create -q -p odd.cfg")
    (domain,) = json.loads(host.run("xenveil status --json"))["domains"]
    text = host.run(f"xenveil status {domain['id']}; xl destroy {domain['id']}")
    assert domain["name"] == name
    assert "a 'b\\x1b[31m$(c) (domain" in text

    missing = host.attempt("xenveil status nobody")
    assert (missing.status, "xl list" in missing.output) == (1, True)
    assert host.attempt("xenveil").status == 2


def test_name_is_no_path_to_the_layout_history(host):
    name = '../a/"b'
    config = f"name = '{name}'\ntype = 'pvh'\nkernel = 'vmlinuz'\nmemory = 96\nkaslr = 'base'\n"
    host.put("slash.cfg", config.encode())
    # -e leaves out xl's monitor, which would use the name in its log's path and fail, as it does on stock Xen.
    host.run("xl create -q -e -p slash.cfg")
    (domain,) = json.loads(host.run(f"xenveil status --json '{name}'"))["domains"]
    host.run(f"xl destroy {domain['id']}")
    assert (domain["name"], domain["layers"]["kaslr"]["active"]) == (name, True)
    assert host.run("find /var/lib/xenveil -name '*b.jsonl'").split() == [
        "/var/lib/xenveil/layouts/%2E%2E%2Fa%2F%22b.jsonl"
    ]


class TestRandomizedGuest:
    @pytest.fixture(scope="class")
    def guest(self, host):
        settings = {"kaslr": "base", "memory": 160, "maxmem": 224, "vcpus": 1, "maxvcpus": 2}
        args = "xenveil.require=kaslr,diversity,lazarus flare=off -- xenveil.require=khide,adelie"
        with Guest(host, "random", args=args, **settings) as running:
            yield running

    def test_what_goes_to_init_is_not_required(self, guest):
        layers = guest.layers()
        assert [name for name, layer in layers.items() if layer["requested"]] == ["kaslr", "diversity", "lazarus"]

    def test_lazarus_without_flare_lacks_nothing(self, guest):
        report = audit(guest)
        assert (report["failed"], report["layers"]["lazarus"]["result"]) == ([], "pass")
        assert "would hide nothing more" in report["layers"]["flare"]["detail"]

    def test_status_gives_the_true_bits(self, guest):
        kaslr = guest.layers()["kaslr"]
        assert (kaslr["requested"], kaslr["active"], kaslr["mode"]) == (True, True, "base")
        assert 8.8 <= kaslr["virtual_bits"] <= 9
        # The bits come from the places that 160 MiB leave for the kernel, given its own size and the ramdisk's.
        assert 5.5 <= kaslr["physical_bits"] <= 6.1

    def test_layout_is_only_in_a_root_only_record(self, host, guest):
        text = address_of(guest, "_stext")
        public = host.run("xl list -l; xenstore-ls; xl dmesg; xenveil status --json; cat /var/log/xen/*.log")
        public += guest.console() + guest.run("dmesg; cat /proc/cmdline")
        secrets = f"{text:x}", f"{text - STOCK_TEXT:#x} ", f" {text - STOCK_TEXT}"
        assert [secret for secret in secrets if secret in public] == []
        # The control: the same search finds the layout where root may see it.
        private = host.run("cat /var/lib/xen/*.xenveil-layout") + guest.run("grep -m 1 -w _stext /proc/kallsyms")
        assert [secret in private for secret in secrets] == [True, False, True]
        assert host.run("stat -c %a:%u /var/lib/xen/*.xenveil-layout") == "600:0\n"

    def test_hotplug_and_ballooning_work(self, guest):
        guest.xl("vcpu-set --ignore-host", "2")
        guest.xl("mem-set", "200")
        guest.run(
            "until echo 1 >/sys/devices/system/cpu/cpu1/online; do sleep 0.2; done 2>/dev/null\n"
            "until [ $(cat /sys/devices/system/xen_memory/xen_memory0/info/current_kb) -gt 200000 ];"
            " do sleep 0.2; done"
        )
        assert guest.run("nproc") == "2"
        run_workload(guest)
        assert_healthy(guest)

    @pytest.mark.long
    def test_record_survives_save_and_restore(self, host, guest):
        text, before = address_of(guest, "_stext"), guest.layers()
        guest.xl("save", "random.saved")
        host.run("xl restore random.saved; rm random.saved")
        guest.find()
        assert (address_of(guest, "_stext"), guest.layers()) == (text, before)


@pytest.mark.long
def test_restore_cannot_add_kaslr(host):
    with Guest(host, "plain") as guest:
        guest.xl("save", "plain.saved")
    result = host.attempt("echo 'kaslr = \"base\"' >>plain.cfg; xl restore plain.cfg plain.saved")
    assert_refused(guest, "saved without kaslr", "restore it without that key", result=result)


@pytest.mark.long
def test_restore_cannot_add_shuffling(host):
    guest = Guest(host, "slid", kaslr="base")
    with guest:
        guest.xl("save", "slid.saved")
    result = host.attempt("sed -i s/base/function/ slid.cfg; xl restore slid.cfg slid.saved")
    assert_refused(guest, 'saved without kaslr = "function"', result=result)
