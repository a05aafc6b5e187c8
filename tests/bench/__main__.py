# SPDX-License-Identifier: MIT
"""bench [PART...]"""

import sys

from xenveil_lab import LabError

from . import (
    adelie,
    boot,
    cycles,
    diversity,
    events,
    firewall,
    functions,
    hardening,
    hosts,
    integrity,
    khide,
    loader,
    page_tables,
    papers,
    survival,
    system,
    tables,
)

PARTS = {
    part.__name__.removeprefix("bench."): part.main
    for part in (
        loader,
        boot,
        khide,
        tables,
        integrity,
        diversity,
        survival,
        page_tables,
        adelie,
        cycles,
        events,
        hardening,
        system,
        functions,
        firewall,
        hosts,
        papers,
    )
}

if not set(sys.argv[1:]) <= set(PARTS):
    sys.exit(f"bench: the parts are {', '.join(PARTS)}")
try:
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
except LabError as error:
    sys.exit(f"bench: {error}")
