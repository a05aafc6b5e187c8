# SPDX-License-Identifier: MIT
"""What a config must say so that its guest gets every layer, apart from those that the operator leaves out."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import LAYERS, XenveilError, print_error
from ..kernel import kernel_file
from ..kernel.command_line import REQUIRE
from ..xen import rules
from ..xen.host import Host

SWITCHES = {"lazarus": "lazarus=off", "flare": "flare=off", "adelie": "adelie.period_ms=0"}
# A wrong guess at an address then reboots the guest into a new layout.
ON_CRASH = "restart"


class Protection(NamedTuple):
    without: Collection[str] = ()

    @property
    def layers(self) -> list[str]:
        off = {*self.without, "fgkaslr"} if "kaslr" in self.without else set(self.without)
        if "khide" in off:
            off.add("integrity")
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

    @property
    def integrity(self) -> int:
        return int("integrity" in self.layers)

    def for_kernel(self, path: Path) -> "Protection":
        """Leaves out integrity if the kernel has KHide without it. A kernel with another fault is refused later."""
        try:
            image = kernel_file.read(path).kernel.image if self.integrity else None
        except XenveilError:
            return self
        if not image or rules.kernel_obstacle(image, "khide"):
            return self
        return self.leaving_out("integrity", rules.kernel_obstacle(image, "integrity"))

    def leaving_out(self, layer: str, obstacle: str | None) -> "Protection":
        """Drops the layer, and says so, if it is wanted and has an obstacle."""
        if not obstacle or layer not in self.layers:
            return self
        fewer = Protection([*self.without, layer])
        print_error(f"leaving out {' and '.join(name for name in self.layers if name not in fewer.layers)}: {obstacle}")
        return fewer

    def parameters(self) -> Iterator[str]:
        """Yields the words for the kernel's command line."""
        if self.layers:
            yield f"{REQUIRE}={','.join(self.layers)}"
        yield from (switch for layer, switch in SWITCHES.items() if layer in self.without)
        if "flare" in self.layers:
            yield "pti=off"


def protection_on(host: Host, without: Sequence[str]) -> Protection:
    """Leaves out KHide and integrity if the host cannot give them. What keeps it from other layers can be mended."""
    wanted = Protection(without)
    if not host.is_dom0:
        return wanted
    if os.geteuid():
        raise XenveilError("only root may ask Xen which layers this host can give; use sudo")
    for layer in wanted.layers:
        if layer not in rules.ON_KHIDE and (obstacle := host.obstacle(layer)):
            raise XenveilError(f"this host cannot give {layer}: {obstacle}")
    for layer in rules.ON_KHIDE:
        wanted = wanted.leaving_out(layer, host.obstacle(layer))
    return wanted
