# SPDX-License-Identifier: MIT
"""xenveil symbolize, held against what the guests themselves say."""

import json
import re
from pathlib import Path

import pytest

from support import BUILD, images
from support.probing import STOCK_TEXT, Probed, address_of, linked_address
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

NAME = "web 1.example"
FUNCTIONS = ("vfs_read", "commit_creds", "tcp_sendmsg", "schedule")
DEBIAN = ("debian-6.1", "debian-6.12")


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("amd", kernels=("xenveil", *DEBIAN)) as running:
        yield running


@pytest.fixture(scope="module")
def guest(host):
    with Probed(host, NAME, kaslr="function", on_crash="restart") as running:
        yield running


@pytest.fixture(scope="module", autouse=True)
def boots(host, guest):
    """Crashes the guest until its last two boots do not overlap, so that an address tells them apart.

    Only those two stay on record. Returns a log for each, with an address five bytes into each function.
    """
    while True:
        host.run("sed -i '$!d' /var/lib/xenveil/layouts/web*")
        first, start = log_of(guest), address_of(guest, "_stext")
        guest.run("(sleep 0.5; echo c >/proc/sysrq-trigger) &")
        guest.wait_for_next_boot()
        if abs(address_of(guest, "_stext") - start) > linked_address("_end") - STOCK_TEXT:
            return first, log_of(guest)


@pytest.fixture(scope="module", autouse=True)
def panic(guest, boots):
    return re.findall(r"(?s)Kernel panic.*?Kernel Offset:.*?\n", guest.console())[-1]


def log_of(guest):
    symbols = guest.symbols(*FUNCTIONS)
    return "".join(f"{symbols[name] + 5:x}\n" for name in FUNCTIONS)


def symbolize(host, log, arguments=f"'{NAME}'"):
    host.put("log", log.encode())
    return json.loads(host.run(f"xenveil symbolize --json {arguments} log 2>/dev/null"))["places"]


def assert_resolved(places, boot=0):
    assert [(place["function"], place["offset"], place["boot"]) for place in places] == [
        (f, 5, boot) for f in FUNCTIONS
    ]


def test_running_guest(host, guest, boots):
    assert_resolved(symbolize(host, boots[-1], guest.domid))
    fgkaslr = guest.layers()["fgkaslr"]
    assert (fgkaslr["requested"], fgkaslr["active"], fgkaslr["order_bits"]) == (True, True, 256)


def test_seed_is_only_in_root_only_records(host, guest):
    seed = json.loads(host.run(f"cat /var/lib/xen/userdata-d.{guest.domid}.*.xenveil-layout"))["seed"]
    public = host.run(
        "xl list -l; xenstore-ls; xl dmesg; xenveil status; xenveil status --json; cat /var/log/xen/*.log"
    )
    assert seed[:16] not in public + guest.console()
    assert host.run("stat -c %a:%u /var/lib/xenveil/layouts /var/lib/xenveil/layouts/web*") == "700:0\n600:0\n"


@pytest.mark.long
def test_xens_dumps_of_a_running_guest(host, guest):
    """Xen's debug key 'v' dumps the VMCB of each guest that is not PV, and the key '0' dumps dom0's registers."""
    host.run("xl dmesg -c >/dev/null; xl debug-keys v0; until xl dmesg | grep -q 'Guest stack'; do usleep 100000; done")
    log = host.run("xl dmesg")
    host.put("log", log.encode())
    report = json.loads(host.run(f"xenveil symbolize --json '{NAME}' log 2>/dev/null"))
    assert re.search(r" RIP = 0x(\w+)", log)[1] in [place["text"] for place in report["places"]]
    assert max(place["log_line"] for place in report["places"]) <= log[: log.index("Dumping Dom0")].count("\n")
    reasons = {each["text"]: each["reason"] for each in report["unplaced"]}
    assert "about domain 0" in reasons[re.search(r"RIP: +e033:\[<(\w+)", log)[1]]


@pytest.mark.long
def test_earlier_boot_is_found_in_dom0(host, boots):
    assert_resolved(symbolize(host, boots[0], f"--boot -1 '{NAME}'"), -1)


@pytest.mark.long
def test_after_migration(host, guest, boots):
    host.run(f"xl migrate -s '' {guest.domid} 'xl migrate-receive' 2>&1")
    guest.find()
    assert_resolved(symbolize(host, boots[-1]))
    assert host.run("cd /var/lib/xenveil/layouts; wc -l web*").split() == ["3", "web%201%2Eexample.jsonl"]


@pytest.mark.long
@pytest.mark.parametrize("kernel", DEBIAN)
def test_distribution_kernel_after_it_is_gone(host, kernel):
    with Guest(host, kernel, kernel, kaslr="base", memory=256) as guest:
        log = log_of(guest)
    assert_resolved(symbolize(host, log, kernel))


def start_of_code(host, guest):
    """Returns a log with the address of the kernel's first function.

    That is never shuffled, so the guest need not run.
    """
    record = json.loads(host.run(f"cat /var/lib/xen/userdata-d.{guest.domid}.*.xenveil-layout"))
    return f"{STOCK_TEXT + record['virtual_offset']:x}\n"


def test_renamed_guest_is_found_under_either_name_after_it_is_gone(host, tmp_path):
    renamed = Guest(host, "before", kaslr="base")
    assert renamed.create("-p").status == 0
    log = start_of_code(host, renamed)
    host.run("xl rename before after; xl rename after before; xl rename before after; xl destroy after")
    before, after = (host.run(f"cat /var/lib/xenveil/layouts/{name}.jsonl") for name in ("before", "after"))
    assert json.loads(after) == json.loads(before) | {"name": "after"}
    (tmp_path / "after.jsonl").write_text(after)
    done = images.xenveil("symbolize", "after", "--layouts", tmp_path, "--kernel", BUILD / "guest/vmlinuz", input=log)
    assert "+0x0/" in done.stdout


@pytest.mark.long
def test_guest_that_xl_has_renamed_after_its_crash_is_found(host):
    with Guest(host, "kept", kaslr="base", on_crash="rename-restart") as guest:
        log = log_of(guest)
        guest.run("(sleep 0.5; echo c >/proc/sysrq-trigger) &")
        name = host.run("until xl list | grep -o 'kept-2[^ ]*'; do sleep 1; done; sleep 1").strip()
        assert_resolved(symbolize(host, log, name))
        host.run(f"xl destroy {name}; until xl domid kept; do sleep 1; done")


def test_full_disk_costs_only_the_history(host, long):
    folder, crowded = "/var/lib/xenveil", Guest(host, "crowded", kaslr="base")
    earlier = host.run(f"head -n 1 {folder}/layouts/web* | sed 's/{NAME}/crowded/'")
    host.run(f"mount -t tmpfs -o size=16k full {folder}; mkdir {folder}/layouts")
    try:
        host.put(f"{folder}/layouts/crowded.jsonl", earlier.encode())
        host.attempt(f"cat /dev/zero >{folder}/filler")
        created = crowded.create("-p")
        assert (created.status, "check that it has room" in created.output) == (0, True), created.output
        assert host.run(f"cat {folder}/layouts/*") == earlier
        if long:
            places = symbolize(host, start_of_code(host, crowded), "crowded")
            assert [(place["offset"], place["boot"]) for place in places] == [(0, 0)]
    finally:
        crowded.destroy()
        host.run(f"umount {folder}")


def test_history_is_bounded(host):
    brief = Guest(host, "brief", kaslr="base")
    assert brief.create("-p").status == 0
    brief.destroy()
    history = "/var/lib/xenveil/layouts/brief.jsonl"
    host.run(f'line=$(cat {history}); for i in $(seq 120); do echo "$line"; done >{history}; printf torn >>{history}')
    assert brief.create("-p").status == 0
    brief.destroy()
    domids = [json.loads(line)["domid"] for line in host.run(f"cat {history}").splitlines()]
    assert domids == [brief.domid - 1] * 99 + [brief.domid]


class TestOnAnotherMachine:
    """symbolize runs outside dom0, with a copy of the history of layouts and the build's debug information."""

    @pytest.fixture(scope="class")
    def warning(self, guest):
        guest.run("dmesg -c")
        guest.probe("core_warn")
        return guest.run("dmesg -c") + "\n"

    @pytest.fixture(scope="class")
    def run(self, host, warning, tmp_path_factory):
        folder = tmp_path_factory.mktemp("layouts")
        host.get("/var/lib/xenveil/layouts/web%201%2Eexample.jsonl", folder / "web%201%2Eexample.jsonl")

        def run(log, *options, name=NAME):
            (folder / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
            kernel = "--kernel", BUILD / "guest/vmlinuz", "--vmlinux", BUILD / "guest/vmlinux"
            return images.xenveil("symbolize", "--layouts", folder, *kernel, name, *options, folder / "log")

        return run

    def test_after_a_crash_and_a_reboot(self, run, boots, panic):
        def places(log, *options):
            return json.loads(run(log, "--json", *options).stdout)["places"]

        assert boots[1] != boots[0]
        assert_resolved(places(boots[0], "--boot", "-1"), -1)
        assert_resolved(places(boots[1]))
        # The kernel's offset in the panic's message says which boot it was.
        (offset,) = re.findall("Kernel Offset: .*", panic)
        assert_resolved(places(f"{boots[0]}{offset}\n"), -1)

    def test_files_and_lines(self, run, warning, boots):
        text = run(warning + boots[-1]).stdout
        assert re.search(r"^RIP: 0010:refcount_warn_saturate\+0x\w+/0x\w+ \(lib/refcount.c:\d+\)$", text, re.M)
        assert re.search(r"^ ksys_write\+0x\w+/0x\w+ \(fs/read_write.c:\d+\)$", text, re.M)
        assert re.search(r"^ run_write\+0x\w+/0x\w+ \[probe\]$", text, re.M)
        assert re.search(r"^ffffffff\w{8} \(vfs_read\+0x5/0x\w+ at fs/read_write.c:\d+\)$", text, re.M)
        assert re.sub(r" \([^()]*(:\d+|/0x\w+)\)", "", text) == warning + boots[-1]

    def test_every_core_frame_of_a_real_panic_has_its_line(self, run, panic):
        # Linux shows a stale pointer to a function as the end of the padding before it, which has no line.
        frames = re.findall(r"(?m)(?<= )(?!__pfx_)[\w.]+\+0x\w+/0x\w+$", panic)
        report = json.loads(run(panic, "--json").stdout)
        assert [place["text"] for place in report["places"] if place["line"] and "+" in place["text"]] == frames
        assert len(frames) > 5

    @pytest.mark.long
    def test_every_function_comes_back(self, run, guest):
        lines = guest.run("grep ' [tT] ' /proc/kallsyms | grep -v ] | awk 'NR % 40 == 0'").splitlines()
        places = json.loads(run("\n".join(line[:16] for line in lines), "--json", "--boot", "0").stdout)["places"]
        system_map = {}
        for address, _, name in map(str.split, (BUILD / "guest/System.map").read_text().splitlines()):
            system_map.setdefault(name, set()).add(address)
        assert len(places) == len(lines) > 1000
        for place, line in zip(places, lines, strict=True):
            assert (place["offset"], bool(system_map[place["function"]] & system_map[line[19:]])) == (0, True)

    @pytest.mark.parametrize(
        "paste",
        [
            lambda log: log.replace("\n", "\r\n"),
            lambda log: re.sub("(?m)^(?=.)", "[   12.345678][  T71] ", log),
            lambda log: re.sub("(?m)^(?=.)", "Dec 25 12:00:01 web kernel: ", log).encode("utf-8-sig"),
            lambda log: re.sub("(?m)^(?=.)", "\x1b[0;1;31m", log).replace("\n", "\r\r\n").encode("utf-16"),
            lambda log: re.sub("(?m)^(ffffffff.*)", lambda match: f"> [<0x{match[1].upper()}>]", log).encode()
            + b"\xff",
        ],
        ids=["crlf", "timestamps", "journal", "colour", "quoted"],
    )
    def test_logs_as_people_paste_them(self, run, warning, boots, paste):
        def places(log):
            found = json.loads(run(log, "--json").stdout)["places"]
            return [[place[key] for key in ("log_line", "function", "offset", "file", "line")] for place in found]

        assert places(paste(warning + boots[-1])) == places(warning + boots[-1])

    def test_symbols_resolve_only_in_their_own_build(self, run, warning):
        (size,) = re.findall(r"(?m)^ ksys_write\+0x\w+/(0x\w+)", warning)
        log = f"calling ksys_write+0x0/{size}\n ksys_write+0x5/0xfff0\n ksys_write+0xfff0/{size}\n"
        places = json.loads(run(log, "--json").stdout)["places"]
        assert [(place["log_line"], place["function"], place["offset"]) for place in places] == [(1, "ksys_write", 0)]

    def test_xens_lines_count_only_if_they_are_about_this_guest(self, run, guest, boots):
        address = boots[-1].split()[0]
        log = f"(XEN) ENTRY ADDRESS: {address}\n"
        for domid in 99, guest.domid:
            log += f"(XEN) Domain {domid} (vcpu#0) crashed on cpu#0:\n(XEN) RIP:    0010:[<{address}>]\n"
        assert [place["log_line"] for place in json.loads(run(log, "--json").stdout)["places"]] == [5]

    def test_a_build_that_is_gone_spoils_only_its_own_part(self, run, boots, tmp_path):
        history = Path(run("").args[3], "web%201%2Eexample.jsonl")
        gone = json.loads(history.read_text().splitlines()[0])
        gone["layout"] |= {"build_id": "0123", "virtual_offset": 1}
        (tmp_path / history.name).write_text(f"{json.dumps(gone)}\n{history.read_text()}")
        done = run(f"{boots[0]}Kernel Offset: 0x1 from\n{boots[-1]}", "--json", "--layouts", tmp_path, "--boot", "-2")
        assert "--kernel takes the image of build 0123" in done.stderr
        done = run(f"{boots[0]}Kernel Offset: 0x1 from\n{boots[-1]}", "--json", "--layouts", tmp_path)
        assert_resolved(json.loads(done.stdout)["places"])
        assert "some boots were not tried" in done.stderr

    def test_text_stays_text(self, run, boots):
        assert run(f"\x1b]0;title\x07 {boots[-1]}").stdout.startswith("\\x1b]0;title\\x07 ffffffff")

    def test_refusals(self, run, boots):
        for done, words in (
            (run(boots[-1], name="../nobody"), "no layout record"),
            (run(boots[-1], "--boot", "-7"), "use --boot 0 down to -1"),
            (run(boots[-1], "--kernel", BUILD / "lab/debian-6.1/vmlinuz"), "not the kernel that the guest booted"),
            (run(boots[-1], "--vmlinux", BUILD / "xen/boot/xen-syms"), "no debug information for build"),
            (run("hello\n"), "nothing in the log"),
            (run(f"{boots[-1]}Kernel Offset: 0x100000 from"), "of another guest or boot"),
            (run(f"{boots[-1]}Kernel Offset: disabled"), "of another guest or boot"),
            (run(boots[-1] * 25_001), "over 100,000 places"),
            (run(bytes(17 << 20)), "limit of 16 MiB"),
        ):
            assert (done.returncode, words in done.stderr) == (1, True), done.stderr
