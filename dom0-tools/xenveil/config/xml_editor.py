# SPDX-License-Identifier: MIT
"""Changes elements in the text of a libvirt domain, and leaves every other byte as it is.

A library that parses and writes XML again would change the quotes and the spacing of the whole file.
"""

import re
from xml.etree.ElementTree import Element

from .libvirt_xml import Document

TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*+>""")
INDENT = b"  "


class XmlEditor:
    def __init__(self, data: bytes):
        self.data = data
        self._document = Document(data)

    def find(self, path: str) -> list[Element]:
        return self._document.root.findall(path)

    def _splice(self, start: int, end: int, text: bytes) -> None:
        self.data = self.data[:start] + text + self.data[end:]
        self._document = Document(self.data)

    def _end_of_tag(self, start: int) -> int:
        tag = TAG.match(self.data, start)
        assert tag
        return tag.end()

    def _is_one_tag(self, element: Element) -> bool:
        return self.data.endswith(b"/>", 0, self._end_of_tag(self._document.starts[element]))

    def _span(self, element: Element) -> tuple[int, int]:
        start = self._document.starts[element]
        return start, self._end_of_tag(start if self._is_one_tag(element) else self._document.end_tags[element])

    def _margin(self, offset: int) -> bytes:
        """Returns the line break and the indent before this offset, if nothing else is between them and it."""
        found = re.search(rb"\r?\n[ \t]*\Z", self.data[max(offset - 200, 0) : offset])
        return found[0] if found else b""

    def drop(self, element: Element) -> None:
        """Like every change, this makes the elements that were found before it unusable."""
        start, end = self._span(element)
        self._splice(start - len(self._margin(start)), end, b"")

    def remove(self, *paths: str) -> None:
        for path in paths:
            while found := self.find(path):
                self.drop(found[0])

    def append(self, parent: str, text: str) -> None:
        element, child = self.find(parent)[0], text.encode("ascii", "xmlcharrefreplace")
        start, end = self._span(element)
        if self._is_one_tag(element):
            name = re.split(rb"[\s/]", self.data[start + 1 : end])[0]
            self._splice(end - len(b"/>"), end, b">" + child + b"</" + name + b">")
            return
        closing = self._document.end_tags[element]
        margin = self._margin(closing)
        inner = margin and margin + INDENT
        self._splice(closing - len(margin), closing - len(margin), inner + child.replace(b"\n", inner))

    def put(self, path: str, text: str) -> None:
        """Replaces the first element at this path, or else adds one to the path's parent."""
        if found := self.find(path):
            self._splice(*self._span(found[0]), text.encode("ascii", "xmlcharrefreplace"))
        else:
            self.append(path.rpartition("/")[0] or ".", text)

    def remove_attribute(self, path: str, name: str) -> None:
        start = self._document.starts[self.find(path)[0]]
        end = self._end_of_tag(start)
        attribute = rb"""\s+%s\s*=\s*("[^"]*"|'[^']*')""" % name.encode()
        self._splice(start, end, re.sub(attribute, b"", self.data[start:end]))
