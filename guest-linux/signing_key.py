# SPDX-License-Identifier: MIT
"""Prints the RSA key that follows from the secret on standard input."""

import sys

from Cryptodome.Hash import SHAKE256
from Cryptodome.PublicKey import RSA

if __name__ == "__main__":
    stream = SHAKE256.new(sys.stdin.buffer.read())
    print(RSA.generate(3072, randfunc=stream.read).export_key().decode())
