# SPDX-License-Identifier: MIT
"""pip installs the command, its manual and its completion, with no index and no checkout beside it."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import images
from xenveil_lab import BUILD
from xenveil_lab.common import TOP

KERNEL = BUILD / "guest/vmlinuz"
PIP = sys.executable, "-m", "pip"
# Nothing may lead back to the checkout.
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1", "PIP_CONFIG_FILE": os.devnull}


def run(*command, cwd="/", check=True, **variables):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=300)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def install(venv, *what, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*PIP, "--python", venv / "bin/python", "install", *what, **variables)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the working tree would hold."""
    folder = tmp_path_factory.mktemp("repository")
    listing = subprocess.check_output("git ls-files --cached --others --exclude-standard".split(), cwd=TOP, text=True)
    for name in listing.splitlines():
        if (TOP / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TOP / name, folder / name)
    run(
        "sh", "-ec", "git init; git add .; git -c user.name=test -c user.email=test@localhost commit -m all", cwd=folder
    )
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory, repository):
    folder = tmp_path_factory.mktemp("venv")
    install(folder, f"git+{repository.as_uri()}")
    return folder


def assert_works_offline(xenveil, scratch):
    assert json.loads(run(xenveil, "inspect", "--json", KERNEL).stdout)["layers"]["fgkaslr"]["supported"]
    run(xenveil, "randomize", KERNEL, "--seed", "1", "-o", scratch / "image")
    assert (scratch / "image").read_bytes() == images.randomize(KERNEL, scratch / "peer", "--seed", "1").read_bytes()
    (scratch / "a.cfg").write_text(f'name = "a"; type = "pvh"; kernel = "{KERNEL}"; memory = 512; kaslr = "base"')
    assert json.loads(run(xenveil, "check", "--json", scratch / "a.cfg").stdout)["layers"]["kaslr"]["result"] == "yes"
    refused = run(xenveil, "status", check=False)
    assert (refused.returncode, "not running Xen" in refused.stderr) == (1, True)


def test_from_a_git_url(venv, tmp_path):
    assert_works_offline(venv / "bin/xenveil", tmp_path)
    version = run(venv / "bin/xenveil", "--version").stdout.split()[1]
    assert list(venv.glob(f"lib/*/site-packages/xenveil-{version}.dist-info"))


def test_from_a_wheel_made_of_the_sdist_without_a_compiler(repository, tmp_path):
    build = "import sys, wheel_backend; print(wheel_backend.build_sdist(sys.argv[1]))"
    sdist = run(sys.executable, "-c", build, tmp_path, cwd=repository, PYTHONPATH="dom0-tools/packaging:dom0-tools")
    command = *PIP, "wheel", "-w", tmp_path, tmp_path / sdist.stdout.strip()
    assert "install gcc" in run(*command, check=False, CC="no-such-cc").stderr
    run(*command)
    install(tmp_path / "bare", *tmp_path.glob("*.whl"), CC="no-such-cc")
    assert_works_offline(tmp_path / "bare/bin/xenveil", tmp_path)


def test_manual_has_every_command_and_option(venv):
    page = run("man", "--warnings", "-l", venv / "share/man/man1/xenveil.1", MANWIDTH="200")
    assert page.stderr == ""
    commands = re.search(r"\{(.*?)\}", run(venv / "bin/xenveil", "--help").stdout)[1].split(",")
    assert "doctor" in commands
    for command in commands:
        section = re.search(rf"^   {command}\n(.*?)^ {{0,3}}\S", page.stdout, re.M | re.S)[1]
        for option in set(re.findall(r"--\w+", run(venv / "bin/xenveil", command, "--help").stdout)) - {"--help"}:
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
        ("check --", ["--json", "--kernel", "--help"]),
        ("check ", ["compopt -o default"]),
        ("randomize -o out --mode ", ["base", "function"]),
        ("randomize --format = b", ["bzimage"]),
        ("randomize --seed ", []),
        ("doctor --expect kaslr,kh", ["kaslr,khide"]),
        ("audit --expect kaslr --json w", ["work", r"w\ \$\(touch\ ran\)"]),
        ("symbolize work ", ["compopt -o default"]),
        ("status work ", []),
        ("start a.cfg b.cfg ", ["compopt -o default"]),
        ("$(touch${IFS}ran) -x ", []),
    ],
)
def test_completion(venv, tmp_path, line, offers):
    script = """
        xl() { printf %s "$XL_LIST"; }
        compopt() { echo compopt "$@"; }
        . "$0"
        COMP_WORDS=(xenveil "$@") COMP_CWORD=$#
        _xenveil
        for offer in "${COMPREPLY[@]}"; do printf '%s\\n' "$offer"; done
    """
    completion = venv / "share/bash-completion/completions/xenveil"
    done = run("bash", "-c", script, completion, *line.split(" "), cwd=tmp_path, XL_LIST=XL_LIST)
    assert (done.stdout.splitlines(), done.stderr, list(tmp_path.iterdir())) == (offers, "", [])
