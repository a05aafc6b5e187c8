# SPDX-License-Identifier: MIT
"""Decides, for each layer, whether a guest's page tables and memory show it to be in force."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .. import UntestableError
from ..xen.guest_state import PAGE
from ..xen.hypervisor import SHADOW_BYTE
from ..xen.layers import AdelieLayer, IntegrityLayer, KhideLayer
from ..xen.layouts import LayoutRecord
from . import code_tables, ranges
from .page_tables import Reader
from .survey import Survey

MAX_WAIT_MS = 10_000
# A module that is loading, or a CPU that is starting, gets these pauses in which to finish.
SECOND_LOOKS_MS = (200, 1000, 3000)

# Whether the layer passes, or None if it could not be tested, and the reason.
Verdict = tuple[bool | None, str]


class Evidence(NamedTuple):
    survey: Survey
    read: Reader
    layout: LayoutRecord | None
    khide: KhideLayer
    adelie: AdelieLayer
    integrity: IntegrityLayer
    survey_again: Callable[[], Survey]
    search_tables: Callable[[], code_tables.TablesReport]
    wake_modules: Callable[[], None]


def _kaslr(evidence: Evidence) -> Verdict:
    found, layout = evidence.survey.kernel.ranges, evidence.layout
    image_moved, regions_moved = (
        found["image"].base != ranges.STOCK_IMAGE,
        found["direct_map"].base != ranges.REGIONS_START,
    )
    if not image_moved and not regions_moved:
        return False, 'the kernel is where every one is; set kaslr = "base"'
    if not image_moved and layout and layout.virtual_offset:
        return False, "the kernel that runs is not where the domain builder put one; restart the guest"
    if not regions_moved and not layout:
        return None, 'only its image is at an unusual address, and may have been linked there; set kaslr = "base"'
    if not image_moved:
        return True, "the memory regions have moved, and the image drew its link address"
    return True, "the kernel is not at its link address"


def _fgkaslr(evidence: Evidence) -> Verdict:
    layout, base = evidence.layout, evidence.survey.kernel.ranges["image"].base
    if not layout or not layout.units:
        return False, 'the domain builder did not shuffle it; set kaslr = "function"'
    if base != ranges.STOCK_IMAGE + layout.virtual_offset:
        return False, "the kernel that runs is not where the domain builder put one; restart the guest"
    return True, f"the kernel runs where the domain builder shuffled its {layout.units:,} functions"


def _readable(evidence: Evidence, frames: Sequence[int]) -> Iterator[int | None]:
    """Yields, for each frame that is not all NOPs, how many of its bytes differ, or None if it is not guest RAM."""
    shown = (PAGE - page.count(SHADOW_BYTE) if page else None for page in evidence.read(frames))
    return (count for count in shown if count != 0)


def _khide(evidence: Evidence) -> Verdict:
    kernel, allowed = evidence.survey.kernel, evidence.khide.get("declared_data_bytes", 0)
    if not evidence.khide["active"]:
        return False, "Xen hides none of its code; set khide = 1, and wait until it has booted"
    for shown in _readable(evidence, kernel.image_code):
        if shown is None:
            return None, "a page of its kernel's code is not in its RAM; restart the guest"
        if (allowed := allowed - shown) < 0:
            return False, "a page of the kernel's code can be read, though Xen has sealed it; restart the guest"
    if not kernel.image_code:
        return False, "its image has no code to hide; restart the guest"
    claimed = "guest_reported" in evidence.khide and evidence.khide["guest_reported"]["tables_hidden"]
    if claimed and (sources := code_tables.readable(evidence.search_tables())):
        return False, f"it claims to hide its tables, and these can be read: {', '.join(sources)}; restart the guest"
    others = sum(1 for _ in _readable(evidence, kernel.module_code))
    hidden = len(kernel.image_code) + len(kernel.module_code) - others
    return True, f"{hidden:,} executable pages read as NOPs; {others:,} in the module range, such as JIT output, do not"


def _leaking(survey: Survey) -> list[str]:
    """Names the ranges that leak. A leak that would print as 0.0 bits is named only if there is no larger one."""
    leaks = {name: leak["leaked_bits"] for name, leak in survey.leaks.items() if leak["leaked_bits"]}
    return [name for name, bits in leaks.items() if round(bits, 1)] or list(leaks)


def _lazarus(evidence: Evidence) -> Verdict:
    survey, remedy = evidence.survey, "boot xenveil's kernel without lazarus=off"
    if survey.user_root is None:
        return False, f"user mode runs on the kernel's page tables; {remedy}"
    if leaking := _leaking(survey):
        return False, f"the user page tables give away: {', '.join(leaking)}; {remedy}"
    if survey.shows_pages():
        return False, f"user mode can find pages in a randomized range; {remedy}"
    for name, addresses in survey.entry_addresses().items():
        if any(map(ranges.is_randomized_range, addresses)):
            return False, f"{name} point into a randomized range; {remedy}"
    return True, "the user page tables, the IDT and the system-call MSRs show nothing of the layout"


def _flare(evidence: Evidence) -> Verdict:
    survey = evidence.survey
    if not survey.has_dummies():
        if judge(_lazarus, evidence)[0]:
            return False, "beside lazarus its dummies would hide nothing more; only flare=on adds them"
        return False, "the kernel's page tables have no dummies; boot xenveil's kernel with flare=on"
    if any(survey.leaks[name]["leaked_bits_by"]["presence"] for name in ("image", "modules")):
        remedy = (
            "audit again once no module is loading" if survey.user_root is None else "drop lazarus=off, or add pti=off"
        )
        return False, f"user mode can tell the kernel's pages by their presence; {remedy}"
    return True, "dummies fill the ranges of the image and the modules"


def _adelie(evidence: Evidence) -> Verdict:
    vmalloc = evidence.survey.kernel.ranges["vmalloc"].base
    before = evidence.survey.aliases(vmalloc)
    if not before:
        if not evidence.adelie.get("modules") and evidence.adelie.get("active"):
            return None, "it has loaded no module"
        return False, "no module's code runs away from its home; boot xenveil's kernel, with its modules"

    # The period that the guest reports decides only how long the audit waits, and never the verdict.
    wait = min(2 * evidence.adelie.get("period_ms", 0) + 200, MAX_WAIT_MS)
    evidence.wake_modules()
    time.sleep(wait / 1000)
    after = evidence.survey_again().aliases(vmalloc)
    # Beside FLARE's dummies a frame has two aliases, of which a move ends one.
    lasting = {frame for frame, _ in before} & {frame for frame, _ in after}
    if not lasting or lasting - {frame for frame, _ in before - after}:
        return False, f"module code has not moved in {wait:,} ms; set adelie.period_ms to between 1 and 4,000"
    return True, f"{len(lasting):,} pages of module code have left their addresses"


def _shown_bytes(evidence: Evidence, survey: Survey) -> dict[int, int]:
    """Returns, for each executable frame that is not all NOPs, how many of its bytes differ."""
    frames = [*survey.kernel.image_code, *survey.kernel.module_code]
    pages = zip(frames, evidence.read(frames), strict=True)
    return {frame: shown for frame, page in pages if (shown := PAGE - (page or b"").count(SHADOW_BYTE))}


def _integrity(evidence: Evidence) -> Verdict:
    if not evidence.integrity["active"]:
        return False, "Xen does not enforce it; set khide = 1 and integrity = 1, and wait until it has booted"
    allowed = evidence.khide.get("declared_data_bytes", 0)
    guarded, shown = evidence.survey.has_wp_and_smep, _shown_bytes(evidence, evidence.survey)
    for wait in SECOND_LOOKS_MS:
        if guarded and sum(shown.values()) <= allowed:
            break
        time.sleep(wait / 1000)
        survey = evidence.survey_again()
        guarded |= survey.has_wp_and_smep
        shown = {frame: count for frame, count in _shown_bytes(evidence, survey).items() if frame in shown}
    if not guarded:
        return False, "one of its CPUs runs without CR0.WP or CR4.SMEP, though Xen has sealed it; restart the guest"
    if sum(shown.values()) > allowed:
        return False, "an executable page of its kernel can be read, though Xen has sealed it; restart the guest"
    return True, "Xen has sealed it, every CPU has WP and SMEP, and all executable pages read as NOPs"


CHECKS: dict[str, Callable[[Evidence], Verdict]] = {
    "kaslr": _kaslr,
    "fgkaslr": _fgkaslr,
    "khide": _khide,
    "lazarus": _lazarus,
    "flare": _flare,
    "adelie": _adelie,
    "integrity": _integrity,
}


def judge(check: Callable[[Evidence], Verdict], evidence: Evidence) -> Verdict:
    try:
        return check(evidence)
    except UntestableError as error:
        return None, str(error)
