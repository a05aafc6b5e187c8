# SPDX-License-Identifier: MIT
"""configure.py merge CONFIG...: prints kernel configurations laid over one another, with xenveil's layers on top.
configure.py check CONFIG... RESULT: fails if Kconfig dropped what matters, which it does without a word.
"""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from pathlib import Path

HERE = Path(__file__).resolve().parent
LAYERS = {name: HERE / name for name in ("fgkaslr", "khide", "diversity", "lazarus", "flare")}
LAYERS["adelie"] = HERE.parent / "driver-domain/adelie"
OUR_FILES = {HERE / name for name in ("config", "full.config", "hardening.config")}
# Only Debian's source has this option, so a tree from kernel.org builds without it.
DEBIAN_ONLY = "CONFIG_SECURITY_PERF_EVENTS_RESTRICT"
# scripts/build-linux writes this file.
SIGNING_KEY = '"xenveil-signing-key.pem"'
MAX_SIZE = 4 << 20
OFF = "n"
PACKINGS = "in a file that is plain or packed with gzip, xz or bzip2"

Options = dict[str, str]


class ConfigError(Exception):
    pass


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.peek(4)
            if head.startswith(b"\x1f\x8b"):
                data = gzip.GzipFile(fileobj=file).read(MAX_SIZE + 1)
            elif head.startswith(b"\xfd7zX"):
                data = lzma.LZMAFile(file).read(MAX_SIZE + 1)
            elif head.startswith(b"BZh"):
                data = bz2.BZ2File(file).read(MAX_SIZE + 1)
            else:
                data = file.read(MAX_SIZE + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ConfigError(f"cannot read {str(path)!r}: {error}; name a kernel's .config in KERNEL_CONFIG=") from None
    if len(data) > MAX_SIZE:
        raise ConfigError(f"{str(path)!r} is over the limit of 4 MiB; name a kernel's .config in KERNEL_CONFIG=")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} of {str(path)!r} is not UTF-8; save it as UTF-8, {PACKINGS}") from None


def read(path: Path) -> Options:
    options = {}
    for number, line in enumerate(map(str.strip, _text(path).splitlines()), 1):
        if off := re.fullmatch(r"#\s*(CONFIG_\w+)\s+is\s+not\s+set", line):
            options[off[1]] = OFF
        elif setting := re.fullmatch(r'(CONFIG_\w+)\s*=\s*("(?:\\.|[^"\\])*"|[\w-]*)\s*(#.*)?', line):
            options[setting[1]] = setting[2]
        elif line and not line.startswith("#"):
            raise ConfigError(
                f"line {number} of {str(path)!r} is {line[:60]!r}; write CONFIG_NAME=value in UTF-8, {PACKINGS}"
            )
    if not options:
        raise ConfigError(f"{str(path)!r} sets no option; name a kernel's .config in KERNEL_CONFIG=")
    return options


def stacked(paths: list[Path]) -> Options:
    return {name: value for path in paths for name, value in read(path).items()}


def needs(own: Options) -> Options:
    found = read(HERE / "core/config")
    for layer, folder in LAYERS.items():
        if own.get(f"CONFIG_XENVEIL_{layer.upper()}") != OFF:
            found |= read(folder / "config")
    if "CONFIG_XENVEIL_ADELIE" in found:
        found |= {name: "y" for name in read(LAYERS["adelie"] / "built-in.config") if own.get(name) == "m"}
    return found


def local_version(own: Options) -> Options:
    """Marks the release as ours. It names the packages and the modules' folder, which must differ from Debian's."""
    suffix = own.get("CONFIG_LOCALVERSION", "").strip('"')
    return {} if "xenveil" in suffix else {"CONFIG_LOCALVERSION": f'"{suffix}-xenveil"'}


def signing_key(own: Options) -> Options:
    """Linux would draw a key at random, and a seed would then not reproduce the kernel."""
    drawn = '"certs/signing_key.pem"'
    return {"CONFIG_MODULE_SIG_KEY": SIGNING_KEY} if own.get("CONFIG_MODULE_SIG_KEY", drawn) == drawn else {}


def modules_disk(own: Options) -> Options:
    """The modules' disk is in EROFS. A kernel that has no disks at all does without, so check() does not ask for it."""
    has_it = own.get("CONFIG_EROFS_FS", OFF) != OFF or own.get("CONFIG_BLOCK") == OFF
    return {} if has_it else {"CONFIG_MISC_FILESYSTEMS": "y", "CONFIG_EROFS_FS": "m"}


def merge(paths: list[Path]) -> None:
    own = stacked(paths)
    needed = needs(own) | local_version(own) | signing_key(own) | modules_disk(own)
    if paths[-1].resolve() not in OUR_FILES:
        for name, value in needed.items():
            if own.get(name, value) != value:
                print(f"note: xenveil changes {name} from {own[name]} to {value}", file=sys.stderr)
    for name, value in (own | needed).items():
        print(f"# {name} is not set" if value == OFF else f"{name}={value}")


def check(paths: list[Path], result: Path) -> None:
    own, got = stacked(paths), read(result)
    # Another's file may be from another version of Linux, so only its xenveil options must take effect.
    ours = stacked([path for path in paths if path.resolve() in OUR_FILES])
    wanted = {name: value for name, value in own.items() if value != OFF and (name in ours or "_XENVEIL" in name)}
    if DEBIAN_ONLY not in got:
        wanted.pop(DEBIAN_ONLY, None)
    dropped = [f"{name}={value}" for name, value in (wanted | needs(own)).items() if got.get(name, OFF) != value]
    if dropped:
        raise ConfigError(
            f"Linux does not take {', '.join(dropped)} with {str(paths[0])!r}; see what that depends on in Kconfig,"
            " or turn its layer off with a line like '# CONFIG_XENVEIL_KHIDE is not set'"
        )


if __name__ == "__main__":
    try:
        match sys.argv[1:]:
            case ["merge", *configs] if configs:
                merge([*map(Path, configs)])
            case ["check", *configs, outcome] if configs:
                check([*map(Path, configs)], Path(outcome))
            case _:
                sys.exit(__doc__)
    except ConfigError as refusal:
        sys.exit(f"error: {refusal}")
