# SPDX-License-Identifier: MIT
"""A guest with KHide and the kernel's default layers, for the tests that follow one through its life."""

from .probing import NOP, assert_healthy, read_function, run_workload

SETTINGS = {"khide": 1, "kaslr": "function", "memory": 96, "maxmem": 128, "vcpus": 1, "maxvcpus": 2}


def assert_protected(guest):
    run_workload(guest, 2)
    assert read_function(guest) == read_function(guest, "probe_fuzz") == NOP * 64
    assert [guest.probe("jump_label", on) for on in (1, 0)] == [b"\1\1\1", b"\0\0\0"]
    off = ["flare"] if guest.settings.get("integrity") else ["flare", "integrity"]
    assert [name for name, layer in guest.layers().items() if not layer["active"]] == off
    assert_healthy(guest)
