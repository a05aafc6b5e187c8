# SPDX-License-Identifier: MIT
"""The files behind a desktop's network: clients' rules and addresses, Wi-Fi networks, and firmware."""

import json
import lzma
import random
import re
from ipaddress import IPv4Network
from pathlib import Path

import pytest

from support import TOP
from xenveil import XenveilError
from xenveil.network import addresses, rules
from xenveil.ramdisk import firmware, module_files, wifi
from xenveil.xen import routers

PATH = Path("work.rules")
CLEAN = b'out tcp dport { 25, 465 } drop\n\nin ip saddr $mail-1 comment "#1; $x" accept\n'
COMMANDS = (
    "add rule inet xenveil out_7_0 tcp dport { 25, 465 } drop\n\n"
    'add rule inet xenveil in_7_0 ip saddr <mail-1> comment "#1; $x" accept\n'
)


def translate(data):
    return rules.translate(data, PATH, "7_0", "<{}>".format)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b"\n", b' # caf\xe9 "{\n').replace(b"out ", b"\t out\t "),
        CLEAN.rstrip(),
    ],
)
def test_rules_as_people_save_them_give_the_same_commands(data):
    assert translate(data) == COMMANDS


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\ntcp dport 25 drop", ':2: write "out" or "in"'),
        (b"out", ':1: write "out" or "in"'),
        (b"out accept; flush ruleset", ":1: write one whole rule"),
        (b"out tcp dport { 25,\n80 } drop", ":1: write one whole rule"),
        (b'out comment "a\nb" drop', ":1: write one whole rule"),
        (b"out tcp \\\ndport 25 drop", ":1: write one whole rule"),
        ("out\u00a0drop".encode(), ":1: it has a character that is not ASCII"),
        (CLEAN.decode().encode("utf-16"), "save the file as UTF-8"),
        (b"#" * 70_000, "over the limit of 64 KiB"),
    ],
)
def test_faulty_rules_name_their_line(data, complaint):
    with pytest.raises(XenveilError, match=re.escape(complaint)):
        translate(data)


@pytest.mark.parametrize("seed", range(5))
def test_any_file_gives_only_rules_for_its_own_chains_or_a_complaint(seed):
    draw, accepted = random.Random(seed), 0
    words = [
        b"\nout ",
        b"\nin ",
        b"drop",
        b" ",
        b'"',
        b"#",
        b"$a",
        b";",
        b"{",
        b"}",
        b"\\",
        b"\r",
        b"\0",
        b"\x85",
        b"\f",
    ]
    for _ in range(2000):
        data = b"out " + b"".join(draw.choices(words, [4, 4, 20, 8, *[1] * 11], k=draw.randrange(12)))
        try:
            commands = translate(data)
        except XenveilError:
            continue
        accepted += 1
        assert commands.count("\n") == len(data.splitlines())
        for line in commands.split("\n"):
            assert re.fullmatch(r'|add rule inet xenveil (in|out)_7_0 ([^;"#\\]|"[^"]*")+', line)
    assert accepted > 200


def test_file_that_cannot_be_read_is_no_default(tmp_path, monkeypatch):
    monkeypatch.setattr(routers, "RULES", tmp_path)
    assert rules.commands_for("../work", "7_0", str) == ""
    (tmp_path / "..%2Fwork.rules").symlink_to("gone")
    with pytest.raises(XenveilError, match="cannot be read"):
        rules.commands_for("../work", "7_0", str)


@pytest.fixture
def book(tmp_path, monkeypatch):
    monkeypatch.setattr(addresses, "PATH", tmp_path / "state/addresses.json")
    monkeypatch.setattr(addresses, "SUBNETS", range(1, 9))
    return addresses.PATH


@pytest.mark.parametrize("seed", range(5))
def test_running_guests_keep_subnets_of_their_own(book, seed):
    draw, running = random.Random(seed), {}
    for _ in range(100):
        name = f"guest{draw.randrange(20)}"
        if len(running) == 7:
            del running[draw.choice(sorted(running))]
        address = addresses.Addresses({*running, name}).of(name)
        assert running.setdefault(name, address) == address
        subnets = {IPv4Network((each, 30), strict=False) for each in running.values()}
        assert len(subnets) == len(running) and IPv4Network("10.203.0.0/30") not in subnets
        assert [addresses.gateway_of(address), address] == list(IPv4Network((address, 30), strict=False).hosts())


def test_stored_addresses_are_read_or_refused(book):
    book.parent.mkdir()
    book.write_text('{"version": 1, "subnets": [["work", 0, 2]]}')
    assert str(addresses.Addresses(()).of("work")) == "10.203.0.10"
    for stored, complaint in (
        ({"version": 2}, "newer format"),
        ({"version": 1, "subnets": [["a", 0, 1], ["b", 0, 1]]}, "corrupt"),
        ({"version": 1, "subnets": [["a", 0, 0]]}, "corrupt"),
        ([], "corrupt"),
    ):
        book.write_text(json.dumps(stored))
        with pytest.raises(XenveilError, match=complaint):
            addresses.Addresses(())


def test_fixed_rules_know_the_same_range():
    assert f"clients = {addresses.RANGE}\n" in (TOP / "dom0-tools/xenveil/ramdisk/image/router.nft").read_text()


def networks(tmp_path, data, mode=0o600):
    (path := tmp_path / "wifi.conf").write_bytes(data)
    path.chmod(mode)
    return wifi.config_from(path).removeprefix(wifi.SETTINGS)


def test_only_a_network_with_a_passphrase_gets_wpa3(tmp_path):
    given = b'\xef\xbb\xbfnetwork = {\r\n  ssid = "a = b"\r\n  %s\r\n}'
    for secret, added in (
        (b'psk="open sesame"', wifi.WPA2_OR_WPA3 + b"\n"),
        (b'sae_password="short"', b"key_mgmt=SAE\n"),
        (b"psk=" + b"0" * 64, b""),
        (b"key_mgmt=NONE", b""),
    ):
        assert networks(tmp_path, given % secret) == b'network={\n%sssid="a = b"\n%s\n}\n' % (added, secret)


@pytest.mark.parametrize(
    ("data", "mode", "complaint"),
    [
        (b'network={\npsk="open sesame"\n}', 0o640, "chmod 600"),
        (b'network={\npsk="sesame"\n}', 0o600, "8 to 63 characters"),
        ('network={\npsk="open sesame"\n}'.encode("utf-16"), 0o600, "in UTF-8"),
    ],
)
def test_faulty_networks_are_refused_without_showing_a_secret(tmp_path, data, mode, complaint):
    with pytest.raises(XenveilError, match=complaint) as refusal:
        networks(tmp_path, data, mode)
    assert "sesame" not in str(refusal.value)


def test_firmware_is_found_as_linux_would_find_it(tmp_path, monkeypatch):
    monkeypatch.setattr(firmware, "FOLDER", tmp_path)
    names = "a.bin updates/a.bin x/b.1.txt x/b.2.txt.xz iwlwifi-so.pnvm".split()
    for name in *names, *(f"iwlwifi-so-{rest}.ucode" for rest in ("9", "72", "90", "gf-80")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(lzma.compress(name.encode()) if name.endswith(".xz") else name.encode())

    def found(name):
        return {each: module_files.read(path).decode() for each, path in firmware.files_for(name)}

    assert found("a.bin") == {"a.bin": "updates/a.bin"}
    assert found("x/b.*.txt") == {"x/b.1.txt": "x/b.1.txt", "x/b.2.txt": "x/b.2.txt.xz"}
    assert list(found("iwlwifi-so-89.ucode")) == ["iwlwifi-so-72.ucode", "iwlwifi-so.pnvm"]
    assert found("absent") == found("x/../a.bin") == found("iwlwifi-so-8.ucode") == {}
