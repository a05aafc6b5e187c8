# SPDX-License-Identifier: MIT
"""KERNEL_CONFIG= and the seed, as operators bring them."""

import gzip
import lzma
import os
import subprocess
from pathlib import Path

import pytest

from support import TOP

OWN = 'CONFIG_X86_KERNEL_IBT=y\n# CONFIG_PANIC_ON_OOPS is not set\nCONFIG_CMDLINE="a # $(b)"\nCONFIG_TUN=m\n'


def configure(*arguments):
    command = ["/usr/bin/python3", "-B", "-S", TOP / "guest-linux/configure.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def merge(tmp_path):
    def run(content):
        (tmp_path / "own config").write_bytes(content if isinstance(content, bytes) else content.encode())
        return configure("merge", tmp_path / "own config")

    return run


def test_layers_are_laid_over_it_and_each_change_is_named(merge):
    done = merge(OWN)
    assert {"CONFIG_XENVEIL_DIVERSITY=y", "CONFIG_PANIC_ON_OOPS=y", *OWN.splitlines()[2:]} < {*done.stdout.splitlines()}
    assert "CONFIG_X86_KERNEL_IBT=y" not in done.stdout
    assert done.stderr.splitlines() == [
        "note: xenveil changes CONFIG_PANIC_ON_OOPS from n to y",
        "note: xenveil changes CONFIG_X86_KERNEL_IBT from y to n",
    ]


def test_ciphers_in_assembly_are_built_in_where_modules_must_move(merge):
    own = "CONFIG_CRYPTO_AES_NI_INTEL=m\nCONFIG_CRYPTO_LIB_CHACHA=m\n"
    assert {"CONFIG_CRYPTO_AES_NI_INTEL=y", "CONFIG_CRYPTO_LIB_CHACHA=y"} < {*merge(own).stdout.splitlines()}
    assert "SHA1_SSSE3" not in merge(own).stdout
    assert own in merge(f"{own}CONFIG_XENVEIL_ADELIE=n\n").stdout


def test_operators_own_signing_key_stays(merge):
    assert 'CONFIG_MODULE_SIG_KEY="/etc/mine.pem"' in merge('CONFIG_MODULE_SIG_KEY="/etc/mine.pem"\n').stdout
    assert "xenveil-signing-key" in merge('CONFIG_MODULE_SIG_KEY="certs/signing_key.pem"\n').stdout


@pytest.mark.parametrize(
    ("own", "merged"), [('""', '"-xenveil"'), ('"-cloud"', '"-cloud-xenveil"'), ('"-xenveil2"', '"-xenveil2"')]
)
def test_release_is_marked_as_ours(merge, own, merged):
    assert f"CONFIG_LOCALVERSION={merged}\n" in merge(f"CONFIG_LOCALVERSION={own}\n").stdout


def test_a_layer_goes_off_only_by_its_own_line(merge):
    merged = merge(f"{OWN}CONFIG_XENVEIL_KHIDE=n\n").stdout
    assert ("# CONFIG_XENVEIL_KHIDE is not set" in merged, "CONFIG_XEN=y" in merged) == (True, False)
    assert "CONFIG_XENVEIL_FGKASLR=y" in merged


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: "\n# mine\n" + text.replace("=m", " = m  # later").replace("\nCONFIG", "\n\t CONFIG"),
        lambda text: gzip.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
    ],
    ids=["crlf", "spacing", "gzip", "xz"],
)
def test_file_as_people_save_it(merge, save):
    assert merge(save(OWN)).stdout == merge(OWN).stdout != ""


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "sets no option"),
        ("CONFIG_A=y\n\x1b[31mTUN=m\n", "line 2 of"),
        (OWN.encode("utf-16"), "is not UTF-8; save it as UTF-8"),
        (OWN.encode("utf-16-le"), "write CONFIG_NAME=value in UTF-8"),
        (f"{OWN}# caf\xe9\n".encode("latin-1"), "line 5 of"),
        (gzip.compress(OWN.encode())[:-9], "cannot read"),
        (gzip.compress(bytes(5 << 20)), "limit of 4 MiB"),
    ],
    ids=["empty", "typo", "utf-16", "utf-16 without a BOM", "latin-1", "truncated", "bomb"],
)
def test_bad_file_is_refused(merge, content, words):
    done = merge(content)
    assert (done.returncode, done.stdout, words in done.stderr, "\x1b" in done.stderr) == (1, "", True, False)


def test_layer_that_kconfig_drops_fails_the_build(merge, tmp_path):
    merged, paths = merge(OWN).stdout, (tmp_path / "own config", tmp_path / "result")
    (tmp_path / "result").write_text(merged.replace("CONFIG_TUN=m\n", ""))
    assert configure("check", *paths).returncode == 0
    (tmp_path / "result").write_text(merged.replace("CONFIG_XENVEIL_DIVERSITY=y\n", ""))
    assert "does not take CONFIG_XENVEIL_DIVERSITY=y" in configure("check", *paths).stderr


def in_build(library, function, state, **variables):
    command = ["bash", "-c", f'. "$0/common.sh"; . "$0/{library}.sh"; {function}', TOP / "scripts"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), "XDG_STATE_HOME": str(state), **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def seed_of(state, given="", file=""):
    return in_build("seed", "build_seed", state, SEED=given, SEED_FILE=str(file))


def test_each_host_draws_a_private_seed_once(tmp_path):
    first, again, other = (seed_of(tmp_path / host).stdout for host in ("one host", "one host", "other"))
    assert (len(first), first == again, first == other) == (65, True, False)
    stored = tmp_path / "one host/xenveil/seed"
    assert stored.stat().st_mode & 0o777 == 0o600
    stored.chmod(0o644)
    assert "other users can open the seed" in seed_of(tmp_path / "one host").stderr


def test_given_seed_is_a_number_and_is_not_stored(tmp_path):
    assert {seed_of(tmp_path, text).stdout for text in ("c0ffee", " 0x00C0FFEE\r\n")} == {f"{0xC0FFEE:064x}\n"}
    for text in "$(id)", "f" * 65, " ":
        assert "give 1 to 64 hex digits" in seed_of(tmp_path, text).stderr
    assert list(tmp_path.iterdir()) == []


def test_seed_comes_from_a_private_file(tmp_path):
    file = tmp_path / "my seed"
    assert "cannot read a seed" in seed_of(tmp_path, file=file).stderr
    file.write_bytes("0xC0FFEE\r\n".encode("utf-8-sig"))
    file.chmod(0o640)
    assert "other users can open the seed" in seed_of(tmp_path, file=file).stderr
    file.chmod(0o600)
    assert seed_of(tmp_path, file=file).stdout == f"{0xC0FFEE:064x}\n"
    file.write_bytes("C0FFEE".encode("utf-16"))
    assert "hex digits, in UTF-8" in seed_of(tmp_path, file=file).stderr
    assert "unset one" in seed_of(tmp_path, "1", file).stderr
    assert list(tmp_path.iterdir()) == [file]


def test_configuration_is_remembered_until_another_is_given(tmp_path):
    def chosen(**variables):
        return Path(in_build("kernel-config", "guest_config", tmp_path, **variables).stdout.rstrip("\n"))

    default, own = TOP / "guest-linux/config", tmp_path / "own config"
    assert chosen() == default
    own.write_text(OWN)
    assert chosen(KERNEL_CONFIG=str(own)) == own
    own.write_text("a typo")
    assert chosen(KERNEL_CONFIG=str(own)) == own
    own.unlink()
    assert chosen(FOR_LAB="1") == default
    assert (chosen().read_text(), chosen().parent) == (OWN, tmp_path / "xenveil")
    assert (chosen(KERNEL_CONFIG=str(default)), chosen()) == (default, default)
