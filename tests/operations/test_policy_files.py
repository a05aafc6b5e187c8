# SPDX-License-Identifier: MIT
"""What check and doctor make of a policy. test_policy.py has the real toolstack."""

import ctypes
import json

import pytest

from support import TOP, images
from support.headers import assert_facts
from xenveil.commands import check, doctor
from xenveil.xen import policy

GUEST = 'name = "work"\ntype = "pvh"\nmemory = 256\nbootloader = "pygrub"\n'
POLICY = '# Ours\nkaslr = "function"\nrequire = "kaslr"\nexempt = "legacy-*,win*"\n'


@pytest.fixture
def write_policy(tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "policy.conf").write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setenv(policy.VARIABLE, str(tmp_path / "policy.conf"))
        return tmp_path / "policy.conf"

    return write


def errors(report):
    return [each["message"] for each in report["findings"] if each["kind"] == "error"]


def test_definitions_agree_with_the_header():
    facts = {
        "XENVEIL_POLICY_COMPLAINT_SIZE": policy.COMPLAINT_SIZE,
        "XENVEIL_NR_KEYS": policy.NR_SETTINGS,
        "XENVEIL_KEY_REQUIRE": policy.KEYS.index("require"),
        "sizeof(XENVEIL_POLICY_VARIABLE)": len(policy.VARIABLE) + 1,
        "sizeof(struct xenveil_policy)": ctypes.sizeof(policy.Policy),
        **{
            f"offsetof(struct xenveil_policy, {name})": getattr(policy.Policy, name).offset
            for name, _ in policy.Policy._fields_
        },
    }
    assert_facts(facts, TOP / "hv/kaslr-loader/host-policy.h")


@pytest.mark.parametrize(
    ("config", "requested", "refusal"),
    [
        (GUEST, ["kaslr", "fgkaslr"], None),
        (GUEST + 'kaslr = "base"\n', ["kaslr"], None),
        (GUEST + 'kaslr = "off"\n', [], ":3: this host requires kaslr"),
        (GUEST.replace("work", "legacy-1").replace("pvh", "pv"), [], None),
    ],
)
def test_check_applies_the_policy(make_host, write_policy, tmp_path, config, requested, refusal):
    path = write_policy(POLICY)
    report = check.examine(config.encode(), tmp_path / "work.cfg", None, make_host())
    assert [name for name, layer in report["layers"].items() if layer["requested"]] == requested
    assert [message[: len(f"{path}{refusal}")] for message in errors(report)] == [f"{path}{refusal}"] * bool(refusal)
    assert report["policy"]["exempt"] == ("legacy" in config)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("kaslr = base\nkalsr = base\n", ':2: there is no key "kalsr"'),
        ("kaslr = on", ':1: unknown setting "kaslr=on"'),
        ("require = kaslr\n\nrequire = khide", ":3: line 1 has require already"),
        ("require = lazarus", "xenveil.require="),
        ('require = ["kaslr", "khide"]', ":1: write one value"),
        ("kaslr = \u201cbase\u201d", "plain quotes"),
        ('exempt = "a", "b"', "text follows the value"),
        ('exempt = "a', "not closed"),
        ("require", 'there is no "="'),
        ("# Ours\rrequire = kaslr\r", "CR alone"),
        (POLICY.encode("utf-16"), "UTF-16"),
        ("#" * 70_000, "over the limit of 64 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_broken_policy_is_named_by_both(make_host, write_policy, tmp_path, text, words):
    write_policy(text)
    assert words in errors(check.examine(GUEST.encode(), tmp_path / "work.cfg", None, make_host()))[0]
    report = doctor.collect(None, make_host())
    assert (report["ok"], words in report["policy_error"]) == (False, True)


def test_policy_that_cannot_be_read_is_broken(write_policy):
    write_policy("").unlink()
    with pytest.raises(policy.PolicyError, match="cannot be read"):
        policy.read("work")


def test_doctor_names_the_line_that_this_host_cannot_meet(make_host, write_policy):
    write_policy((TOP / "dom0-tools/operations/policy.conf").read_text())
    assert doctor.collect(None, make_host())["ok"]
    assert ":10: it asks for khide" in doctor.collect(["kaslr"], make_host("no_vmx"))["policy_error"]
    assert ":7: it asks for integrity" in doctor.collect(["kaslr"], make_host(integrity="no_mbec"))["policy_error"]


@pytest.mark.parametrize(
    ("text", "keys", "requested", "refusal"),
    [
        ("khide = 1\nintegrity = 1", "", ["khide", "integrity"], None),
        ("khide = 1\nintegrity = 1", "khide = 0\n", [], None),
        ("khide = 1\nintegrity = 1", "integrity = 0\n", ["khide"], None),
        ("integrity = 1", "", [], None),
        ("integrity = 1", "khide = 1\n", ["khide", "integrity"], None),
        ("require = integrity", "", [], "this host requires khide"),
        ("require = integrity", "khide = 1\n", ["khide"], "this host requires integrity"),
    ],
)
def test_default_of_integrity_follows_khide(make_host, write_policy, tmp_path, text, keys, requested, refusal):
    write_policy(text)
    report = check.examine((GUEST + keys).encode(), tmp_path / "work.cfg", None, make_host())
    assert [name for name, layer in report["layers"].items() if layer["requested"]] == requested
    assert (report["ok"], [refusal in each for each in errors(report)]) == (not refusal, [True] * bool(refusal))


def test_check_takes_files_and_folders(tmp_path):
    (tmp_path / "a.cfg").write_text(GUEST)
    (tmp_path / "b.cfg").write_text(GUEST + "kalsr = 1\n")
    (tmp_path / "xl.conf").write_text("autoballoon = 0\n")
    done = images.xenveil("check", "--json", tmp_path, tmp_path / "missing.cfg", check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, [each["ok"] for each in report["configs"]]) == (1, [True, False, False])
    assert report["failed"] == [str(tmp_path / "b.cfg"), str(tmp_path / "missing.cfg")]
    assert report["configs"][0] == json.loads(images.xenveil("check", "--json", tmp_path / "a.cfg").stdout)
    (tmp_path / "b.cfg").unlink()
    assert images.xenveil("check", tmp_path).stdout.startswith(f"==> {tmp_path}/a.cfg <==\nwork (PVH)\n")
