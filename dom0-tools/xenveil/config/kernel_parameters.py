# SPDX-License-Identifier: MIT
"""A guest's kernel command line, as Linux reads it, and the slips that make it lose a protection."""

import os
import re

from .. import LAYERS
from ..kernel import command_line
from ..kernel.command_line import MAX_LENGTH, MODULES_DISK, REQUIRE, USB
from ..xen import rules
from .guest_config import OWN_KEYS, PREFIX, Findings, Text, closest, foreign_character, quoted

TABLES = "khide.tables"
SWITCHES = ("lazarus", "flare", TABLES)
ADELIE_PERIOD = "adelie.period_ms"
MAX_PERIOD_MS = 3_600_000
KNOWN = (REQUIRE, MODULES_DISK, USB, ADELIE_PERIOD, *SWITCHES)
# Linux's kstrtobool() reads only the first letter or two of a value.
BOOLEAN = re.compile(r"[yt1nf0]|o[nf]", re.I | re.A)
OFF = re.compile(r"[nf0]|of", re.I | re.A)


class KernelParameters:
    def __init__(self, cmdline: Text | None, findings: Findings):
        text, self._line = cmdline or Text("", None)
        self._findings = findings
        self.raw = os.fsencode(text)
        self.demands = rules.read_demands(self.raw)
        self._parameters = command_line.parameters(text)
        self.required = command_line.required_layers(text)

        if stray := foreign_character(text):
            self._findings.warning(f"in the kernel's command line, {stray}", self._line)
        if len(self.raw) > MAX_LENGTH:
            self._error(f"Linux cuts its command line after {MAX_LENGTH:,} bytes; shorten it")
        for name, _ in command_line.words(text)[len(self._parameters) :]:
            if name in KNOWN:
                self._error(f'{name} comes after "--", and so goes to init; move it forward')
        for name, value in self._parameters:
            self._check(name, value)
        for layer in self.required:
            if layer not in LAYERS:
                meant = closest(layer, LAYERS)
                remedy = f'did you mean "{meant}"?' if meant else f"choose from {', '.join(LAYERS)}"
                self._error(f"{REQUIRE}= names {quoted(layer)}, which is no layer, so libxl refuses it; {remedy}")
        if [bool(OFF.match(value)) for value in self.values(TABLES) if BOOLEAN.match(value)][-1:] == [True]:
            remedy = "remove it, unless the CPU lacks AES-NI"
            self._findings.warning(f"with {TABLES}=off a reader can find every function; {remedy}", self._line)
        if "flare" in self.required and self.turns_off("lazarus") and not self._pti_is_off():
            remedy = "add pti=off, or turn lazarus on"
            self._findings.warning(f"flare alone hides nothing on a CPU that has PTI on; {remedy}", self._line)

    def _pti_is_off(self) -> bool:
        return bool(self.values("nopti")) or "off" in (*self.values("pti")[-1:], *self.values("mitigations")[-1:])

    def _error(self, message: str) -> None:
        self._findings.error(message, self._line)

    def _check(self, name: str, value: str | None) -> None:
        if f"{REQUIRE}=" in (value or ""):
            self._error(f"{REQUIRE}= is part of the value of {quoted(name)}; add a space, or close the quote")
        elif name in SWITCHES and value is not None:
            if not BOOLEAN.match(value):
                self._error(f"Linux ignores {quoted(f'{name}={value}')}; write on or off")
        elif name == ADELIE_PERIOD:
            if not re.fullmatch(r"[0-9]{1,9}", value or "") or int(value or "") > MAX_PERIOD_MS:
                self._error(f"Linux ignores this {name}; give it 0 to {MAX_PERIOD_MS} milliseconds")
        elif name == MODULES_DISK:
            if not re.fullmatch("xvd[a-z]+", value or ""):
                self._error(f"{MODULES_DISK}= names no disk; write {MODULES_DISK}=xvdz, or run 'xenveil protect'")
        elif name == USB:
            if value not in ("on", "off"):
                self._error(f"the initrd ignores this {USB}; write {USB}=on or {USB}=off")
        elif name == REQUIRE:
            if not value:
                self._error(f"{REQUIRE} names no layer; write {REQUIRE}=LAYER,... without spaces")
        elif name.removeprefix(PREFIX) in OWN_KEYS and value is not None:
            self._error(f"Linux ignores {quoted(name)}; it is a setting for the toolstack, not for the kernel")
        elif set(name.split(",")) & set(LAYERS):
            self._error(f"Linux ignores {quoted(name)}; list layers in {REQUIRE}=, with commas and without spaces")
        elif meant := closest(name, KNOWN) or (name.lower().startswith("xenveil") and REQUIRE):
            self._error(f'Linux ignores {quoted(name)}; did you mean "{meant}"?')

    def values(self, wanted: str) -> list[str]:
        return [value or "" for name, value in self._parameters if name == wanted]

    def turns_off(self, layer: str) -> bool:
        return bool(self.demands.switched_off[LAYERS.index(layer)])

    def turns_on(self, layer: str) -> bool:
        return (layer in self.required or any(map(BOOLEAN.match, self.values(layer)))) and not self.turns_off(layer)
