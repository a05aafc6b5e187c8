# SPDX-License-Identifier: MIT
"""The record of the layout that the domain builder drew for a guest. docs/kaslr.md has the format."""

import re
from typing import Any, NamedTuple

from .. import XenveilError, seeds

LAYOUT_VERSION = 1
RELEASE = re.compile(r"[\w.+~-]{1,64}", re.A)


class NewerFormatError(XenveilError):
    def __init__(self) -> None:
        super().__init__("a layout record is of a newer format; upgrade xenveil")


def field(record: Any, name: str, kind: type, lowest: int = 0) -> Any:
    """Returns a field of a JSON object. Raises ValueError if it is missing, of another type, or out of range."""
    value = record.get(name) if isinstance(record, dict) else None
    if type(value) is not kind or (isinstance(value, int) and not lowest <= value < 1 << 63):
        raise ValueError(name)
    return value


def check_version(record: Any, known: int) -> None:
    if field(record, "version", int, 1) > known:
        raise NewerFormatError


class LayoutRecord(NamedTuple):
    """The record is a secret. It is also untrusted, since after a restore it is whatever the save file held."""

    mode: str
    virtual_offset: int
    virtual_slots: int
    physical_slots: int
    build_id: str
    units: int = 0
    seed: bytes = b""
    release: str | None = None

    @classmethod
    def parse(cls, record: Any) -> "LayoutRecord":
        """Reads a record from its JSON object. Raises ValueError if the record is corrupt."""
        check_version(record, LAYOUT_VERSION)
        mode, units, seed = field(record, "mode", str), 0, b""
        if mode == "function":
            units, seed = field(record, "units", int, 2), bytes.fromhex(field(record, "seed", str))
        if mode != "base" and len(seed) != seeds.SIZE:
            raise ValueError(mode)
        slots = field(record, "virtual_slots", int, 1), field(record, "physical_slots", int, 1)
        build_id = bytes.fromhex(field(record, "build_id", str)).hex()
        release = field(record, "release", str) if "release" in record else None
        if release is not None and not RELEASE.fullmatch(release):
            raise ValueError(release)
        return cls(mode, field(record, "virtual_offset", int), *slots, build_id, units, seed, release)
