# SPDX-License-Identifier: MIT
import itertools

import pytest

from support import BUILD, images
from xenveil.commands import randomize
from xenveil.kernel import kernel_file


@pytest.fixture(scope="session")
def high_image(tmp_path_factory):
    """Returns an image that randomize has put near the top of what it allows in 512 MiB, and randomize's output."""
    source, target = BUILD / "guest/vmlinuz", tmp_path_factory.mktemp("high") / "image"
    kernel = kernel_file.read(source).kernel
    places = (randomize.place(kernel, 512, seed.to_bytes(32)).physical_address for seed in itertools.count())
    seed = next(seed for seed, place in enumerate(places) if place + kernel.size > 382 << 20)
    return target, images.xenveil("randomize", source, "-o", target, "--memory", "512", "--seed", f"{seed:x}").stdout
