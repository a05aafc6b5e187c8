# SPDX-License-Identifier: MIT
"""Reads the networks for --wifi, which are in wpa_supplicant's own format."""

import re
from pathlib import Path

from .. import XenveilError, files

MAX_SIZE = 1 << 20
# These turn on what WPA3 needs, wherever the access point has it. The file's own settings come later, and so win.
SETTINGS = b"ctrl_interface=/run/wpa_supplicant\npmf=1\nsae_pwe=2\n"
WPA2_OR_WPA3 = b"key_mgmt=WPA-PSK WPA-PSK-SHA256 SAE"
NETWORK = re.compile(rb"^network=\{\n(.*?)^\}$", re.M | re.S)
PASSPHRASE = re.compile(rb'^(psk|sae_password)="(.*)"', re.M)


def _tidy(line: bytes) -> bytes:
    """wpa_supplicant takes no blanks around the = of a line, and none before its brace."""
    return re.sub(rb"^(\w+)\s*=\s*", rb"\1=", line.strip())


def _completed(network: re.Match[bytes]) -> bytes:
    """A key in hex does not do for WPA3, so only a network with its passphrase gets both kinds."""
    if not (secret := PASSPHRASE.search(network[1])):
        return network[0]
    if secret[1] == b"psk" and not 8 <= len(secret[2]) <= 63:
        raise XenveilError("a psk for --wifi needs 8 to 63 characters; for another length, write sae_password")
    return b"network={\n%s\n%s}" % (WPA2_OR_WPA3 if secret[1] == b"psk" else b"key_mgmt=SAE", network[1])


def config_from(path: Path) -> bytes:
    data = files.read(path, MAX_SIZE, "the file of networks", "name a wpa_supplicant.conf")
    if path.is_file() and path.stat().st_mode & 0o077:
        raise XenveilError(f"others than its owner may read the passphrases in {str(path)!r}; run 'chmod 600' on it")
    text = b"".join(_tidy(line) + b"\n" for line in bytes(data).removeprefix(b"\xef\xbb\xbf").splitlines())
    if not NETWORK.search(text):
        raise XenveilError(f"{str(path)!r} has no network={{...}}; write it as docs/networking.md shows, in UTF-8")
    return SETTINGS + NETWORK.sub(_completed, text)
