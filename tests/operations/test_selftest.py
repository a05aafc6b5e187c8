# SPDX-License-Identifier: MIT
"""The self-test on each of the lab's hosts."""

import json
import re
import subprocess

import pytest

from support import BUILD, TOP, release_of
from xenveil.xen.releases import KERNELS, NEWEST

pytestmark = [pytest.mark.xen, pytest.mark.long]

LEFTOVERS = "xl list | tail -n +3; losetup -a; find /var -name '*selftest*'"


@pytest.fixture(scope="module")
def boot_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boot")
    subprocess.run([TOP / "scripts/build-boot-files", BUILD / "guest", folder], check=True)
    return {f"{KERNELS}/{release_of()}": folder}


@pytest.mark.parametrize("machine", ["intel", "amd"])
def test_it_passes_under_a_policy_and_leaves_nothing(boot_host, boot_files, machine):
    with boot_host(machine, files=boot_files, kernels=(), shared=False) as host:
        host.run(f"ln -sfn {next(iter(boot_files))} {NEWEST}")
        host.run("mkdir /etc/xenveil; echo require=kaslr >/etc/xenveil/policy.conf")
        text = host.run("xenveil selftest 2>/dev/null", 3600)
        print(text)
        assert host.run(LEFTOVERS) == ""
    results = dict(re.findall(r"^  (\w+) +([\w ]+):", text, re.M))
    assert results == {
        **dict.fromkeys(("kaslr", "fgkaslr", "lazarus", "flare", "adelie", "restore"), "pass"),
        "diversity": "untested",
        **dict.fromkeys(("khide", "integrity"), "pass" if machine == "intel" else "not possible here"),
    }
    assert len(re.findall(r"[0-9] +[-+][0-9]+%$", text, re.M)) == 5
    assert not re.search("[0-9a-f]{12}", text)


def test_it_fails_on_stock_xen(boot_host, boot_files):
    with boot_host("amd", stock=True, files=boot_files, kernels=(), shared=False) as host:
        result = host.attempt("xenveil selftest --json 2>/dev/null")
    checks = json.loads(result.output)["checks"]
    assert (result.status, [name for name, check in checks.items() if check["result"] == "fail"]) == (
        1,
        ["kaslr", "fgkaslr", "khide", "integrity"],
    )
