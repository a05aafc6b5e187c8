# SPDX-License-Identifier: MIT
"""visible_map.py DOMID pti|plain: in dom0, prints what user mode can probe of a guest's kernel, as JSON.

It shares only the reading of memory with the audit, which the tests check against it.
"""

import functools
import json
import struct
import sys

FRAME, NX = 0xFFFFFFFFFF000, 1 << 63
# The ranges leave out the CPU entry area and espfix, whose places Linux randomizes separately.
RANGES = {
    "regions": (0xFFFF888000000000, 0xFFFFFE0000000000),
    "image": (0xFFFFFFFF80000000, 0xFFFFFFFFC0000000),
    "modules": (0xFFFFFFFFC0000000, 0xFFFFFFFFFF000000),
    "fixed": (0xFFFFFFFFFF000000, 1 << 64),
}


def merged(runs):
    result = []
    for start, end, *look in runs:
        if result and result[-1][1:] == [start, *look]:
            result[-1][1] = end
        else:
            result.append([start, end, *look])
    return result


def visible_map(read, root, names, only_global=False):
    """For each range, its runs of [start, end, page size, NX, user, global, writable]."""

    @functools.cache
    def runs(frame, size, start, end):
        found = []
        for index, entry in enumerate(struct.unpack("<512Q", next(iter(read([frame]))))):
            at = index * size
            if not entry & 1 or at >= end or at + size <= start:
                continue
            nx, user, writable = bool(entry & NX), bool(entry & 4), bool(entry & 2)
            if size == 4096 or entry & 0x80:
                if entry & 0x100 or not only_global:
                    found.append([at, at + size, size, nx, user, bool(entry & 0x100), writable])
                continue
            below = runs((entry & FRAME) >> 12, size >> 9, max(0, start - at), min(size, end - at))
            found += [
                [at + a, at + b, page, n or nx, u and user, g, w and writable] for a, b, page, n, u, g, w in below
            ]
        return merged(found)

    top = 0xFFFF << 48
    found = {name: runs(root, 1 << 39, *(address - top for address in RANGES[name])) for name in names}
    return {name: [[top + start, top + end, *look] for start, end, *look in each] for name, each in found.items()}


def probed_map(read, cr3, pti):
    """Returns the map that user mode can probe. Without PTI it omits "regions", whose dummies make millions of runs."""
    root = (cr3 & FRAME) >> 12
    if not pti:
        return visible_map(read, root, ["image", "modules"])
    left_in_tlb = visible_map(read, root & ~1, RANGES, only_global=True)
    return visible_map(read, root | 1, RANGES) | {f"global {name}": runs for name, runs in left_in_tlb.items()}


if __name__ == "__main__":
    sys.path.append("/usr/bin/xenveil")
    from xenveil.xen.guest_state import GuestState

    guest = GuestState(int(sys.argv[1]))
    with guest.paused():
        cpu = guest.cpus()[0]
        print(json.dumps({"cr4": cpu.cr4, "map": probed_map(guest.read, cpu.cr3, sys.argv[2] == "pti")}))
