# SPDX-License-Identifier: MIT
import pytest

from support import BUILD
from support.probing import PROBES, SELFTESTS, Probes
from support.surveying import Surveyed
from support.user_view import compile_probes
from xenveil_lab import Kernel, make_initrd


class ProbedOnQemu(Probes, Surveyed):
    pass


@pytest.fixture(scope="session")
def boot(tmp_path_factory):
    """boot(args, ...) is a context manager for the guest kernel on QEMU alone."""
    files = [PROBES / "guest-probe", PROBES / "probe.ko", *Kernel().modules("dummy"), *Kernel().modules("fuse")]
    scratch = tmp_path_factory.mktemp("initrd")
    initrd = make_initrd(scratch / "initrd", files=[*files, *SELFTESTS, *compile_probes(scratch)])
    return lambda args, **machine: ProbedOnQemu(BUILD / "guest/vmlinuz", initrd, args, **machine)
