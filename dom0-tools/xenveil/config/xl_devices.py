# SPDX-License-Identifier: MIT
"""The text of an xl config's disks and network cards, as far as it names their backend, and the trust in it."""

import re

from .guest_config import Findings, Text, closest, quoted

VIF_KEYS = "type mac bridge netdev gatewaydev ip script backend vifname model rate forwarddev accel devid mtu".split()
TRUST_WORDS = ("trusted", "untrusted")


def check_vif(spec: Text, findings: Findings) -> None:
    """xl skips a part that it does not know, so a misspelt backend= puts the card on dom0's bridge."""
    for part in filter(None, (each.lstrip(" ") for each in spec.value.split(","))):
        key, has_value, _ = part.partition("=")
        if part in TRUST_WORDS or (has_value and (key in VIF_KEYS or key.startswith("colo_"))):
            continue
        problem = f"xl ignores {quoted(part)} in vif"
        if meant := closest(key.strip(), VIF_KEYS):
            findings.error(f'{problem}; write "{meant}=VALUE", without spaces', spec.line)
        else:
            findings.warning(f"{problem}; remove it, or write it as KEY=VALUE", spec.line)


def _before_target(spec: str) -> str:
    """A disk's target= takes all the rest of the text as its value, commas included."""
    return re.split(r"(?:^|,)\s*target=", spec)[0]


def check_disk(spec: Text, findings: Findings) -> None:
    """Xen's manual lists the words for trust, but the generated lexer in its source is older, and refuses them."""
    for part in map(str.lstrip, _before_target(spec.value).split(",")):
        if part in TRUST_WORDS:
            remedy = "remove it; xen_blkfront.trusted=0 in cmdline distrusts every disk's backend"
            findings.error(f"xl does not know {quoted(part)} in disk; {remedy}", spec.line)


def backend(spec: str) -> str | None:
    names = re.findall(r"(?:^|,)\s*backend=([^,]+)", _before_target(spec))
    return names[-1] if names else None
