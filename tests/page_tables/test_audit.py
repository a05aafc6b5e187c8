# SPDX-License-Identifier: MIT
"""xenveil audit and status, on Xen, of kernels that leak and of kernels that do not."""

import json
import re

import pytest

from support.probing import audit, layout_of
from support.surveying import STOCK_PTI, UNPROTECTED
from xenveil import LAYERS
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

GUEST_LAYERS = ("diversity", "lazarus", "flare")
MOVING = (
    "* period_ms=20 places=6442450944 stacks=8 stack_misses=0\n"
    "dummy moves=12 period_us=20010 generations=1 oldest_us=3500"
)


@pytest.fixture(scope="module")
def host(boot_host):
    with boot_host("amd", kernels=("xenveil", "debian-6.12")) as running:
        yield running


def results(report):
    return {name: layer["result"] for name, layer in report["layers"].items()}


@pytest.mark.long
@pytest.mark.parametrize(("args", "tables"), [("", "kernel"), ("pti=on", "user")])
def test_recovers_the_base_of_debians_kernel(host, args, tables):
    with Guest(host, "debian", "debian-6.12", args, kaslr="base", memory=256) as guest:
        layout, report = layout_of(guest), audit(guest)
        found = {name: leak["recovered_address"] for name, leak in report["page_tables"]["ranges"].items()}
        assert report["page_tables"]["user_mode_runs_on"] == tables
        assert (found["image"], found["direct_map"]) == (hex(layout.text), hex(layout.direct_map))
        others = (None, None) if tables == "user" else (hex(layout.vmalloc), hex(layout.vmemmap))
        assert (found["vmalloc"], found["vmemmap"]) == others
        assert report["failed"] == []
        assert [results(report)[name] for name in ("kaslr", "lazarus", "flare")] == ["pass", "fail", "fail"]
        assert not any(guest.layers()[name]["reported"] for name in GUEST_LAYERS)


class TestDefaults:
    @pytest.fixture(scope="class")
    def guest(self, host):
        with Guest(host, "defaults", args="xenveil.require=lazarus,flare mitigations=off", kaslr="function") as running:
            yield running

    def test_status(self, host, guest):
        layers = guest.layers()
        assert layers["lazarus"] == {"requested": True, "active": True, "source": "guest", "reported": True}
        assert [(layers[name]["requested"], layers[name]["active"]) for name in ("diversity", "flare")] == [
            (False, True),
            (True, True),
        ]
        assert "lazarus    on (guest-reported)" in host.run("xenveil status")

    def test_passes_and_shows_no_address(self, host, guest):
        shown = host.run("xenveil audit defaults")
        assert [line.split()[1] for line in shown.splitlines()[1:7]] == "pass pass untested off pass pass".split()
        assert "ffff" not in shown

    def test_paused_guest_stays_paused(self, host, guest):
        guest.xl("pause")
        assert audit(guest, "--expect 'khide, diversity' --expect flare")["failed"] == ["diversity", "khide"]
        assert "--p---" in guest.xl("list")
        guest.xl("unpause")
        assert guest.run("echo running") == "running"

    def test_what_a_guest_writes_is_not_shown(self, host, guest):
        folder = f"/local/domain/{guest.domid}/data/xenveil"
        host.run(f"xenstore-write {folder}/flare \"$(printf 'on\\033[2J')\"")
        assert "flare      not reported by the guest, though" in host.run("xenveil status")
        host.run(f"xenstore-write {folder}/version 2")
        assert not guest.layers()["lazarus"]["reported"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("args", "failed", "words"),
    [
        (UNPROTECTED, ["lazarus", "flare"], "have no dummies"),
        (STOCK_PTI.replace("flare=off", ""), ["lazarus", "flare"], "drop lazarus=off, or add pti=off"),
    ],
)
def test_layer_that_is_off_fails_whatever_the_guest_says(host, args, failed, words):
    with Guest(host, "liar", args=args) as guest:
        assert not guest.layers()["lazarus"]["active"]
        folder = f"/local/domain/{guest.domid}/data/xenveil"
        host.run(f"xenstore-write {folder}/lazarus on {folder}/flare on")
        report = audit(guest)
        assert (report["failed"], results(report)["kaslr"]) == (failed, "fail")
        assert words in report["layers"]["flare"]["detail"]


def test_every_layer_that_is_off_is_named_though_the_guest_reports_it_on(host):
    with Guest(host, "liar", args=f"{UNPROTECTED} adelie.period_ms=0") as guest:
        guest.run("insmod /dummy.ko; sleep 2")
        claims = dict.fromkeys(LAYERS, "on") | {"adelie-parts": "1", "adelie-0": MOVING}
        folder = f"/local/domain/{guest.domid}/data/xenveil"
        host.run("xenstore-write " + " ".join(f"{folder}/{key} '{value}'" for key, value in claims.items()))
        for name, layer in guest.layers().items():
            assert layer["active"] == (name in (*GUEST_LAYERS, "adelie"))
        testable = [name for name in LAYERS if name != "diversity"]
        result = host.attempt(f"xenveil audit liar --expect {','.join(testable)}")
        assert result.status == 1
        assert re.findall(r"^  (\w+) +FAIL ", result.output, re.M) == testable
        assert result.output.endswith(f"in force: {', '.join(testable)}\n")


@pytest.mark.long
def test_pv_guest_says_that_it_has_neither(host):
    with Guest(host, "pv", type="pv") as guest:
        assert [guest.layers()[name]["active"] for name in GUEST_LAYERS] == [True, False, False]
        assert guest.run("dmesg | grep -c -e 'LAZARUS: off: a PV' -e 'FLARE: off: a PV'") == "2"
        report = audit(guest, "--expect lazarus")
        assert (report["failed"], report["page_tables"]) == (["lazarus"], None)
        assert 'type = "pvh"' in report["layers"]["lazarus"]["detail"]


def test_guest_that_has_not_booted_is_untested(host):
    guest = Guest(host, "early", kaslr="base")
    assert guest.create("-p").status == 0
    result = host.attempt("xenveil audit --json early 2>/dev/null")
    guest.destroy()
    assert (result.status, results(json.loads(result.output))["kaslr"]) == (1, "untested")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [("nobody", 1, "there is no guest"), ("0", 1, "dom0 is trusted"), ("x --expect flair", 2, "choose from kaslr")],
)
def test_refusals(host, arguments, status, words):
    result = host.attempt(f"xenveil audit {arguments}")
    assert (result.status, words in result.output) == (status, True)
