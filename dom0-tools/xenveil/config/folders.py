# SPDX-License-Identifier: MIT
"""Finds the configs that a command line names, by themselves or by their folders."""

import os
from collections.abc import Sequence
from pathlib import Path

from .. import XenveilError

MAX_CONFIGS = 1000


def is_folder(path: Path) -> bool:
    # Path.is_dir() would raise an error for a name that is too long, or is in a folder that may not be read.
    return os.path.isdir(path)  # noqa: PTH112


def _configs_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    # glob() would take a folder that may not be read for an empty one.
    try:
        return sorted(path for path in folder.iterdir() if path.suffix in suffixes)
    except OSError as error:
        raise XenveilError(f"cannot read the folder {str(folder)!r}: {error.strerror}; use sudo") from None


def expand(paths: Sequence[Path], suffixes: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Returns the configs, and the folders that have none."""
    found = {path: _configs_in(path, suffixes) if is_folder(path) else [path] for path in paths}
    configs = [each for inside in found.values() for each in inside]
    if len(configs) > MAX_CONFIGS:
        raise XenveilError(f"there are over {MAX_CONFIGS:,} configs; name fewer")
    return list(dict.fromkeys(configs)), [folder for folder, inside in found.items() if not inside]
