# SPDX-License-Identifier: MIT
"""What 'xenveil watch' notices, keeps and passes on."""

from typing import NamedTuple

# For each kind of event, its priority in syslog and its words in the journal.
KINDS = {
    "read": (2, "KHide blocked a read of its hidden code"),
    "write": (2, "KHide blocked a write to its hidden code"),
    "access": (2, "KHide refused another access to its hidden code"),
    "integrity": (2, "Xen blocked new code in its kernel, or a change to a constant or a pinned register"),
    "crash": (3, "it crashed"),
    "refusal": (3, "it was refused"),
    "late_move": (4, "it says that a module moved late"),
}


class Event(NamedTuple):
    kind: str
    guest: str
    domid: int | None
    time: int
    occurrences: int = 1
    # This text is dom0's own, and has no secret.
    detail: str = ""
    # These two give the guest's layout away, and so go only into its record.
    address: int = 0
    console: tuple[str, ...] = ()
