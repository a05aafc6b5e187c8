# SPDX-License-Identifier: MIT
"""The xenveil-lab command."""

import os
import re
import subprocess

import pytest

from support import BUILD, XEN_SERIES


@pytest.fixture
def lab(tmp_path):
    """Runs the command in tmp_path, and checks that it leaves neither files nor an emulator."""
    scratch = tmp_path / "scratch, with $paces"
    scratch.mkdir()

    def run(*arguments, script=b"", typed=b""):
        (tmp_path / "script").write_bytes(script)
        done = subprocess.run(
            [BUILD / "bin/xenveil-lab", *arguments],
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(scratch)},
            input=typed,
            capture_output=True,
            timeout=900,
        )
        assert not list(scratch.iterdir())
        assert (
            str(scratch) not in subprocess.run("ls -l /proc/*/cwd", shell=True, capture_output=True, text=True).stdout
        )
        return done.returncode, done.stdout, done.stderr.decode()

    return run


@pytest.mark.xen
@pytest.mark.parametrize("host", ["amd", pytest.param("intel", marks=pytest.mark.long)])
def test_run_brings_files_in_and_out(lab, tmp_path, host):
    name = 'it\'s $(a), "file"'
    data = os.urandom(1_500_000)
    (tmp_path / name).write_bytes(data)
    (tmp_path / "a,disk").write_bytes(bytes(2 << 20))
    script = (
        b"\xef\xbb\xbfpwd; ls vmlinuz; xl info xen_extra | cut -d - -f 2; xl info nr_cpus\r\n"
        b"cp it* copy; echo kept >/dev/lab-disk\r\nprintf 'no newline @'; exit 7\r\n"
    )
    options = f"--host {host} --cpus 2 --get copy --disk a,disk".split()
    status, output, _ = lab("run", *options, "--add", name, "script", script=script)
    assert (status, output) == (7, b"/lab\nvmlinuz\nxenveil\n2\nno newline @")
    assert (tmp_path / "copy").read_bytes() == data
    assert (tmp_path / "a,disk").read_bytes().startswith(b"kept\n")


@pytest.mark.xen
def test_shell_on_stock_xen_and_a_missing_file(lab):
    status, output, errors = lab(
        *"shell --host amd --stock --get absent".split(), typed=b"echo $((6 * 7)) $(xl info)\n"
    )
    assert b"42 host" in output
    assert re.search(rf"xen_version : {XEN_SERIES}[.0-9]*(-pre)? ".encode(), output)
    assert status == 125
    assert "no file 'absent'" in errors


@pytest.mark.xen
def test_timeout_is_a_failure_of_the_lab(lab):
    status, _, errors = lab(*"run --host amd --timeout 3 script".split(), script=b"sleep 1000")
    assert status == 125
    assert "did not finish within" in errors


@pytest.mark.parametrize(
    ("arguments", "script", "status", "message"),
    [
        ("run absent", b"", 125, "No such file"),
        ("run script", "echo".encode("utf-16"), 125, "save the script as UTF-8"),
        ("run --add absent script", b"", 125, "name an existing file"),
        ("run --disk absent script", b"", 125, "truncate -s"),
        ("run --disk script script", b"odd", 125, "in whole sectors"),
        ("run --get . script", b"", 125, "name a file"),
        ("run --host arm script", b"", 2, "invalid choice"),
        ("run --cpus 0 script", b"", 2, "invalid choice"),
        ("run --timeout -1 script", b"", 2, "positive number"),
    ],
)
def test_bad_input_is_refused_before_any_boot(lab, arguments, script, status, message):
    got, _, errors = lab(*arguments.split(), script=script)
    assert (got, message in errors, "booting" in errors) == (status, True, False), errors
