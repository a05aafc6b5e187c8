# SPDX-License-Identifier: MIT
"""write_initrd.py VMLINUZ OUT: writes the initrd that comes with a kernel."""

import sys
from pathlib import Path

from xenveil import XenveilError, outputs
from xenveil.ramdisk import images
from xenveil.ramdisk.guest_kernel import GuestKernel

if __name__ == "__main__":
    kernel, out = map(Path, sys.argv[1:])
    try:
        outputs.write_secret(out, images.for_modules_disk(GuestKernel(kernel, None)).pack())
    except XenveilError as refusal:
        sys.exit(f"error: {refusal}")
