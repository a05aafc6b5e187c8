# SPDX-License-Identifier: MIT
"""Finds a kernel's own symbol table in its image, where nothing points to it."""

import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from . import XenveilError

# Each digit is a token of its own.
DIGITS = b"".join(b"%d\0" % digit for digit in range(10))
MAX_SYMBOLS = 1 << 21
MAX_CANDIDATES = 8
MAX_TOKEN = 64


class Place(NamedTuple):
    function: str
    offset: int
    size: int


def _occurrences(data: bytearray, pattern: bytes, start: int, end: int, backwards: bool = False) -> Iterator[int]:
    for _ in range(MAX_CANDIDATES):
        at = (data.rfind if backwards else data.find)(pattern, max(start, 0), end)
        if at < 0:
            return
        yield at
        start, end = (start, at) if backwards else (at + 1, end)


def _token_tables(data: bytearray) -> Iterator[tuple[int, int, list[str]]]:
    """Start, end of the index behind it, and the tokens."""
    for digits in _occurrences(data, DIGITS, 0, len(data)):
        rest = data[digits : digits + 16384].split(b"\0")[: 256 - ord("0")]
        index = digits + sum(len(token) + 1 for token in rest)
        index += -index % 8
        if index + 512 <= len(data):
            starts = struct.unpack_from("<256H", data, index)
            table = digits - starts[ord("0")]
            if table > 0 and not starts[0] and starts[ord("9")] == starts[ord("0")] + 18:
                tokens = data[table:index].decode("latin-1").split("\0")[:256]
                if max(map(len, tokens)) <= MAX_TOKEN:
                    yield table, index + 512, tokens


def _candidates(data: bytearray, base: bytes, tokens: int, tokens_end: int) -> Iterator[tuple[int, int, int]]:
    """Where the count and the offsets might be, and the count. The base follows the offsets."""
    # Since Linux 6.4 the offsets come after the tokens.
    for at in islice(_occurrences(data, base, tokens_end, tokens_end + 4 * MAX_SYMBOLS), 1):
        for count in (at - tokens_end) // 4, (at - tokens_end) // 4 - 1:
            for found in _occurrences(data, struct.pack("<q", count), 0, tokens, backwards=True):
                yield found, tokens_end, count
    for at in _occurrences(data, base, 0, tokens, backwards=True):
        count = int.from_bytes(data[at + 8 : at + 16], "little")
        yield at + 8, at - 4 * (count + count % 2), count


def _walk_names(data: bytearray, at: int, end: int, count: int) -> list[slice] | None:
    """None unless the markers follow, as they do behind the real names."""
    first, names, markers = at, [], []
    for number in range(count):
        if at + 2 > end or not data[at]:
            return None
        if not number % 256:
            markers.append(at - first)
        start, size = (at + 2, data[at] & 0x7F | data[at + 1] << 7) if data[at] & 0x80 else (at + 1, data[at])
        at = start + size
        names.append(slice(start, at))
    return names if data.startswith(struct.pack(f"<{len(markers)}I", *markers), at + -at % 8) else None


class Kallsyms:
    """Of a kernel that is loaded at its link address, base."""

    def __init__(self, loaded: bytearray, base: int):
        self._data = loaded
        for table, end, self._tokens in _token_tables(loaded):
            for at, offsets, count in _candidates(loaded, struct.pack("<Q", base), table, end):
                names = 0 < count <= MAX_SYMBOLS and offsets >= 0 and _walk_names(loaded, at + 8, table, count)
                if names:
                    self._names = names
                    self._addresses = self._decode(struct.unpack_from(f"<{count}i", loaded, offsets), base)
                    return
        raise XenveilError(
            "the kernel's symbol table was not found; it needs CONFIG_KALLSYMS=y, and Linux 6.1 or later"
        )

    @staticmethod
    def _decode(offsets: tuple[int, ...], base: int) -> list[int]:
        if offsets[-1] >= 0:
            return [base + offset for offset in offsets]
        # The positive ones are per-CPU variables then.
        return [offset if offset >= 0 else base - 1 - offset for offset in offsets]

    def _name(self, number: int) -> str:
        """Without the letter for its type."""
        return self._data[self._names[number]][:512].decode("latin-1").translate(self._tokens)[1:512]

    def place(self, address: int) -> Place | None:
        """As the kernel would print it."""
        following = bisect_right(self._addresses, address)
        if not 0 < following < len(self._addresses):
            return None
        start = self._addresses[following - 1]
        return Place(
            self._name(bisect_left(self._addresses, start)), address - start, self._addresses[following] - start
        )

    def _size(self, start: int) -> int | None:
        following = bisect_right(self._addresses, start)
        return self._addresses[following] - start if following < len(self._addresses) else None

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for number, address in enumerate(self._addresses):
            found[self._name(number)].append(address)
        return found

    def address(self, function: str, size: int | None = None) -> int | None:
        """None unless just one function has that name and that size."""
        found = self._by_name.get(function, [])
        if size is not None:
            found = [address for address in found if self._size(address) == size]
        return found[0] if len(found) == 1 else None
