# SPDX-License-Identifier: MIT
"""xenveil initrd: writes a ramdisk that loads a guest's drivers and mounts its root."""

import argparse
from pathlib import Path

from .. import outputs, printable
from ..ramdisk import images
from ..ramdisk.guest_kernel import GuestKernel
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="the ramdisk to write")
    parser.add_argument("--usb", action="store_true", help="with what xenveil.usb=on needs")
    options.add_image_options(parser)


def run(args: argparse.Namespace) -> None:
    kernel = GuestKernel(args.kernel, args.modules)
    outputs.write_secret(args.output, images.of_guest(kernel, args.drivers, args.usb).pack())
    print(printable(f"Wrote {args.output}, for Linux {kernel.release}."))
