# SPDX-License-Identifier: MIT
"""Kernels of a few pages, which the loader and Xen's builder accept. They have no code, so their guests stay paused."""

import gzip
import struct

ADDRESS, KERNEL_MAP, PAGE = 16 << 20, 0xFFFFFFFF80000000, 4096
EVERY_LAYER = 0x7F
CODE_ROW = 64
# Xen's notes GUEST_OS, XEN_VERSION, LOADER, VIRT_BASE, PADDR_OFFSET and ENTRY.
PV_NOTES = {
    6: b"linux\0",
    5: b"xen-3.0\0",
    8: b"generic\0",
    3: struct.pack("<Q", KERNEL_MAP),
    4: bytes(8),
    1: struct.pack("<Q", KERNEL_MAP + ADDRESS),
}
PHYS32_ENTRY = 18


def _note(name, kind, body):
    parts = name + b"\0", body
    return struct.pack("<III", *map(len, parts), kind) + b"".join(part + bytes(-len(part) % 4) for part in parts)


def _plan(code_size):
    """Two functions of equal size, and an empty table that stands for both tables of kallsyms."""
    rows = code_size // CODE_ROW // 2
    header = struct.pack("<12I", 1, 2, 2, 0, code_size + 32, 0, 0, 1, 1, 0, 0, 0)
    return header + struct.pack("<6I4H", 0, CODE_ROW, 0, code_size, 1, 0, rows, rows, 0, 0)


def elf(*, layers=EVERY_LAYER, relocations=True, pvh=True, randomized=False, code_size=PAGE, bss_size=0):
    """A bzImage's payload. Without layers it has no shuffle plan either, like a distribution's kernel."""
    notes = b"".join(_note(b"Xen", kind, body) for kind, body in PV_NOTES.items()) + _note(b"GNU", 3, bytes(range(20)))
    notes += _note(b"Xen", PHYS32_ENTRY, struct.pack("<I", ADDRESS)) if pvh else b""
    notes += _note(b"xenveil", 0x78760001, struct.pack("<II", 1, layers)) if layers else b""
    notes += _note(b"xenveil", 0x78760002, b"") if randomized else b""
    loaded = bytes(code_size + PAGE) + notes.ljust(PAGE, b"\0")
    names, plan = b"\0.shstrtab\0.xenveil.plan\0".ljust(32, b"\0"), _plan(code_size)

    notes_at, names_at = code_size + PAGE, PAGE + len(loaded)
    sections = [(0, 0, 0, 0), (1, 3, names_at, len(names)), (11, 1, names_at + len(names), len(plan))]
    sections = sections if layers else sections[:2]
    segments = [
        (1, 7, PAGE, KERNEL_MAP + ADDRESS, ADDRESS, len(loaded), len(loaded) + bss_size, 2 << 20),
        (4, 4, PAGE + notes_at, KERNEL_MAP + ADDRESS + notes_at, ADDRESS + notes_at, len(notes), len(notes), 4),
    ]
    sections_at = names_at + len(names) + len(plan)
    fields = 2, 62, 1, ADDRESS, 64, sections_at, 0, 64, 56, len(segments), 64, len(sections), 1
    headers = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", *fields)
    headers += b"".join(struct.pack("<II6Q", *segment) for segment in segments)
    table = b"".join(struct.pack("<II16xQQ24x", *section) for section in sections)
    data = (KERNEL_MAP + ADDRESS + code_size) & 0xFFFFFFFF
    lists = struct.pack("<5I", 0, data, 0, 0, data + 8) if relocations else b""
    return headers.ljust(PAGE, b"\0") + loaded + names + plan + table + lists


def bzimage(payload):
    packed = gzip.compress(payload, 1, mtime=0)
    setup = bytearray(1024)
    struct.pack_into("<B2xI", setup, 0x1F1, 1, len(packed) // 16)
    struct.pack_into("<H2x4sH", setup, 0x1FE, 0xAA55, b"HdrS", 0x20F)
    # The flag LOADED_HIGH, which QEMU looks at.
    setup[0x211] = 1
    struct.pack_into("<II", setup, 0x248, 0, len(packed))
    return bytes(setup) + packed


def write(folder, **sizes):
    """Fills the folder with a kernel that has every layer, and with others that each lack something."""
    ours = bzimage(elf(**sizes))
    files = {
        "ours": ours,
        "distribution": bzimage(elf(layers=0, **sizes)),
        "fixed": bzimage(elf(relocations=False, **sizes)),
        "no-pvh": bzimage(elf(pvh=False, **sizes)),
        "randomized": bzimage(elf(relocations=False, randomized=True, **sizes)),
        "elf": elf(**sizes),
        "truncated": ours[:-40],
        "text": b"no kernel\n" * 100,
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def write_without_integrity(path):
    """Writes a kernel that has KHide and the other layers."""
    path.write_bytes(bzimage(elf(layers=EVERY_LAYER & ~0x40)))
    return path
