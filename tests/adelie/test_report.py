# SPDX-License-Identifier: MIT
"""What a guest writes about its modules is untrusted."""

import random

from xenveil.xen import moving_modules

REPORT = (
    "* period_ms=20 places=6442450944 stacks=8 stack_misses=0\n"
    "ext4 moves=12 period_us=20010 generations=1 oldest_us=3500 later=1\n"
    "aes fixed: enc \x1b[2Jdoes not\n"
)


def test_report_is_read_and_shown():
    assert list(moving_modules.describe(moving_modules.parse(REPORT))) == [
        "a move every 20 ms; 32.6 bits of entropy",
        "8 random stacks; 0 calls found none free",
        "ext4: 12 moves, every 20.0 ms; 1 live, the oldest 3.5 ms old",
        r"aes: does not move: enc \x1b[2Jdoes not",
    ]


def test_less_entropy_has_its_reason():
    (first, *_) = moving_modules.describe(moving_modules.parse(REPORT.replace("6442450944", "129024")))
    assert first.endswith("17.0 bits of entropy, as a return thunk keeps them near the kernel")


def test_any_text_gives_plain_lines(long):
    draw = random.Random(1)
    pieces = [*REPORT.split(), " ", "\n", "=", "0", "9" * 5000, "\x1b", "\u0663", "places=0", "{moves}", "\r"]
    for _ in range(50_000 if long else 2000):
        at = draw.randrange(len(REPORT))
        text = REPORT[:at] + "".join(draw.choices(pieces, k=draw.randrange(4))) + REPORT[at + draw.randrange(9) :]
        assert all(
            line.isprintable() and len(line) < 1000 for line in moving_modules.describe(moving_modules.parse(text))
        )
