# SPDX-License-Identifier: MIT
"""Each guest's record of events, which outlives its domains. docs/watching.md has the format."""

import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from .. import XenveilError, outputs, print_error
from ..xen import history
from . import Event, roles

FOLDER = Path("/var/lib/xenveil/events")
RECORD_VERSION = 1
# Of each kind, a record keeps this many entries. The first half stays, so that repeats cannot push the evidence out.
MAX_ENTRIES = 20

_updating = threading.Lock()


class Entry(TypedDict):
    """All events of one kind in one domain. The other fields are those of the first."""

    domid: int | None
    time: int
    count: int
    detail: str
    address: str | None
    function: str | None
    console: list[str]


class KindRecord(TypedDict):
    total: int
    last_time: int
    entries: list[Entry]


class Record(TypedDict):
    version: int
    name: str
    kinds: dict[str, KindRecord]


def path_of(guest: str) -> Path:
    return FOLDER / f"{history.file_stem(guest)}.json"


def _read(path: Path) -> Record:
    try:
        record: Record = json.loads(path.read_bytes())
        if record["version"] == RECORD_VERSION:
            return record
    except (ValueError, KeyError, TypeError):
        raise XenveilError(f"{path} is corrupt; move it away") from None
    raise XenveilError(f"{path} is of a newer format; upgrade xenveil")


def _write(record: Record) -> None:
    FOLDER.parent.mkdir(exist_ok=True)
    FOLDER.mkdir(0o700, exist_ok=True)
    outputs.write(path_of(record["name"]), [json.dumps(record, indent=2).encode()], 0o600)


def every() -> Iterator[Record]:
    for path in sorted(FOLDER.glob("*.json")):
        try:
            yield _read(path)
        except XenveilError as error:
            print_error(str(error))


def _entry_of(event: Event, kind: KindRecord) -> Entry | None:
    """A domain's id comes again when the host has rebooted, so only the last entry can be the event's."""
    last = kind["entries"][-1] if kind["entries"] else None
    is_same = last and (last["domid"], last["detail"]) == (event.domid, event.detail)
    return last if is_same and kind["last_time"] >= history.host_boot_time() else None


def add(event: Event) -> None:
    # The self-test's guests are throwaways, whose alerts only show that the hooks work.
    if roles.is_selftest_guest(event.guest):
        return
    with _updating:
        path = path_of(event.guest)
        record: Record = _read(path) if path.exists() else {"version": RECORD_VERSION, "name": event.guest, "kinds": {}}
        kind = record["kinds"].setdefault(event.kind, {"total": 0, "last_time": 0, "entries": []})
        if entry := _entry_of(event, kind):
            entry["count"] += event.occurrences
        else:
            kind["entries"].append(
                {
                    "domid": event.domid,
                    "time": event.time,
                    "count": event.occurrences,
                    "detail": event.detail,
                    "address": f"{event.address:#x}" if event.address else None,
                    "function": None,
                    "console": list(event.console),
                }
            )
        if len(kind["entries"]) > MAX_ENTRIES:
            del kind["entries"][MAX_ENTRIES // 2]
        kind["total"] += event.occurrences
        kind["last_time"] = event.time
        _write(record)


def add_function(event: Event, function: str) -> None:
    with _updating:
        if not (path := path_of(event.guest)).exists():
            return
        record = _read(path)
        for entry in (entry for kind in record["kinds"].values() for entry in kind["entries"]):
            if (entry["domid"], entry["address"]) == (event.domid, f"{event.address:#x}"):
                entry["function"] = function
        _write(record)
