# SPDX-License-Identifier: MIT
"""Reads bytes that come in pieces, so that a large file or what it unpacks to is never in memory whole."""

import re
from collections.abc import Iterable, Iterator

NOT_ZERO = re.compile(rb"[^\0]")
# LZ4 and LZO data comes in blocks. The largest input needs fewer than this, and this many take no time to refuse.
MAX_BLOCKS = 16384


def blocks(data: bytes, size: int) -> Iterator[bytes]:
    return (data[at : at + size] for at in range(0, len(data), size))


class Reader:
    def __init__(self, pieces: Iterable[bytes]):
        self._pieces, self._piece, self._at = filter(None, pieces), b"", 0
        self._dropped = 0

    @property
    def position(self) -> int:
        """How many bytes have been read."""
        return self._dropped + self._at

    def peek(self, count: int) -> bytes:
        """Returns the next bytes without consuming them. There are fewer only at the end of the input."""
        while len(self._piece) - self._at < count and (more := next(self._pieces, None)):
            self._dropped += self._at
            self._piece, self._at = self._piece[self._at :] + more, 0
        return self._piece[self._at : self._at + count]

    def some(self, most: int) -> bytes:
        """Consumes at least one byte, and as many as the current piece has, up to the given number."""
        if not self.peek(1):
            raise EOFError
        part = self._piece[self._at : self._at + most]
        self._at += len(part)
        return part

    def put_back(self, count: int) -> None:
        """Returns the end of what the last call of some() gave to the input."""
        self._at -= count

    def take(self, count: int) -> bytes:
        parts = []
        while count:
            parts.append(self.some(count))
            count -= len(parts[-1])
        return b"".join(parts)

    def skip(self, count: int) -> None:
        while count:
            count -= len(self.some(count))

    def skip_zeros(self) -> bool:
        """Returns whether anything follows the zeros."""
        while self.peek(1):
            if found := NOT_ZERO.search(self._piece, self._at):
                self._at = found.start()
                return True
            self._at = len(self._piece)
        return False
