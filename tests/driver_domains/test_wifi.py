# SPDX-License-Identifier: MIT
"""A client behind a firewall and a network domain whose uplink is a WPA network, all on the full kernel.

Both radios of mac80211_hwsim are in the network domain. The test makes one of them an access point, and bridges that
to the passed-through card, which it takes away from the domain's own use. So the only way out is through the air.
"""

import json

import pytest

from support import release_of, routed
from support.routed import PERIOD_MS, Shell, fetches
from support.subjects import full_kernel
from xenveil_lab import Guest, NetworkCard

pytestmark = [pytest.mark.xen, pytest.mark.long]

PASSPHRASE = "open sesame"
NETWORKS = f'\ufeff# At home\r\nnetwork = {{\r\n\tssid = "home"\r\n\tpsk="{PASSPHRASE}"\r\n}}\r\n'
TAKE_AWAY = """
wpa_cli -i wlan1 terminate; sleep 1
ip link set eth0 down; ip address flush eth0; ip link set eth0 name wire
ip link set wlan1 down; ip link set wlan1 name air
brctl addbr lan; brctl addif lan wire; ip link set wire up; ip link set lan up
"""
# wpa_supplicant starts by making the radio a station, which Linux refuses for a port of a bridge.
ACCESS_POINT = """
wpa_cli -i air terminate || true
while grep -qs 'ap[.]conf' /proc/[0-9]*/cmdline; do sleep 1; done
brctl delif lan air || true
printf '%s\\n' ctrl_interface=/run/wpa_supplicant network={{ 'ssid="home"' mode=2 frequency=2412 proto=RSN \
    pairwise=CCMP {} 'psk="{}"' }} >/tmp/ap.conf
wpa_supplicant -B -i air -b lan -c /tmp/ap.conf
until wpa_cli -i air status | grep -q =COMPLETED; do sleep 1; done; brctl addif lan air || true
"""


@pytest.fixture(scope="module")
def system(boot_host, tmp_path_factory):
    kernel, initrd = full_kernel(), routed.client_initrd(tmp_path_factory.mktemp("client"))
    release = release_of(kernel)
    files = {
        f"/lab/{initrd.name}": initrd,
        "/lab/full": kernel / "vmlinuz",
        f"/usr/lib/modules/{release}": kernel / "lib/modules" / release,
    }
    # The image has no driver for the second card unless the command finds that by itself.
    with boot_host("amd", devices=[NetworkCard(), NetworkCard("rtl8139")], files=files) as host:
        routed.serve_outside(host, "eth0")
        host.put("wifi.conf", NETWORKS.encode())
        make = f"xenveil driver-domain -o all --kernel full --period {PERIOD_MS}"
        host.run(f"chmod 600 wifi.conf; {make} firewall", 1200)
        host.run(
            f"{make} net --wifi wifi.conf --pci {host.machine.pci[1]} --driver mac80211_hwsim --driver bridge", 1200
        )
        app = routed.client(host, "app")
        host.run("xenveil start --timeout 900 all", 2400)
        routed.go_online(app)
        routed.wait_until_it_fetches(app)
        net = Shell(host, "net")
        net.run(TAKE_AWAY)
        yield net, app


def test_wrong_passphrase_gives_no_network(system):
    net, app = system
    net.run(ACCESS_POINT.format("key_mgmt=WPA-PSK", "something else"))
    net.run("until wpa_cli -i wlan0 list_networks | grep -q TEMP-DISABLED; do sleep 1; done")
    assert not fetches(app)
    net.run("wpa_cli -i wlan0 enable_network 0")


@pytest.mark.parametrize(
    ("settings", "agreed"), [("key_mgmt=WPA-PSK", "WPA2-PSK"), ("key_mgmt=SAE ieee80211w=2", "SAE")]
)
def test_client_fetches_through_the_air(system, settings, agreed):
    net, app = system
    net.run(ACCESS_POINT.format(settings, PASSPHRASE))
    net.run(f"until wpa_cli -i wlan0 status | grep -qx key_mgmt={agreed}; do sleep 1; done")
    routed.wait_until_it_fetches(app)
    received = "cat /sys/class/net/wlan0/statistics/rx_bytes"
    before = int(net.run(received))
    assert fetches(app, "server.example", 120)
    assert int(net.run(received)) - before > len(routed.DATA)
    assert json.loads(net.host.run("xenveil firewall list --json"))["uplinks"]["net"].startswith("wlan0 ")

    modules = Guest(net.host, "net").layers()["adelie"]["modules"]
    assert all(modules[name]["moves"] for name in ("mac80211", "cfg80211", "mac80211_hwsim", "8139cp"))


def test_firewall_filters_as_on_a_cable(system):
    net, app = system
    net.host.run("echo 'out tcp dport 81 reject' >/etc/xenveil/firewall/app.rules; xenveil firewall reload")
    assert (fetches(app, f"{routed.SERVER}:81"), fetches(app, seconds=120)) == (False, True)
    net.host.run("rm /etc/xenveil/firewall/app.rules; xenveil firewall reload")
    assert fetches(app, f"{routed.SERVER}:81", 120)


def test_passphrase_is_only_in_files_for_root(system):
    net, _ = system
    found = net.host.run(f"xenstore-ls -f >keys; grep -rl '{PASSPHRASE}' all keys /var /etc | xargs stat -c '%n %a'")
    assert (found, net.run("stat -c %a /etc/wifi.conf")) == ("all/net.initrd 600\n", "600")
