# SPDX-License-Identifier: MIT
"""The host's policy, as libxl reads it. The tests hold these definitions against hv/kaslr-loader/host-policy.h."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import Structure, byref, c_bool, c_char, c_char_p, c_uint
from typing import TypedDict

from .. import XenveilError
from . import rules

VARIABLE = "XENVEIL_POLICY"
DEFAULT_PREFIX = "xenveil.default."
COMPLAINT_SIZE = 1024
KEYS = ("kaslr", "khide", "khide_memory", "integrity", "require", "exempt")
NR_SETTINGS = 4


class PolicyReport(TypedDict):
    path: str
    exempt: bool
    defaults: dict[str, str]
    required: list[str]


class PolicyError(XenveilError):
    """The policy is broken, so libxl starts no guest."""


class Policy(Structure):
    """What the policy says of one guest."""

    _fields_ = (
        ("path", c_char * 256),
        ("lines", c_uint * len(KEYS)),
        ("defaults", c_char * 48 * NR_SETTINGS),
        ("required", rules.Settings),
        ("exempt", c_bool),
    )

    def defaults_for(self, arguments: Sequence[str]) -> list[str]:
        """Returns the settings that libxl adds to these arguments of the device model."""
        own = (c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments))
        found = (rules.call("xenveil_policy_default", c_char_p, byref(self), key, own) for key in range(NR_SETTINGS))
        return [setting.decode() for setting in found if setting]

    def obstacle(self, settings: rules.Settings) -> str | None:
        complaint = ctypes.create_string_buffer(COMPLAINT_SIZE)
        meets = rules.call("xenveil_meets_policy", c_bool, complaint, byref(self), byref(settings))
        return None if meets else complaint.value.decode()

    def report(self, arguments: Sequence[str] = ()) -> PolicyReport | None:
        if not self.path:
            return None
        pairs = (setting.removeprefix(DEFAULT_PREFIX).partition("=") for setting in self.defaults_for(arguments))
        return {
            "path": os.fsdecode(self.path),
            "exempt": self.exempt,
            "defaults": {key: value for key, _, value in pairs},
            "required": self.required.layers,
        }


def read(guest: str) -> Policy:
    policy, complaint = Policy(), ctypes.create_string_buffer(COMPLAINT_SIZE)
    if not rules.call("xenveil_read_policy", c_bool, complaint, byref(policy), os.fsencode(guest)):
        raise PolicyError(complaint.value.decode())
    return policy


def describe(report: PolicyReport) -> str:
    defaults = ", ".join(f"{key} = {value}" for key, value in report["defaults"].items())
    parts = [f"gives {defaults}"] * bool(defaults) + [f"requires {','.join(report['required'])}"] * bool(
        report["required"]
    )
    return f"{report['path']} {'exempts it' if report['exempt'] else ' and '.join(parts) or 'adds nothing'}"
