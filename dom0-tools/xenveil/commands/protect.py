# SPDX-License-Identifier: MIT
"""xenveil protect: turns the config of an existing guest into a protected one."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import LAYERS, XenveilError, outputs, print_error, printable
from ..config import libvirt_conversion, settings, xl_conversion
from ..config.conversion import MODULES_IMAGE, Wishes
from ..config.guest_config import ConfigError, Findings, GuestConfig
from ..config.protection import Protection, protection_on
from ..kernel import command_line
from ..xen.host import Host
from ..xen.releases import NEWEST
from . import check, options

MAX_CONFIGS = 1000


class Result(NamedTuple):
    path: Path
    old: bytes
    new: bytes
    notes: list[str]


def _refuse_to_weaken(config: GuestConfig, protection: Protection, without: Sequence[str]) -> None:
    required = command_line.required_layers(config.cmdline.value if config.cmdline else "")
    had = {*settings.read(config, Findings()).layers, *required}
    # FLARE beside LAZARUS hides nothing more, and --without kaslr says that there is no fgkaslr either.
    lost = had.intersection(Protection(without).layers).difference(protection.layers)
    if lost:
        names = ",".join(layer for layer in LAYERS if layer in lost)
        raise XenveilError(
            f"it asks for {names}, which this host or the kernel cannot give; to drop that, add --without {names}"
        )


def _refusals(report: check.CheckReport) -> list[str]:
    failed = report["failed"]
    layers = [f"{name}: {report['layers'][name]['detail']}, or add --without {name}" for name in failed[:1]]
    return [each["message"] for each in report["findings"] if each["kind"] == "error"] + layers


def convert(path: Path, wishes: Wishes, without: Sequence[str], host: Host) -> Result:
    old = check.read_file(path)
    config = check.parse_config(old, Findings())
    _refuse_to_weaken(config, wishes.protection, without)
    new = (libvirt_conversion if config.format == "libvirt" else xl_conversion).convert(old, config, wishes)
    if refusals := _refusals(check.examine(new, path, None, host)):
        raise XenveilError(refusals[0])

    notes = []
    if config.boots_from_disk and not wishes.parameters:
        notes.append(
            "its own boot menu no longer counts; if that has parameters that it needs, give them with --append"
        )
    if ("rw", None) in config.parameters:
        notes.append(
            "with rw nothing checks the root before it is written; drop that word if /etc/fstab lists the root"
        )
    return Result(path, old, new, notes)


def _convert_all(paths: Sequence[Path], wishes: Wishes, without: Sequence[str], host: Host) -> list[Result]:
    results, failures = [], 0
    for path in paths:
        try:
            results.append(convert(path, wishes, without, host))
        except XenveilError as refusal:
            line = refusal.line if isinstance(refusal, ConfigError) else None
            print_error(f"{path}{f':{line}' if line else ''}: {refusal}")
            failures += 1
    if failures:
        raise XenveilError("no file was changed")
    return results


def _replace(results: Sequence[Result]) -> None:
    changed = {result.path: result.new for result in results if result.new != result.old}
    kept = outputs.replace_all(changed)
    for result in results:
        if result.path not in changed:
            print(printable(f"{result.path} is protected already."))
            continue
        step = (
            "Run 'virsh define' on it, and then shut"
            if result.new.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"<"
            else "Shut"
        )
        done = f"Protected {result.path}; the old config is {kept[result.path]}."
        # A reboot would not do, as xl and libvirt then use the config that the guest was created with.
        print(printable(f"{done} {step} the guest down and start it again."))


def _print(results: Sequence[Result]) -> None:
    for result in results:
        if len(results) > 1:
            print(printable(f"==> {result.path} <=="), flush=True)
        if sys.stdout.isatty():
            print(*map(printable, os.fsdecode(result.new).splitlines()), sep="\n", flush=True)
        else:
            sys.stdout.buffer.write(result.new)


def _one_line(text: str) -> str:
    if not text.isprintable() or text.count('"') % 2 or "--" in command_line.raw_words(text):
        raise argparse.ArgumentTypeError('give printable words, with each " closed and without "--"')
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("configs", type=Path, nargs="+", metavar="CONFIG", help="an xl config, or a libvirt domain's XML")
    add("--in-place", action="store_true", help="replace each file, and keep the old one beside it")
    add("--root", type=_one_line, metavar="DEVICE", help="the guest's root, as for Linux's root=")
    add("--append", type=_one_line, default="", metavar="WORDS", help="more words for the kernel's command line")
    options.add_boot_files(parser, NEWEST)
    options.add_without(parser)


def run(args: argparse.Namespace) -> None:
    if len(args.configs) > MAX_CONFIGS:
        raise XenveilError(f"that is over the limit of {MAX_CONFIGS:,} configs; protect them in several runs")
    host, boot_files = Host(), Path(os.path.abspath(args.boot_files))
    protection = protection_on(host, args.without).for_kernel(boot_files / "vmlinuz")
    if host.is_dom0 and not (boot_files / MODULES_IMAGE).is_file():
        raise XenveilError(f"there is no guest kernel in {str(boot_files)!r}; install xenveil-guest-kernel-RELEASE")

    wishes = Wishes(protection, boot_files, args.root, args.append)
    # A pattern such as work.* also matches the old file that an earlier run has kept, which is the way back.
    old_files = [path for path in args.configs if args.in_place and outputs.KEPT.search(path.name)]
    for path in old_files:
        print_error(f"{path}: skipping this old config; to protect it, give it another name")
    results = _convert_all([path for path in args.configs if path not in old_files], wishes, args.without, host)
    (_replace if args.in_place else _print)(results)
    for result in results:
        for note in result.notes:
            print_error(f"{result.path}: {note}")
