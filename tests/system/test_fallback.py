# SPDX-License-Identifier: MIT
"""Debian's boot entry, its hypervisor under our toolstack, runs plain guests and starts no protected one."""

import json

import pytest

from support import BUILD, XEN_SERIES
from support.probing import STOCK_TEXT, address_of, assert_refused
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

CAUSE = "the running Xen is not xenveil's"


def test_only_plain_guests_start(boot_host):
    with boot_host("amd", hypervisor=BUILD / f"lab/stock-xen/boot/xen-{XEN_SERIES}-amd64.gz") as host:
        for settings in {"khide": 1}, {"kaslr": "base"}, {"kaslr": "function"}:
            assert_refused(Guest(host, "refused", **settings), CAUSE, '"with xenveil"')
        for command, field in ("check refused.cfg", "detail"), ("doctor", "reason"):
            report = json.loads(host.attempt(f"xenveil {command} --json 2>/dev/null").output)
            assert report["failed"][:2] == ["kaslr", "fgkaslr"]
            assert CAUSE in report["layers"]["kaslr"][field]
        with Guest(host, "plain") as guest:
            assert address_of(guest, "_stext") == STOCK_TEXT
