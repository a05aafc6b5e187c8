# SPDX-License-Identifier: MIT
"""The xenveil command."""


class XenveilError(Exception):
    """A failure whose message names its cause and its remedy."""
