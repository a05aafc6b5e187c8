# SPDX-License-Identifier: MIT
"""The lab's pytest plugin: its options and fixtures, and the consoles of failed tests. docs/lab.md describes them."""

import contextlib
import dataclasses
import os
import re
import shlex
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from . import consoles
from .build import VARIABLE, build_folder, built
from .common import LabError
from .host import Host
from .initrd import Kernel
from .machine import HOSTS, Machine
from .pool import HostPool

LINES_IN_REPORT = 30


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("xenveil", "nested Xen (xenveil's lab)").addoption
    add("--xenveil-build", metavar="DIR", help=f"the build/ folder of a xenveil checkout (default: ${VARIABLE})")
    add("--xenveil-host", choices=HOSTS, default=Machine.host, help="the emulated machine (default: %(default)s)")
    add("--xenveil-memory", type=int, default=Machine.memory, metavar="MIB", help="its memory (default: %(default)s)")
    add("--xenveil-xen-args", default="", metavar="WORDS", help="more words for Xen's command line")
    add(
        "--xenveil-consoles",
        default="xenveil-consoles",
        metavar="DIR",
        help="where the consoles of failed tests are kept (default: %(default)s)",
    )


def pytest_configure(config: pytest.Config) -> None:
    consoles.wanted = True
    # The folder goes into the environment, so that xenveil-lab finds the same build when a test runs it.
    if folder := config.getoption("xenveil_build"):
        os.environ[VARIABLE] = str(config.invocation_params.dir / folder)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report: pytest.TestReport = (yield).get_result()
    if report.failed:
        top = item.config.invocation_params.dir / item.config.getoption("xenveil_consoles")
        folder = top / _file_name(item.nodeid)
        for number, machine in enumerate(consoles.collect(), 1):
            for name, text in machine.items():
                path = folder / _file_name(f"{report.when}-{number}-{name}.log")
                # The folder is private, because a console can show a kernel's addresses.
                top.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(exist_ok=True)
                path.write_text(text)
                ending = "\n".join(line[:200] for line in text.splitlines()[-LINES_IN_REPORT:])
                report.sections.append((f"The end of {path}", ending))
    consoles.forget()


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII)[-200:]


class HostBooter:
    """The callable that the boot_host fixture gives to a test."""

    def __init__(self, defaults: Machine, scratch: pytest.TempPathFactory):
        self._defaults, self._scratch = defaults, scratch
        self._kernel_files: dict[tuple[Kernel, tuple[Path, ...]], dict[str, Path]] = {}
        self.pool = HostPool()

    def __call__(
        self,
        host: str | None = None,
        *,
        kernels: Iterable[str | Kernel] = ("xenveil",),
        files: Mapping[str, Path] | None = None,
        extras: Iterable[Path] = (),
        shared: bool = False,
        **machine: Any,
    ) -> contextlib.AbstractContextManager[Host]:
        """A context manager for a Host whose Guests can boot these kernels.

        The files go into dom0, by their absolute names there, and the extras into / of each guest. A shared host may
        have served earlier tests. The other keywords are fields of Machine.
        """
        everything, extras = dict(files or {}), tuple(extras)
        for kernel in kernels:
            key = Kernel(kernel) if isinstance(kernel, str) else kernel, extras
            if key not in self._kernel_files:
                self._kernel_files[key] = key[0].files(self._scratch.mktemp("initrds"), extras)
            everything |= self._kernel_files[key]
        wanted = dataclasses.replace(self._defaults, host=host or self._defaults.host, **machine)
        wanted.check()
        wanted = dataclasses.replace(wanted, xen_args=(*self._defaults.xen_args, *machine.get("xen_args", ())))
        # A host with a user's disk or devices is never shared, because it would keep those as a test has left them.
        if shared and not wanted.disk and not wanted.devices:
            return self.pool.lend(wanted, everything)
        return Host(wanted, everything)


@pytest.fixture(scope="session")
def xenveil_build() -> Path:
    """The build that the lab boots."""
    try:
        built("lab")
    except LabError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return build_folder()


@pytest.fixture(scope="session")
def xenveil_machine(pytestconfig: pytest.Config) -> Machine:
    """The machine that the options describe. A conftest.py may override this fixture."""
    return Machine(
        pytestconfig.getoption("xenveil_host"),
        memory=pytestconfig.getoption("xenveil_memory"),
        xen_args=tuple(shlex.split(pytestconfig.getoption("xenveil_xen_args"))),
    )


@pytest.fixture(scope="session")
def boot_host(
    xenveil_build: Path, xenveil_machine: Machine, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[HostBooter]:
    """boot_host(...) is a context manager for a Host."""
    booter = HostBooter(xenveil_machine, tmp_path_factory)
    yield booter
    booter.pool.close()


@pytest.fixture
def xenveil_host(boot_host: HostBooter) -> Iterator[Host]:
    """A running host without guests. It boots once, and the guests that a test leaves are destroyed."""
    with boot_host(shared=True) as host:
        yield host
