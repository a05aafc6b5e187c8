# SPDX-License-Identifier: MIT
"""Writes files whole or not at all, and never loses a file that the command has read."""

import contextlib
import fcntl
import filecmp
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from . import XenveilError, files

MAX_LINKS = 40
# The end of the names that replace_all() gives to the old files.
KEPT = re.compile(r"\.orig(\.[0-9]+)?$")


def _refuse_input(path: Path) -> None:
    """This runs just before the file is replaced, since only then has every input been read."""
    if files.was_read(path):
        raise XenveilError(f"the output would replace {str(path)!r}, which it is made from; name another file")


def _follow_links(path: Path) -> Path:
    """Returns the file that a link leads to, and refuses another user's link.

    Linux protects against such links in /tmp only when it follows them itself.
    """
    for _ in range(MAX_LINKS):
        if not path.is_symlink():
            break
        if path.lstat().st_uid not in (0, os.geteuid()):
            raise XenveilError(f"{str(path)!r} is another user's symbolic link; name the file itself")
        path = path.parent / path.readlink()
    return path


def write_secret(path: Path, pieces: Iterable[bytes | bytearray]) -> None:
    """Writes a file that only its owner can read."""
    write(path, pieces, 0o600, spare_inputs=True)


def write(path: Path, pieces: Iterable[bytes | bytearray], mode: int, spare_inputs: bool = False) -> None:
    """The file appears only once it is complete."""
    try:
        target = _follow_links(path)
        if target.exists() and not stat.S_ISREG(target.stat().st_mode):
            raise XenveilError(f"{str(path)!r} is not a regular file; name one to write")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".xenveil.") as folder:
            partial = Path(folder) / "partial"
            partial.touch(0o600)
            with partial.open("wb") as out:
                out.writelines(pieces)
            partial.chmod(mode)
            if spare_inputs:
                _refuse_input(target)
            partial.replace(target)
    except OSError as error:
        raise XenveilError(f"cannot write {str(path)!r}: {error.strerror}; choose another place") from None


@contextlib.contextmanager
def all_or_nothing(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files move into the given folder if the block succeeds."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".xenveil.") as name:
            yield Path(name)
            written = sorted(Path(name).iterdir(), reverse=True)
            if taken := [folder / path.name for path in written if (folder / path.name).is_dir()]:
                raise XenveilError(f"{str(taken[0])!r} is a folder; move it, or choose another --name")
            for path in written:
                # An input may be replaced by the same bytes, as when an image is made again from its own kernel.
                if not (folder / path.name).is_file() or not filecmp.cmp(path, folder / path.name, shallow=False):
                    _refuse_input(folder / path.name)
            for path in written:
                path.replace(folder / path.name)
        made.clear()
    except OSError as error:
        raise XenveilError(f"cannot write to {str(folder)!r}: {error.strerror}; choose another folder") from None
    finally:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()


def _keep(path: Path) -> Path:
    """Gives the file a second name, which no earlier copy has. xendomains would start any visible file in auto/."""
    stem = f"{'.' * (path.parent.resolve().name == 'auto')}{path.name}.orig"
    names = (path.with_name(f"{stem}.{number}" if number else stem) for number in itertools.count())
    kept = next(name for name in names if not os.path.lexists(name))
    kept.hardlink_to(path)
    return kept


def _write_like(model: Path, folder: Path, data: bytes) -> Path:
    facts, partial = model.stat(), folder / "partial"
    if not stat.S_ISREG(facts.st_mode):
        raise XenveilError(f"{str(model)!r} is not a regular file, so it cannot be replaced; name one")
    with partial.open("wb") as out:
        out.write(data)
        out.flush()
        os.fchown(out.fileno(), facts.st_uid, facts.st_gid)
        os.fchmod(out.fileno(), stat.S_IMODE(facts.st_mode))
        os.fsync(out.fileno())
    return partial


def replace_all(contents: Mapping[Path, bytes]) -> dict[Path, Path]:
    """Replaces every file or none. Each keeps its owner and mode. Returns where each old one is now."""
    targets = {path: _follow_links(path) for path in contents}
    kept: dict[Path, Path] = {}
    with contextlib.ExitStack() as scratch, contextlib.ExitStack() as undo:
        for path, target in targets.items():
            if (real := target.resolve()) in kept:
                continue
            try:
                folder = scratch.enter_context(tempfile.TemporaryDirectory(dir=real.parent, prefix=".xenveil."))
                partial = _write_like(real, Path(folder), contents[path])
                kept[real] = _keep(target)
                # Renaming a file onto another name of its own does nothing, so the second name may still be there.
                undo.callback(kept[real].unlink, missing_ok=True)
                undo.callback(kept[real].replace, real)
                partial.replace(real)
            except OSError as error:
                raise XenveilError(f"cannot replace {str(path)!r}: {error.strerror}; no file was changed") from None
        undo.pop_all()
    return {path: kept[target.resolve()] for path, target in targets.items()}


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits until no other process is within a block for this path."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
