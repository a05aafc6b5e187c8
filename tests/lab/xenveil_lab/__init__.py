# SPDX-License-Identifier: MIT
"""Boots real Xen, a dom0 and guests on an emulated machine."""

from .common import BUILD, LabError
from .guest import Guest, HvmGuest
from .host import Host, Result
from .initrd import Kernel, make_initrd
from .machine import Machine
from .plain import PlainGuest

__all__ = ["BUILD", "Guest", "Host", "HvmGuest", "Kernel", "LabError", "Machine", "PlainGuest", "Result", "make_initrd"]
