# SPDX-License-Identifier: MIT
"""Reads xenveil's settings from a config, and says on which line a faulty one is."""

from ..xen import rules
from .guest_config import OWN_KEYS, PREFIX, Findings, GuestConfig, closest, foreign_character, names_protection, quoted


def read(config: GuestConfig, findings: Findings) -> rules.Settings:
    settings = rules.default_settings()
    for text, line in config.extra:
        name = text.partition("=")[0]
        if complaint := rules.apply_setting(settings, text):
            stray = foreign_character(text)
            findings.error(f"{complaint} ({stray})" if stray else complaint, line)
        elif not name.startswith(PREFIX):
            # libxl lets this one pass, as it might be an option of QEMU's.
            meant = closest(name.rpartition(".")[2], OWN_KEYS) or (names_protection(name) and "KEY")
            if meant:
                findings.error(f'{quoted(text)} is no setting, and is left to QEMU; write "{PREFIX}{meant}=..."', line)
    return settings
