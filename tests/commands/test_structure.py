# SPDX-License-Identifier: MIT
"""The package keeps its shape, and a command loads no more than it needs."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import xenveil
from xenveil import cli, dependencies

PACKAGE = Path(xenveil.__file__).parent


@pytest.fixture(scope="module")
def imports():
    """For each subpackage or top-level module, the others that it imports, even if only within a function."""
    graph = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                prefix = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1])) + "."
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = ((prefix + alias.name).split(".") for alias in node.names)
                graph[parts[1]] |= {name[1] for name in names if name[0] == "xenveil" and name[1:]} - {parts[1]}
    return graph


def test_subpackages_do_not_import_each_other_in_a_circle(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("kernel") < order.index("xen") < order.index("paging") < order.index("commands")


def test_only_the_dispatcher_imports_commands(imports):
    assert {name for name, others in imports.items() if others & {"commands", "cli"}} <= {"cli"}


def run_python(script, *arguments):
    command = [sys.executable, "-B", "-c", script, *arguments]
    return subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)


def loaded_by(*arguments):
    script = "import atexit, sys, xenveil.cli; atexit.register(lambda: print(*sys.modules)); xenveil.cli.main()"
    done = run_python(script, *arguments)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_status_starts_without_what_it_does_not_need():
    loaded = loaded_by("status", "--help")
    assert {name for name in loaded if name.startswith("xenveil.commands.")} == {
        "xenveil.commands.status",
        "xenveil.commands.options",
    }
    slow = {"dataclasses", "inspect", "subprocess", "tempfile", "xml", "xenveil.config", "xenveil.kernel.loader"}
    assert loaded & slow == set()


def test_complete_parser_has_every_command_and_needs_no_third_party_library():
    done = run_python("import sys, xenveil.cli; print(xenveil.cli.parser().format_usage(), *sys.modules)")
    words = set(done.stdout.split())
    assert {f"xenveil.commands.{command.module}" for command in cli.COMMANDS.values()} <= words, done.stderr
    assert words & dependencies.PACKAGES.keys() == set()


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("charset_normalizer", "python3-charset-normalizer"),
        ("lz4.block", "python3-lz4"),
        ("lzo", "python3-lzo"),
        ("zstandard", "python3-zstandard"),
    ],
)
def test_missing_library_is_named(monkeypatch, module, package):
    assert dependencies.load(module).__name__ == module
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(xenveil.XenveilError, match=f"install {package} "):
        dependencies.load(module)
