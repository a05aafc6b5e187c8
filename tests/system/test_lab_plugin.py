# SPDX-License-Identifier: MIT
"""The lab's pytest plugin, as somebody outside this checkout uses it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import BUILD, TOP
from support.probing import PROBES
from xenveil_lab import Guest, Kernel, LabError, Machine, make_initrd
from xenveil_lab.common import tool
from xenveil_lab.initrd import add_busybox

USES_THE_HOST = "def test_it(xenveil_host):\n    pass\n"
USERS_TESTS = """
from xenveil_lab import Guest

def test_options_reach_xen(xenveil_host):
    assert 2900 < int(xenveil_host.run("xl info total_memory")) <= 3072
    assert "loglvl=info" in xenveil_host.run("xl info xen_commandline")
    xenveil_host.run("touch /run/same-host")
    assert Guest(xenveil_host, "left").create("-p").status == 0

def test_host_is_the_same_and_has_no_guests(xenveil_host):
    assert xenveil_host.run("ls /run/same-host; xl list | wc -l").split() == ["/run/same-host", "2"]

def test_failure(xenveil_host):
    with Guest(xenveil_host, "doomed") as guest:
        guest.run("echo last words >/dev/hvc0; false")

def test_host_serves_after_a_failure(xenveil_host):
    xenveil_host.run("ls /run/same-host")
"""


@pytest.fixture
def run_pytest(tmp_path):
    """Runs these tests with a copy of the lab that, like an installed one, has no checkout around it."""
    for package in TOP / "lab/xenveil_lab", TOP / "dom0-tools/xenveil":
        shutil.copytree(package, tmp_path / "site/packages" / package.name)

    def run(tests, *options, **variables):
        (tmp_path / "test_mine.py").write_text(tests)
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path / "site/packages"), **variables}
        command = [sys.executable, "-B", "-m", "pytest", "-p", "xenveil_lab.plugin", "test_mine.py", *options]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    return run


def test_tests_that_need_no_host_need_no_build(run_pytest):
    assert "1 passed" in run_pytest("from xenveil_lab import Guest\n\ndef test_it():\n    pass\n")


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        ([], {}, "name it with --xenveil-build DIR or XENVEIL_BUILD"),
        (["--xenveil-build", "absent"], {"XENVEIL_BUILD": str(BUILD)}, "absent/lab' is missing"),
        ([], {"XENVEIL_BUILD": "/nowhere"}, "'/nowhere/lab' is missing"),
    ],
)
def test_missing_build_is_explained(run_pytest, options, variables, cause):
    output = run_pytest(USES_THE_HOST, *options, **variables)
    assert (cause in output, "run 'make' there" in output, "1 error" in output) == (True, True, True), output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"host": "arm"}, "choose from intel"),
        ({"memory": 512}, "use 1024 to 16384"),
        ({"cpus": 9}, "use 1 to 8"),
        ({"xen_args": "loglvl=all"}, "give a list"),
        ({"xen_args": ["a\nb"]}, "plain words"),
        ({"xen_args": ["---"]}, "plain words"),
    ],
)
def test_impossible_machine_is_refused(fields, remedy):
    with pytest.raises(LabError, match=remedy):
        Machine(**fields).check()


@pytest.mark.xen
def test_host_is_shared_and_a_failure_keeps_its_consoles(run_pytest, tmp_path):
    options = "--xenveil-host", "amd", "--xenveil-memory", "3072", "--xenveil-xen-args", "loglvl=info"
    output = run_pytest(USERS_TESTS, *options, XENVEIL_BUILD=str(BUILD))
    assert re.findall(r"FAILED \S+::(\w+)", output) == ["test_failure"], output
    assert "1 failed, 3 passed" in output
    kept = {path.name: path.read_text() for path in tmp_path.glob("xenveil-consoles/*test_failure/*")}
    assert "last words" in kept["call-1-guest-doomed.log"]
    assert "(XEN) Xen version" in kept["call-1-xen.log"]
    assert re.search(r"The end of \S+guest-doomed.log", output)


@pytest.mark.xen
class TestOwnFiles:
    @pytest.fixture
    def host(self, boot_host):
        with boot_host("amd") as running:
            yield running

    def test_kernel_initrd_and_disk(self, host, tmp_path):
        (tmp_path / "it's, here").symlink_to(Kernel().folder)
        mine = Kernel("mine", tmp_path / "it's, here")
        initrd = make_initrd(tmp_path / "initrd", mine.drivers("xen-blkfront"), [PROBES / "guest-probe"])
        (disk := tmp_path / "a,disk").write_bytes(b"given".ljust(1 << 20))
        keys = {"kernel": mine.folder / "vmlinuz", "ramdisk": initrd, "disk": [disk]}
        with Guest(host, "mine", args="adelie.period_ms=0", kaslr="base", **keys) as guest:
            assert guest.run("ls /guest-probe; head -c 5 /dev/xvda") == "/guest-probe\ngiven"
            with pytest.raises(LabError, match="did not finish within 1 s"):
                guest.run("sleep 1000; sleep 1000", 1)
            guest.run("printf taken | dd of=/dev/xvda conv=fsync")
        host.get(guest.copy_of(disk), tmp_path / "after")
        assert [path.read_bytes()[:5] for path in (disk, tmp_path / "after")] == [b"given", b"taken"]

    @pytest.mark.long
    def test_initrd_without_the_agent(self, host, tmp_path):
        add_busybox(root := tmp_path / "root")
        (root / "init").write_text("#!/bin/sh\necho it is up\nexec sleep 1000\n")
        (root / "init").chmod(0o755)
        (tmp_path / "initrd").write_bytes(tool("sh", "-c", "find . | bin/busybox cpio -o -H newc", cwd=root))
        with Guest(host, "bare", ready="is up", ramdisk=tmp_path / "initrd") as guest:
            assert "it is up" in guest.console()

    def test_words_for_xen_must_be_a_list(self, boot_host):
        with pytest.raises(LabError, match="give a list"), boot_host("amd", xen_args="loglvl=all"):
            pass

    def test_missing_file_is_named(self, host, tmp_path):
        with pytest.raises(LabError, match="cannot add '.*absent': No such file"):
            Guest(host, "mine", kernel=tmp_path / "absent").create()

    def test_command_that_takes_too_long_is_stopped(self, host):
        with pytest.raises(LabError, match="did not finish within 1 s"):
            host.run("echo early; sleep 1000", 1)
        assert host.run("pidof sleep || echo none") == "none\n"
