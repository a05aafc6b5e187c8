# SPDX-License-Identifier: MIT
"""The pace of alerts, their hooks and their records, and what Prometheus makes of the metrics."""

import json
import random
import re
import struct
import subprocess
import threading
import time

import pytest

from support import BUILD, TOP
from support.headers import assert_facts
from xenveil.alerts import KINDS, Event, delivery, records
from xenveil.commands import metrics
from xenveil.xen import history, hypervisor

PROMTOOL = BUILD / "lab/promtool/promtool"
RULES = TOP / "dom0-tools/operations/alerts.yml"


@pytest.fixture
def hooks(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FOLDER", tmp_path / "state/events")
    monkeypatch.setattr(history, "FOLDER", tmp_path / "state/layouts")
    monkeypatch.setattr(delivery, "HOOKS", tmp_path / "hooks.d")
    delivery.HOOKS.mkdir()
    return delivery.HOOKS


def add_hook(path, text, mode=0o755):
    path.write_bytes(text)
    path.chmod(mode)


def finish():
    for thread in threading.enumerate():
        if thread.name.endswith("(_alert)"):
            thread.join()


def test_event_agrees_with_the_public_header():
    facts = {
        "XEN_KHIDE_event": hypervisor.CMD_EVENT,
        "VIRQ_KHIDE": hypervisor.VIRQ,
        "sizeof(struct xen_khide_event)": struct.calcsize(hypervisor.EVENT_FORMAT),
        "offsetof(struct xen_khide_event, domid)": 24,
        **{f"XEN_KHIDE_EVENT_{name.replace('access', 'other')}": at for at, name in enumerate(hypervisor.EVENT_KINDS)},
    }
    assert_facts(facts, TOP / "hv/khide/public/khide.h")


def test_each_kind_that_xen_blocks_is_a_critical_alert():
    assert {KINDS[kind][0] for kind in hypervisor.EVENT_KINDS if kind != "unsealed"} == {2}


@pytest.mark.parametrize("seed", range(3))
def test_a_flood_gives_one_line_for_each_guest_and_kind_and_loses_no_count(hooks, capfd, seed):
    draw, courier, totals = random.Random(seed), delivery.Courier(), {}
    for _ in range(200):
        event = Event(
            draw.choice(["read", "crash"]),
            draw.choice(["a", "../b\033[2J\n"]),
            draw.randrange(99),
            int(time.time()),
            draw.randrange(1, 9),
        )
        totals[event.guest, event.kind] = totals.get((event.guest, event.kind), 0) + event.occurrences
        courier.add(event)
        courier.send_what_is_due()
    finish()
    lines = capfd.readouterr().out.splitlines()
    assert (len(lines), all(map(str.isprintable, lines))) == (4, True)
    assert 0 < courier.send_what_is_due() <= delivery.QUIET_SECONDS

    kept = {(each["name"], kind): seen for each in records.every() for kind, seen in each["kinds"].items()}
    assert {key: seen["total"] for key, seen in kept.items()} == totals
    assert {len(seen["entries"]) for seen in kept.values()} == {records.MAX_ENTRIES}
    courier.send_everything()
    finish()
    assert capfd.readouterr().out.count(" times since ") == 4


def test_hook_that_fails_is_named_and_keeps_no_other_from_running(hooks, capfd, monkeypatch):
    monkeypatch.setattr(delivery, "HOOK_SECONDS", 0.5)
    add_hook(hooks / "1-crlf", b"#!/bin/sh\r\ntrue\r\n")
    add_hook(hooks / "2-plain", b"#!/bin/sh\n", 0o644)
    add_hook(hooks / "3-hangs", b"#!/bin/sh\nexec sleep 60\n")
    for name in "4-good.sh", "4-good.sh~", "4-good.sh.dpkg-old":
        add_hook(hooks / name, b'#!/bin/sh\necho "ran for $XENVEIL_GUEST"\n')
    courier = delivery.Courier()
    courier.add(Event("crash", "$(id)", 1, 0))
    courier.send_what_is_due()
    finish()
    _, crlf, plain, hangs, good = capfd.readouterr().out.splitlines()
    assert ("CRLF" in crlf, "chmod +x" in plain, "was ended" in hangs, good) == (True, True, True, "ran for $(id)")


def test_corrupt_record_stays_and_costs_no_alert(hooks, capfd):
    records.add(Event("crash", "work", 1, 0))
    records.path_of("work").write_text("{")
    courier = delivery.Courier()
    courier.add(Event("crash", "work", 2, 0))
    courier.send_what_is_due()
    finish()
    assert re.search("it crashed .* is corrupt", capfd.readouterr().out)
    assert records.path_of("work").read_text() == "{"


@pytest.mark.qemu
def test_promtool_accepts_every_metric_and_the_rules_fire(tmp_path):
    samples = ((name, ('a"\\\n\033',) * len(labels), 1) for name, (labels, _) in metrics.METRICS.items())
    subprocess.run([PROMTOOL, "check", "metrics"], input=metrics.render(samples), check=True)
    subprocess.run([PROMTOOL, "check", "rules", RULES], check=True)

    def firing(series, values):
        case = {
            "interval": "1m",
            "input_series": [{"series": series, "values": values}],
            "promql_expr_test": [
                {
                    "expr": "count(ALERTS{alertstate='firing'})",
                    "eval_time": "10m",
                    "exp_samples": [{"labels": "{}", "value": 1}],
                }
            ],
        }
        (tmp_path / "case.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
        return not subprocess.run([PROMTOOL, "test", "rules", tmp_path / "case.json"], capture_output=True).returncode

    last = 'xenveil_last_event_timestamp_seconds{{guest="work",kind="{}"}}'
    assert [kind for kind in KINDS if not firing(last.format(kind), "0x20")] == ["late_move"]
    assert (firing("xenveil_watcher_up", "0x20"), firing("xenveil_watcher_up", "1x20")) == (True, False)
