# SPDX-License-Identifier: MIT
"""What a config must say so that its guest gets every layer, apart from those that the operator leaves out."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .. import LAYERS, XenveilError, print_error
from ..kernel.command_line import REQUIRE
from ..xen.host import Host

SWITCHES = {"lazarus": "lazarus=off", "flare": "flare=off", "adelie": "adelie.period_ms=0"}
# A wrong guess at an address then reboots the guest into a new layout.
ON_CRASH = "restart"


class Protection(NamedTuple):
    without: Collection[str] = ()

    @property
    def layers(self) -> list[str]:
        off = {*self.without, "fgkaslr"} if "kaslr" in self.without else set(self.without)
        # FLARE hides nothing that LAZARUS does not, so a guest asks for FLARE only without LAZARUS.
        if "lazarus" not in off:
            off.add("flare")
        return [layer for layer in LAYERS if layer not in off]

    @property
    def kaslr(self) -> str:
        return "function" if "fgkaslr" in self.layers else "base" if "kaslr" in self.layers else "off"

    @property
    def khide(self) -> int:
        return int("khide" in self.layers)

    def parameters(self) -> Iterator[str]:
        """Yields the words for the kernel's command line."""
        if self.layers:
            yield f"{REQUIRE}={','.join(self.layers)}"
        yield from (switch for layer, switch in SWITCHES.items() if layer in self.without)
        if "flare" in self.layers:
            yield "pti=off"


def protection_on(host: Host, without: Sequence[str]) -> Protection:
    """Leaves out KHide if the host cannot give it. What keeps a host from any other layer can be mended."""
    wanted = Protection(without)
    if not host.is_dom0:
        return wanted
    if os.geteuid():
        raise XenveilError("only root may ask Xen which layers this host can give; use sudo")
    for layer in wanted.layers:
        if layer != "khide" and (obstacle := host.obstacle(layer)):
            raise XenveilError(f"this host cannot give {layer}: {obstacle}")
    if wanted.khide and (obstacle := host.obstacle("khide")):
        print_error(f"leaving out khide: {obstacle}")
        return Protection([*without, "khide"])
    return wanted
