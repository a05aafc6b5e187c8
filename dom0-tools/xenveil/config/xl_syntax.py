# SPDX-License-Identifier: MIT
"""The syntax of an xl config, quirks included. The tests hold it against Xen's libxlutil."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from .. import XenveilError
from .guest_config import ConfigError, foreign_character, quoted

MAX_DEPTH = 32

Value = str | list["Value"]

TOKEN = re.compile(
    rb"""(?P<key>[a-z][._0-9a-z]*) | (?P<number>[0-9][0-9a-fx]*) | (?P<space>[ \t]+) | (?P<newline>(?:\#.*)?\n)
    | (?P<string>'(?:[^'\\\n]|\\.)*+' | "(?:[^"\\\n]|\\.)*+") | \+= | [][,=;]""",
    re.X,
)
# libxlutil accepts an octal escape only if strtoul() consumes two more characters, and then yields no byte for it.
ESCAPE = re.compile(rb"\\(?:[0-7](?:[0-9]{2,3}|[\s+-][0-9]{1,2}|\s[\s+-][0-9])|(.))")
ESCAPED = dict(zip(b"\"'\\abfnrtv", b"\"'\\\a\b\f\n\r\t\v", strict=True))


class Assignment(NamedTuple):
    key: str
    value: Value
    line: int
    appends: bool
    # The offsets in the file of its key, and of the end of its value.
    start: int
    end: int


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    start: int
    end: int


def _why_stray(rest: bytes) -> str:
    """Explains why no token starts at the beginning of rest."""
    text = rest[:80].decode(errors="surrogateescape")
    if text[0] == "\r":
        return "xl refuses the carriage returns of Windows line ends (CRLF); convert the file with dos2unix"
    if text[0] in "'\"":
        return foreign_character(text.partition("\n")[0]) or "this string is not closed on its line; add the quote"
    if text[0] == "#":
        return "xl refuses a comment that ends the file without a newline; add one"
    if "A" <= text[0] <= "Z":
        return f"xl refuses {quoted(text.split()[0])}; write keys in lower case, text in quotes, and True as 1"
    return foreign_character(text[0]) or (
        f"xl refuses {quoted(text[0])} outside quotes; write key = value, with text in quotes, and no Python"
    )


def _dequote(string: bytes, line: int) -> str:
    def unescape(escape: re.Match[bytes]) -> bytes:
        if escape[1] and escape[1][0] not in ESCAPED:
            raise ConfigError(line, f"xl refuses the escape {quoted(os.fsdecode(escape[0]))}; double the backslash")
        return bytes([ESCAPED[escape[1][0]]]) if escape[1] else b""

    if b"\0" in string:
        raise ConfigError(line, "this string has a NUL byte; remove it")
    return os.fsdecode(ESCAPE.sub(unescape, string[1:-1]))


def _tokens(data: bytes) -> Iterator[Token]:
    at, line = 0, 1
    while at < len(data):
        match = TOKEN.match(data, at)
        if not match:
            # libxlutil notices a stray byte only as it reads the next one, so it lets the file's last byte pass.
            if at == len(data) - 1:
                break
            raise ConfigError(line, _why_stray(data[at:]))
        kind, at = match.lastgroup or match[0].decode(), match.end()
        if kind != "space":
            text = _dequote(match[0], line) if kind == "string" else os.fsdecode(match[0])
            yield Token(kind, text, line, *match.span())
        line += kind == "newline"
    yield Token("end", "", line, at, at)


class _Parser:
    def __init__(self, data: bytes):
        self._tokens = _tokens(data)
        self._next = next(self._tokens)
        self._taken_up_to = 0

    def _take(self, *kinds: str) -> Token | None:
        token = self._next
        if token.kind not in kinds:
            return None
        self._next, self._taken_up_to = next(self._tokens, token), token.end
        return token

    def _expect(self, wanted: str, *kinds: str) -> Token:
        if token := self._take(*kinds):
            return token
        ends = {"newline": "the end of the line", "end": "the end of the file"}
        found = ends.get(self._next.kind) or quoted(self._next.text)
        raise ConfigError(self._next.line, f"xl finds {found} where it expects {wanted}")

    def _skip_newlines(self) -> None:
        while self._take("newline"):
            pass

    def _value(self, depth: int) -> Value:
        token = self._expect("a value; put text in quotes", "string", "number", "[")
        if token.kind != "[":
            return token.text
        if depth == MAX_DEPTH:
            raise ConfigError(token.line, f"lists are nested beyond the limit of {MAX_DEPTH}; xl needs only two")
        items: list[Value] = []
        while True:
            self._skip_newlines()
            if self._take("]"):
                return items
            items.append(self._value(depth + 1))
            self._skip_newlines()
            if self._expect('"," or "]"', ",", "]").kind == "]":
                return items

    def assignments(self) -> Iterator[Assignment]:
        while not self._take("end"):
            if self._take("newline", ";"):
                continue
            key = self._expect("a key", "key")
            appends = self._expect('"="', "=", "+=").kind == "+="
            yield Assignment(key.text, self._value(0), key.line, appends, key.start, self._taken_up_to)
            self._expect("the end of the line; put text and units in quotes", "newline", ";", "end")


def string(text: object) -> str:
    """Returns the text in quotes, as xl reads it back."""
    if not str(text).isprintable():
        raise XenveilError(f"an xl config cannot hold {str(text)!r}; use printable characters")
    return '"{}"'.format(str(text).replace("\\", "\\\\").replace('"', '\\"'))


def parse(data: bytes) -> list[Assignment]:
    return list(_Parser(data).assignments())


def resolve(assignments: list[Assignment]) -> dict[str, Assignment]:
    """Returns the final value of each key: the last assignment wins, and += appends."""
    final: dict[str, Assignment] = {}
    for each in assignments:
        value: Value = list(each.value) if isinstance(each.value, list) else each.value
        if each.appends and each.key in final:
            earlier = final[each.key].value
            if isinstance(earlier, list) and isinstance(value, list):
                earlier += value
                value = earlier
            elif isinstance(earlier, str) and isinstance(value, str):
                value = earlier + value
            else:
                raise ConfigError(each.line, "xl cannot add a list to a string, or the reverse; use one kind")
        final[each.key] = each._replace(value=value)
    return final
