# SPDX-License-Identifier: MIT
"""The suite's tiers and sizes, and what it adds to the lab's plugin."""

import contextlib
import functools
import os
import re
import subprocess

import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["xenveil_lab.plugin", "support.made_hosts"]

from support import BUILD, DEBUG_XEN, TOP  # noqa: E402
from support.probing import PROBES  # noqa: E402
from xenveil_lab import Kernel, build_folder  # noqa: E402

# The tier that needs the most comes first. A test with neither mark is native.
TIERS = ("xen", "qemu")
# Some long tests build a kernel first.
LONG_TIMEOUT = 4 * 3600
XEN_FAULTS = "Xen BUG|Assertion|Xen WARN|order violation|memory leak"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the soaks and the full-size tests")


def pytest_sessionstart(session):
    if build_folder().resolve() != BUILD.resolve():
        raise pytest.UsageError(f"these tests are for {BUILD}: drop --xenveil-build and XENVEIL_BUILD")
    # As under 'make test', the scripts then install and pack the small kernel.
    os.environ["FOR_LAB"] = "1"
    # The xenveil command builds in seconds, so every run rebuilds it. xdist's workers start after this has run.
    if not hasattr(session.config, "workerinput"):
        subprocess.run([TOP / "scripts/build-tools"], check=True)


def tier_of(item):
    return next((tier for tier in TIERS if item.get_closest_marker(tier)), None)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long"):
        for item in items:
            item.add_marker(pytest.mark.timeout(LONG_TIMEOUT))
    else:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]

    # The slow modules start first, so that the quick ones can even out the workers at the end.
    slow = {item.path for item in items if tier_of(item) == "xen"}
    items.sort(key=lambda item: (item.path not in slow, item.path.parent.name != "khide"))


@functools.cache
def is_built(tier):
    return subprocess.run([TOP / "scripts/stamp", "check", tier]).returncode == 0


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    tier = tier_of(item)
    if tier != "xen" and "boot_host" in item.fixturenames:
        pytest.fail("this test boots Xen, so it needs the mark xen", pytrace=False)
    if tier and not is_built(tier):
        pytest.fail(f"build/ is missing, or was built from other sources: run 'make {tier}-inputs'", pytrace=False)


@pytest.fixture(scope="session")
def long(request):
    """Whether this is the long suite, for tests that run in both suites at different sizes."""
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def boot_host(boot_host):
    """Wraps the plugin's boot_host to put the probes in dom0 and every guest. Hosts are shared unless shared=False.

    KHide runs on the intel host, so that host boots the Xen with assertions unless a test passes hypervisor=.
    """

    @contextlib.contextmanager
    def boot(host, *, files=None, extras=(), shared=True, **options):
        files = {"/usr/bin/dom0-probe": PROBES / "dom0-probe", **(files or {})}
        extras = [PROBES / "guest-probe", PROBES / "probe.ko", *Kernel().modules("dummy"), *extras]
        if host == "intel" and not options.get("stock"):
            options.setdefault("hypervisor", DEBUG_XEN)
        with boot_host(host, files=files, extras=extras, shared=shared, **{"hvm": True, **options}) as running:
            assert ("debug=y" in running.console()) == (options.get("hypervisor") == DEBUG_XEN)
            yield running
            running.destroy_guests()
            running.run("rm -rf /var/lib/xenveil/layouts /var/log/xen/*.log")
            assert not re.findall(f".*(?:{XEN_FAULTS}).*", running.console())

    return boot
