# SPDX-License-Identifier: MIT
"""xenveil-lab: run a script or a shell in the dom0 of an emulated Xen host."""

import argparse
import contextlib
import math
import os
import shlex
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from pathlib import Path

from .build import VARIABLE
from .common import LabError, progress
from .dom0_disk import MIB, ROOT_SIZE, size_of
from .host import BOOT_TIMEOUT, Host
from .machine import HOSTS, MAX_CPUS, Machine

LAB_FAILED = 125
RUN_TIMEOUT = 3600
MAX_SCRIPT_SIZE = 16 * MIB
MAX_ADDED_SIZE = ROOT_SIZE // 2


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(add_help=False)
    add = options.add_argument
    add("--host", choices=HOSTS, default="intel", help="intel: Bochs (default); amd: QEMU; kvm: nested KVM")
    add("--cpus", type=int, choices=range(1, MAX_CPUS + 1), default=1, metavar="N", help="the host's CPUs (default 1)")
    add("--memory", type=int, default=Machine.memory, metavar="MIB", help="the host's memory (default %(default)s)")
    add("--xen-args", type=shlex.split, default=[], metavar="WORDS", help="more words for Xen's command line")
    add("--build", metavar="DIR", help=f"the build/ folder of a xenveil checkout (default: ${VARIABLE})")
    add("--stock", action="store_true", help="boot Debian's unpatched Xen")
    add("--timeout", type=_seconds, metavar="S", help=f"wall-clock limit, boot included (run: default {RUN_TIMEOUT})")
    add("--add", type=Path, action="append", default=[], metavar="FILE", help="put FILE in /lab")
    add("--get", action="append", default=[], metavar="NAME", help="bring /lab/NAME back into this folder")
    add("--disk", type=Path, metavar="IMAGE", help="a raw image that dom0 sees as /dev/lab-disk")

    parser = argparse.ArgumentParser(prog="xenveil-lab", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[options], help="run SCRIPT with sh in /lab, and exit with its status")
    run.add_argument("script", type=Path, metavar="SCRIPT")
    commands.add_parser("shell", parents=[options], help="an interactive shell in /lab")
    return parser


def _read_script(path: Path) -> bytes:
    with path.open("rb") as file:
        script = file.read(MAX_SCRIPT_SIZE + 1)
    if len(script) > MAX_SCRIPT_SIZE:
        raise LabError(f"{str(path)!r} is over {MAX_SCRIPT_SIZE // MIB} MiB: bring data in with --add")
    if b"\0" in script:
        raise LabError(f"{str(path)!r} is binary or UTF-16: save the script as UTF-8")
    return script.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _added_files(paths: list[Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in paths:
        name = Path(os.path.abspath(path)).name
        if not name or not (path.is_file() or path.is_dir()):
            raise LabError(f"cannot add {str(path)!r}: name an existing file or folder")
        if not files.setdefault(f"/lab/{name}", path).samefile(path):
            raise LabError(f"two added files are named {name!r}: rename one")
    if sum(map(size_of, files.values())) > MAX_ADDED_SIZE:
        raise LabError(f"the added files are over {MAX_ADDED_SIZE // MIB} MiB: use --disk")
    return files


def _check_wanted(names: list[str]) -> None:
    targets = [Path(name).name for name in set(names)]
    for target in targets:
        if Path(target).is_dir():
            raise LabError(f"--get would replace the folder {target or '.'!r} here: name a file")
        if targets.count(target) > 1:
            raise LabError(f"--get names two files called {target!r}: rename one")
    if targets and not os.access(".", os.W_OK):
        raise LabError("--get cannot write to this folder: run from another")


@contextlib.contextmanager
def _raw_terminal(fd: int) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if os.isatty(fd):
            restore.callback(termios.tcsetattr, fd, termios.TCSADRAIN, termios.tcgetattr(fd))
            tty.setraw(fd)
        yield


def _print(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _fetch(host: Host, names: list[str]) -> bool:
    complete = True
    for name in names:
        try:
            host.get(name, Path(Path(name).name))
        except LabError as error:
            progress(str(error))
            complete = False
    return complete


def _session(args: argparse.Namespace) -> int:
    script = _read_script(args.script) if args.command == "run" else None
    files = _added_files(args.add)
    _check_wanted(args.get)
    timeout = args.timeout or (math.inf if script is None else RUN_TIMEOUT)
    deadline = time.monotonic() + timeout

    machine = Machine(args.host, args.cpus, args.stock, args.disk, args.xen_args, hvm=True, memory=args.memory)
    with Host(machine, files, min(timeout, BOOT_TIMEOUT)) as host:
        if script is None:
            with _raw_terminal(sys.stdin.fileno()):
                status = host.shell(sys.stdin.fileno(), _print, deadline - time.monotonic())
        else:
            host.put("/run/script", script, deadline - time.monotonic())
            status = host.stream("exec sh /run/script", _print, deadline - time.monotonic())
        return status if _fetch(host, args.get) or status else LAB_FAILED


def main() -> int:
    args = _parser().parse_args()
    if args.build:
        os.environ[VARIABLE] = args.build
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        return _session(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (LabError, OSError) as error:
        progress(str(error))
        return LAB_FAILED
