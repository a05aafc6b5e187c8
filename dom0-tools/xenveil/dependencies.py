# SPDX-License-Identifier: MIT
"""Imports a third-party library at the moment that it is needed, so that no other command pays for it or needs it."""

import importlib
from types import ModuleType

from . import XenveilError

# For each module, its Debian package and its name on PyPI.
PACKAGES = {
    "charset_normalizer": ("python3-charset-normalizer", "charset-normalizer"),
    "lz4.block": ("python3-lz4", "lz4"),
    "lzo": ("python3-lzo", "python-lzo"),
    "prometheus_client": ("python3-prometheus-client", "prometheus-client"),
    "prometheus_client.core": ("python3-prometheus-client", "prometheus-client"),
    "zstandard": ("python3-zstandard", "zstandard"),
}


def load(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        debian, pypi = PACKAGES[module]
        raise XenveilError(f"this needs Python's {module}; install {debian} (with pip: {pypi})") from None
