# SPDX-License-Identifier: MIT
"""pip installs the command, the lab, the manual page and the completion, and they work away from the checkout."""

import json
import os
import re

import pytest

from pip_installs import make_wheel, run
from support import BUILD, TOP, images
from xenveil import cli
from xenveil.version import VERSION


@pytest.fixture(params=["wheel", "git"])
def venv(request, pip_environments):
    return pip_environments[request.param]


@pytest.fixture
def share(pip_environments):
    return pip_environments["wheel"] / "share"


def files_in(folder):
    """Whether each file is executable, by its path."""
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): os.access(path, os.X_OK) for path in paths}


def test_both_packages_arrive_whole(venv, repository):
    (installed,) = venv.glob("lib/*/site-packages")
    assert files_in(installed / "xenveil") == files_in(repository / "dom0-tools/xenveil") | {"kernel/libkaslr.so": True}
    assert files_in(installed / "xenveil_lab") == files_in(repository / "lab/xenveil_lab")
    assert "= xenveil_lab.plugin" in (installed / f"xenveil-{VERSION}.dist-info/entry_points.txt").read_text()


def test_commands_start(venv):
    assert run(venv / "bin/xenveil", "--version").stdout == f"xenveil {VERSION}\n"
    assert "usage: xenveil-lab" in run(venv / "bin/xenveil-lab", "--help").stdout
    refused = run(venv / "bin/xenveil", "status", check=False)
    assert (refused.returncode, "not running Xen" in refused.stderr) == (1, True)


@pytest.mark.qemu
def test_command_works_on_a_kernel(venv, tmp_path):
    xenveil, kernel = venv / "bin/xenveil", BUILD / "guest/vmlinuz"
    assert json.loads(run(xenveil, "inspect", "--json", kernel).stdout)["layers"]["fgkaslr"]["supported"]
    run(xenveil, "randomize", kernel, "--seed", "1", "-o", tmp_path / "image")
    assert (tmp_path / "image").read_bytes() == images.randomize(kernel, tmp_path / "peer", "--seed", "1").read_bytes()
    (tmp_path / "a.cfg").write_text(f'name = "a"; type = "pvh"; kernel = "{kernel}"; memory = 512; kaslr = "base"')
    assert json.loads(run(xenveil, "check", "--json", tmp_path / "a.cfg").stdout)["layers"]["kaslr"]["result"] == "yes"


@pytest.mark.usefixtures("pip_environments")
def test_build_names_a_missing_compiler_and_leaves_the_checkout_clean(repository, build_tools, tmp_path):
    assert "install gcc" in make_wheel(repository, tmp_path, build_tools, check=False, CC="no-such-cc").stderr
    # pip_environments has made the sdist in this repository too.
    assert run("git", "clean", "-ndx", cwd=repository).stdout == ""


def test_manual_has_every_command_and_option(share, capsys):
    page = run("man", "--warnings", "-l", share / "man/man1/xenveil.1", MANWIDTH="200")
    assert page.stderr == ""
    headings = set(re.findall(r"^[A-Z ]+$", page.stdout, re.M))
    assert {"DESCRIPTION", "COMMANDS", "GUEST CONFIGURATION", "EXIT STATUS", "FILES", "EXAMPLES"} <= headings
    commands = re.findall(r"^    (\S+)", cli.parser().format_help(), re.M)
    assert "doctor" in commands
    for command in commands:
        with pytest.raises(SystemExit):
            cli.parser().parse_args([command, "--help"])
        section = re.search(rf"^   xenveil {command}\n(.*?)^ {{0,3}}\S", page.stdout, re.M | re.S)[1]
        for option in set(re.findall(r"--[\w-]+", capsys.readouterr().out)) - {"--help"}:
            assert option in section


XL_LIST = """\
Name                                        ID   Mem VCPUs	State	Time(s)
Domain-0                                     0   640     1     r-----      12.0
work                                         1   160     1     -b----       1.0
w $(touch ran)                               2   160     1     -b----       1.0
"""


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("doc", ["doctor"]),
        ("check --", ["--help", "--json", "--kernel"]),
        ("check ", ["a b.cfg", "folder"]),
        ("randomize -o out --mode ", ["base", "function"]),
        ("randomize --format = b", ["bzimage"]),
        ("randomize --seed ", []),
        ("doctor --expect kaslr,kh", ["kaslr,khide"]),
        ("audit --expect kaslr --json w", ["work", r"w\ \$\(touch\ ran\)"]),
        ("symbolize work ", ["a b.cfg", "folder"]),
        ("symbolize --layouts ", ["folder"]),
        ("audit --expect = kaslr wo", ["work"]),
        ("status work ", []),
        ("start a.cfg b.cfg ", ["a b.cfg", "folder"]),
        ("status $(touch${IFS}ran) -x ", []),
    ],
)
def test_completion(share, tmp_path, line, offers):
    script = """
        xl() { printf %s "$XL_LIST"; }
        . "$0"
        COMP_WORDS=(xenveil "$@") COMP_CWORD=$#
        $(complete -p xenveil | sed -E 's/.*-F (\\S+).*/\\1/')
        for offer in "${COMPREPLY[@]}"; do printf '%s\\n' "$offer"; done
    """
    (tmp_path / "a b.cfg").touch()
    (tmp_path / "folder").mkdir()
    completion = share / "bash-completion/completions/xenveil"
    done = run("bash", "-c", script, completion, *line.split(" "), cwd=tmp_path, XL_LIST=XL_LIST)
    assert (sorted(done.stdout.splitlines()), done.stderr) == (sorted(offers), "")
    assert not (tmp_path / "ran").exists()


@pytest.mark.xen
@pytest.mark.parametrize(
    ("source", "options", "variables"),
    [("wheel", ["--xenveil-build", BUILD], {}), ("git", [], {"XENVEIL_BUILD": BUILD})],
    ids=["wheel", "git"],
)
def test_example_of_the_lab_passes_as_it_stands(pip_environments, tmp_path, source, options, variables):
    manual = (TOP / "docs/lab.md").read_text()
    name, example = re.search(r"Save this as `(.*)`:\n\n```python\n((?s:.*?))```", manual).groups()
    (tmp_path / name).write_text(example)
    assert "1 passed" in run(pip_environments[source] / "bin/pytest", *options, cwd=tmp_path, **variables).stdout
