# SPDX-License-Identifier: MIT
"""xenveil reads a config as the built libxlutil does, and knows the keys that xl reads."""

import ctypes
import os
import random
import re
from ctypes import byref, c_char_p, c_long, c_void_p

import pytest
from elftools.elf.elffile import ELFFile

from support import BUILD, CACHE, TOP
from xenveil.config import xl_syntax
from xenveil.config.guest_config import ConfigError
from xenveil.config.xl_config import to_number
from xenveil.config.xl_keys import XL_KEYS

pytestmark = pytest.mark.xen

KEYS = ("a", "b.c_1", "kaslr")
# These fragments cover what an editor or a slip might leave in a config, and every rule of the lexer.
NOISE = [
    *(bytes([byte]) for byte in b"\n\n  \t\r,;[]=+-#'\"\\xX019a.(:_\x0c\xff"),
    *(text.encode() for text in ("\ufeff", "\u201c", "\u00a0", "+=", "# c\n", "True", "\\x41", "\\101", "\\1 2")),
]
ATOMS = [
    *rb"1 0 010 08 0x1f 0x 12ab 9223372036854775807 9223372036854775808".split(),
    *rb""" "" 'x' "-5" "+0X1f" "\t7" "a#b;c" "\"\'\\" '\a\b\f\n\r\t\v' "\0123" "\7+1" "\18" "\q" '"' """.split(),
    b'" 7"',
    b'"7 "',
    b'"\\1  23"',
    '"\u201cx\u201d"'.encode(),
]


class Libxlutil:
    def __init__(self):
        libraries = BUILD / "xen/usr/lib/x86_64-linux-gnu"
        # The dynamic linker does not search the build, so the library's dependencies from there are opened first.
        self.library = ctypes.CDLL(self._with_dependencies(libraries / "libxlutil.so"))
        self.library.xlu_cfg_init.restype = self.library.xlu_cfg_get_listitem2.restype = c_void_p
        libc = ctypes.CDLL(None)
        libc.fopen.restype = c_void_p
        self.report = c_void_p(libc.fopen(os.devnull.encode(), b"w"))

    def _with_dependencies(self, path):
        with path.open("rb") as file:
            for tag in ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED"):
                if path.with_name(tag.needed).exists():
                    ctypes.CDLL(self._with_dependencies(path.with_name(tag.needed)))
        return str(path)

    def _items(self, config, items):
        found = []
        while item := self.library.xlu_cfg_get_listitem2(items, len(found)):
            text, inner = c_char_p(), c_void_p()
            if self.library.xlu_cfg_value_get_string(config, c_void_p(item), byref(text), 1):
                assert self.library.xlu_cfg_value_get_list(config, c_void_p(item), byref(inner), 1) == 0
            found.append(self._items(config, inner) if inner else os.fsdecode(text.value))
        return found

    def _setting(self, config, key):
        text, items, number = c_char_p(), c_void_p(), c_long()
        if not self.library.xlu_cfg_get_list(config, key, byref(items), None, 1):
            return self._items(config, items), None
        if self.library.xlu_cfg_get_string(config, key, byref(text), 1):
            return None
        is_number = not self.library.xlu_cfg_get_long(config, key, byref(number), 1)
        return os.fsdecode(text.value), number.value if is_number else None

    def read(self, data):
        config = c_void_p(self.library.xlu_cfg_init(self.report, b"test"))
        refused = self.library.xlu_cfg_readdata(config, data, len(data))
        result = None if refused else [self._setting(config, key.encode()) for key in KEYS]
        self.library.xlu_cfg_destroy(config)
        return result

    def takes_disk(self, spec):
        config = c_void_p(self.library.xlu_cfg_init(self.report, b"test"))
        # The buffer only has to be larger than a libxl_device_disk.
        disk = ctypes.create_string_buffer(4096)
        refused = self.library.xlu_disk_parse(config, 1, byref(c_char_p(spec.encode())), disk)
        self.library.xlu_cfg_destroy(config)
        return not refused


def ours(data):
    try:
        keys = xl_syntax.resolve(xl_syntax.parse(data))
    except ConfigError:
        return None
    return [
        each and (each.value, None if each.appends or isinstance(each.value, list) else to_number(each.value))
        for each in map(keys.get, KEYS)
    ]


def draw_value(rng, depth=0):
    if depth == 3 or rng.random() < 0.7:
        return rng.choice(ATOMS)
    comma = rng.choice([b",", b" ,\n", b"\n, # c\n"])
    items = comma.join(draw_value(rng, depth + 1) for _ in range(rng.randrange(4)))
    return b"[" + rng.choice([b"", b"\n "]) + items + rng.choice([b"", b",", b"\n", b",\n"]) + b"]"


def draw_config(rng):
    data = b""
    for _ in range(rng.randrange(4)):
        data += rng.choice(KEYS).encode() + rng.choice([b"=", b" = ", b"\t=  ", b" += "]) + draw_value(rng)
        data += rng.choice([b"\n", b"\n\n", b";", b" # c\r\n", b" ;\n"])
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        at = rng.choice([rng.randint(0, len(data)), max(len(data) - 1, 0), len(data)])
        data = data[:at] + rng.choice([b"", *NOISE]) + data[at + rng.randrange(2) :]
    return data


def test_same_values_and_same_refusals_as_libxlutil(long):
    real, rng, count = Libxlutil(), random.Random(8), 1_000_000 if long else 30_000
    refused = 0
    for _ in range(count):
        data = draw_config(rng)
        expected = real.read(data)
        assert ours(data) == expected, data
        refused += expected is None
    assert 0.2 < refused / count < 0.8


@pytest.mark.parametrize("data", [b"a = 1 # c", b"a = 1\r\n", b"\xef\xbb\xbfa = 1\n", b"a = b\n", b"A = 1\n"])
def test_what_looks_harmless_is_refused_by_both(data):
    assert (Libxlutil().read(data), ours(data)) == (None, None)


@pytest.mark.parametrize(("word", "known"), [("discard", True), ("trusted", False), ("untrusted", False)])
def test_disks_have_no_word_for_trust(word, known):
    assert Libxlutil().takes_disk(f"{word},vdev=xvda,target=/a") == known


def test_xl_takes_the_disks_of_our_examples():
    pages = TOP / "README.md", *TOP.glob("docs/*.md"), *TOP.glob("driver-domain/example/*.cfg")
    specs = [spec for page in pages for spec in re.findall(r'(?m)^disk = \["(.*?)"', page.read_text())]
    assert len(specs) >= 2
    real = Libxlutil()
    assert [spec for spec in specs if not real.takes_disk(spec)] == []


def test_keys_are_those_in_the_source_of_xl():
    source = (CACHE / "xen/tree/tools/xl/xl_parse.c").read_text()
    keys = set(re.findall(r'xlu_cfg_\w+\s*\(\s*config,\s*"([^"]+)"', source))
    keys |= {f"device_model_args{suffix}" for suffix in re.findall(r"parse_extra_args\((_\w+)\)", source)}
    assert keys == XL_KEYS
