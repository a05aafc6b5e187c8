# SPDX-License-Identifier: MIT
"""Calls the domain builder's loader, hv/kaslr-loader. The tests hold these definitions against its kaslr.h."""

import ctypes
import os
import pkgutil
from collections.abc import Sequence
from ctypes import Array, Structure, byref, c_bool, c_char, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from functools import cache

from .. import XenveilError, seeds

LIBRARY = "libkaslr.so"
SEED_SIZE = seeds.SIZE
ALIGN = 2 << 20
MAX_IMAGE_SIZE = 512 << 20
ENTRY_ADDRESS = 0x1000000
ENTRY_SIZE = 0x7000
NOTE_NAME = b"xenveil"
NOTE_RANDOMIZED = 0x78760002
DECLARED_LAYERS = {"diversity": 4, "khide": 1, "lazarus": 8, "flare": 16, "adelie": 32, "integrity": 64}
# This bit of the ELF note's layers says that the kernel was linked so that its functions can move.
SHUFFLEABLE = 2
ERRORS = {
    "NOT_BZIMAGE": 2,
    "TRUNCATED": 4,
    "CORRUPT": 5,
    "NO_RELOCATIONS": 7,
    "BAD_RELOCATIONS": 8,
    "BAD_PLAN": 16,
    "GRUB": 18,
    "UNIFIED_IMAGE": 19,
    "EFI_PROGRAM": 20,
    "RAMDISK": 21,
    "UNPACKED_COPY": 22,
}
# No domain builder starts a file that has one of these errors.
UNBOOTABLE = ("TRUNCATED", "UNIFIED_IMAGE", "EFI_PROGRAM", "RAMDISK", "UNPACKED_COPY")


class Range(Structure):
    _fields_ = (("start", c_uint64), ("end", c_uint64))


class Segment(Structure):
    _fields_ = (("data", c_void_p), ("size", c_uint64), ("address", c_uint64))


class Relocs(Structure):
    _fields_ = (("entries", c_void_p), ("count", c_size_t))


class Image(Structure):
    _fields_ = (
        ("segments", Segment * 16),
        ("nr_segments", c_uint),
        ("span", Range),
        ("notes", Range),
        ("alignment", c_uint64),
        ("entry", c_uint64),
        ("relocs", Relocs * 3),
        ("build_id", c_void_p),
        ("build_id_size", c_size_t),
        ("layers", c_uint32),
        ("randomized", c_bool),
        ("plan", c_void_p),
        ("plan_size", c_size_t),
    )


class Table(Structure):
    _fields_ = (("rows", c_void_p), *((name, c_uint32) for name in ("position", "row_size", "key", "nr_rows")))


class Plan(Structure):
    _fields_ = (
        ("nr_units", c_uint32),
        ("nr_tables", c_uint32),
        ("tables", Table * 16),
        ("refs", Relocs),
        ("symbols", c_uint32 * 7),
        ("flag", c_uint32),
        ("largest_slice", c_uint32),
    )


class Payload(Structure):
    _fields_ = (("offset", c_uint64), ("size", c_uint64), ("unpacked_size", c_uint64))


class Memory(Structure):
    _fields_ = (("ram", Range * 16), ("nr_ram", c_uint), ("busy", Range * 16), ("nr_busy", c_uint))


class KaslrLayout(Structure):
    _fields_ = tuple(
        (name, c_uint64) for name in ("virtual_offset", "physical_address", "virtual_slots", "physical_slots")
    )


@cache
def _library() -> ctypes.CDLL:
    """Loads the library from a copy in memory, since the package may be a zip file, which dlopen() cannot read."""
    with os.fdopen(os.memfd_create(LIBRARY), "wb") as file:
        file.write(pkgutil.get_data(__package__, LIBRARY) or b"")
        file.flush()
        library = ctypes.CDLL(f"/proc/self/fd/{file.fileno()}")
    library.kaslr_strerror.restype = library.xenveil_near_miss.restype = ctypes.c_char_p
    library.kaslr_scratch_words.restype = c_size_t
    return library


class LoaderError(XenveilError):
    def __init__(self, code: int):
        super().__init__(_library().kaslr_strerror(code).decode())
        self.code = code
        # Not even the stock builder can start such a file.
        self.is_unbootable = code in (ERRORS[name] for name in UNBOOTABLE)
        self.is_damage = code in (ERRORS["BAD_RELOCATIONS"], ERRORS["BAD_PLAN"])


def error(name: str) -> LoaderError:
    return LoaderError(ERRORS[name])


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_library(), f"kaslr_{function}")(*arguments):
        raise LoaderError(code)


def near_miss(key: str) -> str | None:
    """The remedy, if xl and libxl take this word for one of xenveil's keys."""
    remedy: bytes | None = _library().xenveil_near_miss(os.fsencode(key))
    return remedy.decode() if remedy else None


def buffer(data: bytearray, offset: int = 0) -> Array[c_char]:
    return (c_char * (len(data) - offset)).from_buffer(data, offset)


def find_payload(file: bytearray) -> Payload | None:
    """Returns where a bzImage has its compressed payload, or None if the file is no bzImage."""
    payload = Payload()
    try:
        _call("check_bzimage", byref(payload), buffer(file), c_size_t(len(file)))
    except LoaderError as refusal:
        if refusal.code != ERRORS["NOT_BZIMAGE"]:
            raise
        return None
    return payload


def check_expansion(packed: int, unpacked: int) -> None:
    """Refuses a decompression bomb."""
    _call("check_expansion", c_uint64(packed), c_uint64(unpacked))


def guest_memory(ram_end: int, ramdisk_size: int = 0, cmdline: bytes = b"") -> Memory:
    """Returns the memory that is left for the kernel. The builder puts the ramdisk behind the entry area."""
    memory = Memory(((ENTRY_ADDRESS + ENTRY_SIZE + ramdisk_size, ram_end),), 1)
    _call("apply_cmdline", byref(memory), cmdline)
    return memory


class LoadableKernel:
    """A kernel's ELF file and relocations, which the loader has parsed. Addresses are physical ones, as linked."""

    def __init__(self, payload: bytearray):
        self.payload = payload
        self.image = Image()
        # The image points into the payload. Python does not resize a bytearray while a view like this one exists.
        self._pinned = buffer(payload)
        _call("parse", byref(self.image), self._pinned, c_size_t(len(payload)))
        self.start: int = self.image.span.start
        self.size: int = self.image.span.end - self.start
        self.build_id = ctypes.string_at(self.image.build_id, self.image.build_id_size).hex()

    @property
    def has_relocations(self) -> bool:
        return bool(self.image.relocs[-1].count)

    def check_relocatable(self) -> None:
        _call("check_relocatable", byref(self.image))

    def relocations(self) -> list[Sequence[int]]:
        """Returns the three lists of relocations: 64-bit, inverse 32-bit and 32-bit."""
        return [memoryview(ctypes.string_at(each.entries, 4 * each.count)).cast("I") for each in self.image.relocs]

    def plan(self) -> Plan:
        plan = Plan()
        _call("parse_plan", byref(plan), byref(self.image))
        return plan

    def place(self, ram_end: int, seed: bytes) -> KaslrLayout:
        return self.place_in(guest_memory(ram_end), seed)

    def place_in(self, memory: Memory, seed: bytes) -> KaslrLayout:
        layout = KaslrLayout()
        _call("place", byref(layout), byref(self.image), byref(memory), seed)
        return layout

    def load(self, virtual_offset: int, order: Array[c_uint32] | None = None) -> bytearray:
        loaded = bytearray(self.size)
        arguments = buffer(loaded), byref(self.image), c_uint64(virtual_offset)
        if order is None:
            _call("load", *arguments)
        else:
            plan = byref(self.plan())
            _call("load_shuffled", *arguments, plan, order, (c_uint32 * _library().kaslr_scratch_words(plan))())
        return loaded

    def entry_area(self, layout: KaslrLayout) -> bytearray:
        area = bytearray(ENTRY_SIZE)
        _library().kaslr_build_entry(buffer(area), byref(self.image), byref(layout))
        return area


def draw_order(plan: Plan, seed: bytes) -> Array[c_uint32]:
    order: Array[c_uint32] = (c_uint32 * plan.nr_units)()
    _library().kaslr_draw_order(order, plan.nr_units, seed)
    return order


def unit_moves(plan: Plan, order: Array[c_uint32]) -> list[int]:
    moves = (ctypes.c_int32 * plan.nr_units)()
    _library().kaslr_unit_moves(moves, byref(plan), order)
    return list(moves)


def unit_sizes(plan: Plan) -> list[int]:
    code = plan.tables[0]
    return [rows * code.row_size for rows in memoryview(ctypes.string_at(code.rows, 2 * plan.nr_units)).cast("H")]
