# SPDX-License-Identifier: MIT
import subprocess

import pytest

from xenveil_lab.common import TOP


@pytest.fixture(scope="session")
def debs(tmp_path_factory):
    """What 'make debs' leaves in build/debs."""
    folder = tmp_path_factory.mktemp("debs")
    subprocess.run([TOP / "scripts/build-debs", folder], check=True, timeout=600)
    return folder
