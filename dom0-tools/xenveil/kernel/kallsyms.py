# SPDX-License-Identifier: MIT
"""Finds a kernel's own symbol table in its image, where nothing points to it."""

import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice
from typing import NamedTuple

from .. import XenveilError

# Each digit is a token of its own, so every table of tokens contains this run of bytes.
DIGITS = b"".join(b"%d\0" % digit for digit in range(10))
MAX_SYMBOLS = 1 << 21
MAX_CANDIDATES = 8
MAX_TOKEN = 64
# The last symbols mark ends that are rounded up, beyond what is loaded.
MAX_UNLOADED = 4 << 20
# Each part of the table is aligned to the first of these before Linux 7.0, and to the second since.
OLD_ALIGNMENT, ALIGNMENT = 8, 4
CODE_TYPES = ("t", "T", "w", "W")


class Symbol(NamedTuple):
    address: int
    name: str
    is_code: bool


def _occurrences(data: bytearray, pattern: bytes, start: int, end: int, backwards: bool = False) -> Iterator[int]:
    for _ in range(MAX_CANDIDATES):
        at = (data.rfind if backwards else data.find)(pattern, max(start, 0), end)
        if at < 0:
            return
        yield at
        start, end = (start, at) if backwards else (at + 1, end)


def _token_tables(data: bytearray) -> Iterator[tuple[int, int, list[str]]]:
    """Yields, for each likely table of tokens, its start, the end of the index that follows it, and its tokens."""
    for digits in _occurrences(data, DIGITS, 0, len(data)):
        rest = data[digits : digits + 16384].split(b"\0")[: 256 - ord("0")]
        end = digits + sum(len(token) + 1 for token in rest)
        for index in sorted({end + -end % alignment for alignment in (OLD_ALIGNMENT, ALIGNMENT)}):
            if index + 512 > len(data):
                break
            starts = struct.unpack_from("<256H", data, index)
            table = digits - starts[ord("0")]
            tokens = data[max(table, 0) : index].decode("latin-1").split("\0")[:256]
            sizes = [len(token) + 1 for token in tokens]
            if table > 0 and starts == (0, *accumulate(sizes[:-1])) and max(sizes) <= MAX_TOKEN:
                yield table, index + 512, tokens


def _from_base(data: bytearray, base: int, at: int, count: int) -> list[int]:
    offsets = struct.unpack_from(f"<{count}i", data, at)
    if offsets[-1] >= 0:
        return [base + offset for offset in offsets]
    # With CONFIG_KALLSYMS_ABSOLUTE_PERCPU, negative offsets count from the base, and the others are per-CPU addresses.
    return [offset if offset >= 0 else base - 1 - offset for offset in offsets]


def _places_with_base(data: bytearray, base: int, tokens: int, tokens_end: int) -> Iterator[tuple[int, int, int]]:
    """Yields guesses at the position of the symbols' count, the position of their offsets, and the count.

    The base is the landmark: its value is known, and it follows the offsets.
    """
    packed = struct.pack("<Q", base)
    # Since Linux 6.4 the offsets come after the tokens.
    for at in islice(_occurrences(data, packed, tokens_end, tokens_end + 4 * MAX_SYMBOLS), 1):
        for count in (at - tokens_end) // 4, (at - tokens_end) // 4 - 1:
            for found in _occurrences(data, struct.pack("<q", count), 0, tokens, backwards=True):
                yield found, tokens_end, count
    for at in _occurrences(data, packed, 0, tokens, backwards=True):
        count = int.from_bytes(data[at + 8 : at + 16], "little")
        yield at + 8, at - 4 * (count + count % 2), count


def _with_base(data: bytearray, base: int, tokens: int, tokens_end: int) -> Iterator[tuple[list[slice], list[int]]]:
    """Before Linux 7.0, the offsets count from kallsyms_relative_base."""
    for at, offsets, count in _places_with_base(data, base, tokens, tokens_end):
        if 0 < count <= MAX_SYMBOLS and offsets >= 0 and (names := _walk_names(data, at, tokens, count, OLD_ALIGNMENT)):
            yield names, _from_base(data, base, offsets, count)


def _without_base(data: bytearray, base: int, tokens: int, tokens_end: int) -> Iterator[tuple[list[slice], list[int]]]:
    """Since Linux 7.0, each offset counts from its own place. Only their order shows where they end."""
    addresses, last = [], 0
    for at in range(tokens_end, min(tokens_end + 4 * MAX_SYMBOLS, len(data) - 3), 4):
        position = at + int.from_bytes(data[at : at + 4], "little", signed=True)
        if not last <= position <= len(data) + MAX_UNLOADED:
            break
        addresses.append(base + (last := position))
    # The bytes behind the offsets may look like a few more offsets, so slightly lower counts are tried too.
    for count in range(len(addresses), 0, -1)[:MAX_CANDIDATES]:
        for at in _occurrences(data, struct.pack("<I", count), 0, tokens, backwards=True):
            if names := _walk_names(data, at, tokens, count, ALIGNMENT):
                yield names, addresses[:count]


def _walk_names(data: bytearray, at: int, end: int, count: int, alignment: int) -> list[slice] | None:
    """Returns where each name is, given the position of the count that comes before them.

    The result is None unless matching markers follow, as they do behind the real names.
    """
    first = at = at + alignment
    names, markers = [], []
    for number in range(count):
        if at + 2 > end or not data[at]:
            return None
        if not number % 256:
            markers.append(at - first)
        start, size = (at + 2, data[at] & 0x7F | data[at + 1] << 7) if data[at] & 0x80 else (at + 1, data[at])
        at = start + size
        names.append(slice(start, at))
    return names if data.startswith(struct.pack(f"<{len(markers)}I", *markers), at + -at % alignment) else None


class Kallsyms:
    """The symbol table in a loaded kernel, whose first byte has the address `base`."""

    def __init__(self, loaded: bytearray, base: int):
        self._data = loaded
        for table, end, self._tokens in _token_tables(loaded):
            for find in _with_base, _without_base:
                found = next(find(loaded, base, table, end), None)
                # Offsets that KHide has encrypted still have their landmarks, but they do not ascend.
                if found and found[1] == sorted(found[1]):
                    self._names, self._addresses = found
                    return
        raise XenveilError(
            "the kernel's symbol table was not found; it needs CONFIG_KALLSYMS=y, and Linux 6.1 or later"
        )

    def _entry(self, number: int) -> str:
        """Returns a symbol's entry, which is one letter for its type and then its name."""
        return self._data[self._names[number]][:512].decode("latin-1").translate(self._tokens)[:512]

    def at_or_before(self, address: int) -> Symbol | None:
        """Returns the symbol that covers an address. Of several at one address it is the first, as in the kernel."""
        if not (following := bisect_right(self._addresses, address)):
            return None
        start = self._addresses[following - 1]
        entry = self._entry(bisect_left(self._addresses, start))
        return Symbol(start, entry[1:], entry.startswith(CODE_TYPES))

    def address_after(self, address: int) -> int | None:
        following = bisect_right(self._addresses, address)
        return self._addresses[following] if following < len(self._addresses) else None

    def functions(self, text: range) -> list[int]:
        """Returns the addresses at which functions start, without those of the padding before them."""
        numbers = range(bisect_left(self._addresses, text.start), bisect_left(self._addresses, text.stop))
        return sorted({self._addresses[number] for number in numbers if self._entry(number)[1:7] != "__pfx_"})

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for number, address in enumerate(self._addresses):
            found[self._entry(number)[1:]].append(address)
        return found

    def addresses(self, name: str) -> list[int]:
        return self._by_name.get(name, [])
