# SPDX-License-Identifier: MIT
"""Runs pip, and what it installs, with nothing that leads back to the checkout."""

import os
import subprocess
import sys

PIP = sys.executable, "-m", "pip"
# The rest of the environment stays, as it tells pip how to reach its index. Bytecode would double an install's cost.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))} | {
    "PATH": "/usr/bin:/bin",
    "PIP_COMPILE": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}


def run(*command, cwd="/", check=True, **variables):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=900)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def install(venv, requirement, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*PIP, "--python", venv / "bin/python", "install", requirement, **variables)
    return venv


def make_wheel(source, folder, build_tools, **options):
    """Uses build requirements that are installed already, which is cheaper than letting pip fetch them."""
    return run(
        *PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source, PYTHONPATH=build_tools, **options
    )
