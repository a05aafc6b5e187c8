# SPDX-License-Identifier: MIT
"""What check and doctor foretell is what a real host then does."""

import json

import pytest

from support import BUILD
from xenveil_lab import Guest

pytestmark = [pytest.mark.xen, pytest.mark.long]

BOTH = {"kaslr": "function", "args": "xenveil.require=kaslr,fgkaslr"}
CONFIGS = [
    ({"kaslr": "base"}, True),
    ({"khide": 1}, False),
    (BOTH, True),
    ({**BOTH, "device_model_args": ["xenveil.kaslr=off"], "khide_memory": " +01024"}, True),
    ({**BOTH, "khide_memory": 1025}, False),
    ({**BOTH, "khide": "01"}, False),
    ({**BOTH, "type": "p"}, False),
    ({**BOTH, "pvshim": 1}, False),
    ({**BOTH, "args": "nokaslr"}, False),
    ({**BOTH, "memory": 32}, False),
    ({**BOTH, "memory": "1G"}, False),
    ({**BOTH, "maxmem": 128}, True),
    ({**BOTH, "kernel": "/lab/none"}, False),
    ({**BOTH, "kernel": "/lab/debian"}, False),
    ({**BOTH, "kernel": "/lab/debian", "kaslr": "base", "args": ""}, True),
    ({"kernel": "/lab/debian", "kaslr": "base", "args": "xenveil.require=kaslr"}, True),
    ({"kernel": "/lab/debian", "args": "xenveil.require=khide"}, False),
    ({"args": "xenveil.require=lazarus,flare"}, True),
    ({"args": "xenveil.require=diversity", "type": "pv"}, True),
    ({"kalsr": "base"}, False),
    ({"video_memory": 8}, True),
    ({"kernel": "/lab/high", "memory": 512, "args": "xenveil.require=kaslr,fgkaslr"}, True),
    ({"kernel": "/lab/high", "memory": 512, "ramdisk": "/lab/127M"}, True),
    ({"kernel": "/lab/high", "memory": 512, "ramdisk": "/lab/160M"}, False),
    ({"kernel": "/lab/high", "memory": 256}, False),
]


def ask(host, command):
    done = host.attempt(f"xenveil {command} --json 2>/dev/null")
    report = json.loads(done.output)
    assert done.status == (0 if report["ok"] else 1)
    return report


def test_check_agrees_with_xl_create(boot_host, high_image):
    high, _ = high_image
    with boot_host("amd", files={"/lab/debian": BUILD / "lab/debian-6.1/vmlinuz", "/lab/high": high}) as host:
        host.run("truncate -s 127M 127M; truncate -s 160M 160M")
        report = ask(host, "doctor")
        assert (report["failed"], report["xen"].endswith("-xenveil")) == (["khide", "integrity"], True)
        assert "AMD" in report["layers"]["khide"]["reason"]
        for settings, starts in CONFIGS:
            guest = Guest(host, "work", **settings)
            assert (guest.create("-p").status == 0, ask(host, "check work.cfg")["ok"]) == (starts, starts), settings
            guest.destroy()


def test_stock_host_is_found_out(boot_host):
    with boot_host("amd", stock=True) as host:
        assert ask(host, "doctor")["failed"] == ["kaslr", "fgkaslr", "khide", "integrity"]
        assert Guest(host, "silent", kaslr="base").create("-p").status == 0
        assert "ignores xenveil's settings" in ask(host, "check silent.cfg")["layers"]["kaslr"]["detail"]
