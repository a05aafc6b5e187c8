# SPDX-License-Identifier: MIT
import itertools
import shutil

import pytest

from support import BUILD, TOP, images
from xenveil.commands import randomize
from xenveil.kernel import kernel_file
from xenveil.xen.host import Host

LIBRARIES = "usr/lib/x86_64-linux-gnu"


@pytest.fixture
def make_host(tmp_path):
    """Makes a dom0 out of files. khide is what its Xen would answer, and toolstack the root of a real xl and libxl."""

    def make(khide="ready", stock=False, files=None, toolstack=None):
        series = (TOP / "xen-patches/upstream").read_text().strip()
        major, minor = series.split(".")
        root, xl, libxl = tmp_path / "root", f"usr/lib/xen-{series}/bin/xl", f"{LIBRARIES}/libxenlight.so.{series}"
        contents = {
            "sys/hypervisor/type": "xen",
            "sys/hypervisor/version/major": major,
            "sys/hypervisor/version/minor": minor,
            "sys/hypervisor/properties/features": "000228f0",
            "sys/hypervisor/properties/capabilities": "xen-3.0-x86_64 hvm-3.0-x86_64",
            "proc/cpuinfo": "vendor_id\t: GenuineIntel",
            **dict.fromkeys((xl, libxl), "stock" if stock else "xenveil.%s=%s"),
        }
        for name, text in (contents | (files or {})).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
        if toolstack:
            shutil.copy(toolstack / (xl if (toolstack / xl).exists() else "usr/sbin/xl"), root / xl)
            shutil.copy(toolstack / libxl, root / libxl)
        host = Host(root)
        host.khide_support = khide
        return host

    return make


@pytest.fixture(scope="session")
def high_image(tmp_path_factory):
    """Returns an image that randomize has put near the top of what it allows in 512 MiB, and randomize's output."""
    source, target = BUILD / "guest/vmlinuz", tmp_path_factory.mktemp("high") / "image"
    kernel = kernel_file.read(source).kernel
    places = (randomize.place(kernel, 512, seed.to_bytes(32)).physical_address for seed in itertools.count())
    seed = next(seed for seed, place in enumerate(places) if place + kernel.size > 382 << 20)
    return target, images.xenveil("randomize", source, "-o", target, "--memory", "512", "--seed", f"{seed:x}").stdout
