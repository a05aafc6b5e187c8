# SPDX-License-Identifier: MIT
"""Boots real Xen, a dom0 and guests on an emulated machine. docs/lab.md is the manual."""

from .build import build_folder
from .common import LabError, Result
from .devices import NetworkCard, NvmeDisk, PciDevice, UsbController
from .guest import Guest, HvmGuest
from .host import Host
from .initrd import Kernel, make_initrd
from .machine import Machine
from .plain import PlainGuest

__all__ = [
    "Guest",
    "Host",
    "HvmGuest",
    "Kernel",
    "LabError",
    "Machine",
    "NetworkCard",
    "NvmeDisk",
    "PciDevice",
    "PlainGuest",
    "Result",
    "UsbController",
    "build_folder",
    "make_initrd",
]
