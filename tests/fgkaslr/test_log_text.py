# SPDX-License-Identifier: MIT
"""A log's bytes become the same lines however it was saved, and no text can make the reader fail."""

import random

import pytest

from xenveil.kernel import logs

LINES = ["[    1.000000] RIP: 0010:vfs_read+0x5/0x20", "R13: ffffffff81234567", "charset=koi8-r Comm: caf\u00e9 \u2014"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("colour", ["", "\x1b[0;1;31m" * 9], ids=["plain", "coloured"])
@pytest.mark.parametrize("lines", [[], ["ffffffff81234567"], LINES[::-1], LINES * 300], ids=len)
def test_every_encoding_gives_the_same_lines(encoding, colour, lines):
    text = "\ufeff" * ("16" in encoding) + "".join(f"{colour}{line}\r\n" for line in lines)
    assert logs.decode(text.encode(encoding)) == lines


def test_noise_from_a_serial_line_spoils_no_other_line():
    draw, clean = random.Random(1), "\n".join(LINES[:2]).encode()
    for _ in range(200):
        noise = b" " + draw.randbytes(draw.randrange(1, 300))
        assert logs.decode(clean + b"\n" + noise)[:2] == logs.decode(noise + b"\n" + clean)[-2:] == LINES[:2]


def test_utf_16_that_is_cut_within_a_character_is_named():
    (part,) = logs.split(logs.decode(LINES[1].encode("utf-16")[:-1]))
    assert [mention.problem for mention in part.mentions] == [logs.WIDE]


def test_any_log_can_be_read(long):
    words = ["ffffffff81", "0x", "23abcd", "+0x1/0x", "f", " ", "\n", "\r", "[", "] ", "1.000000", "\x1b["]
    words += ["Kernel Offset: 0x", " from", "d3v0 KHide:", "Linux version ", "(XEN) ", "(d3) ", "<4>", "#012"]
    words += ["RIP:    0010:[<", "CONTEXT: hvm guest (d3v0)", ">>> Domain 3 <<<", "Dumping guest's current state at "]
    words += ["Domain 3 (vcpu#0) crashed on ", "reboot: Power down", "é", "\ud800", "\\", "\0"]
    generator, mentions = random.Random(1), 0
    for _ in range(50_000 if long else 1000):
        lines = logs.decode("".join(generator.choices(words, k=100)).encode(errors="surrogatepass"))
        for mention in (each for part in logs.split(lines) for each in part.mentions):
            assert mention.text in lines[mention.line][: mention.end]
            mentions += 1
    assert mentions > 100
