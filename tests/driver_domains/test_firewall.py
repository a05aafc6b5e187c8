# SPDX-License-Identifier: MIT
"""Two clients behind a firewall, and a network domain that has a card through the IOMMU."""

import json
import re
from ipaddress import IPv4Address

import pytest

from support import routed
from support.probing import assert_healthy
from support.routed import PERIOD_MS, SERVER, Shell, fetches
from xenveil_lab import Guest, NetworkCard

pytestmark = pytest.mark.xen

RULES = "/etc/xenveil/firewall"


def echo_requests(host):
    names, counts = map(str.split, host.run("grep ^Icmp: /proc/net/snmp").splitlines())
    return int(counts[names.index("InEchos")])


@pytest.fixture(scope="module")
def lan(boot_host, tmp_path_factory, long):
    """The host, whose dom0 keeps one of two cards. Its driver has the other too, until the network domain seizes it."""
    kernels = ("xenveil", "debian-6.1") if long else ("xenveil",)
    initrds = (routed.client_initrd(tmp_path_factory.mktemp("client"), kernel) for kernel in kernels)
    files = {f"/lab/{path.name}": path for path in initrds}
    with boot_host("amd", devices=[NetworkCard(), NetworkCard()], files=files, kernels=kernels) as host:
        routed.serve_outside(host, "eth0")
        for options in f"net --dhcp --pci {host.machine.pci[1]}", "firewall":
            said = host.run(f"xenveil driver-domain {options} -o all --period {PERIOD_MS}")
            assert "leaving out khide" in said
        yield host
        assert "Traceback" not in host.run("cat services.log")


@pytest.fixture(scope="module")
def online(lan):
    clients = [routed.client(lan, name) for name in ("one", "two")]
    lan.run("xenveil start all", 1200)
    for guest in clients:
        guest.address = routed.go_online(guest)
        routed.wait_until_it_fetches(guest)
        guest.run(f"mkdir /www; wget -q -P /www http://{SERVER}/file; httpd -h /www")
    return clients


@pytest.fixture
def clients(lan, online):
    yield online
    lan.run(f"if rm {RULES}/* 2>/dev/null; then xenveil firewall reload; fi")


def set_rules(guest, text):
    guest.host.put(f"{RULES}/{guest.name}.rules", text.encode())
    return guest.host.attempt("xenveil firewall reload")


def test_client_reaches_out_by_name_through_moving_drivers(lan, clients):
    one, two = clients
    assert fetches(one, "server.example", 60)
    report = json.loads(lan.run("xenveil firewall list --json"))
    assert [(each["guest"], each["router"], each["address"]) for each in report["cards"][1:]] == [
        ("one", "firewall", one.address),
        ("two", "firewall", two.address),
    ]
    assert report["uplinks"]["net"].startswith("eth0 192.0.2.1")
    assert Guest(lan, "net").layers()["adelie"]["modules"]["e1000e"]["moves"]
    assert Guest(lan, "firewall").layers()["adelie"]["modules"]["nf_tables"]["moves"]
    assert lan.run("xl pci-list net").split()[-1] == f"0000:{lan.machine.pci[1]}"
    assert "I/O virtualisation enabled" in lan.console()


def test_denied_port_is_blocked_until_the_rule_is_lifted(clients):
    one, two = clients
    assert set_rules(one, "\ufeff# No mail either\r\n\r\n  out\ttcp dport { 81, smtp } drop  # why\r\n").status == 0
    assert (fetches(one, f"{SERVER}:81"), fetches(one, seconds=60), fetches(two, f"{SERVER}:81", 60)) == (
        False,
        True,
        True,
    )
    assert set_rules(one, "").status == 0
    assert fetches(one, f"{SERVER}:81", 60)


def test_neighbour_is_blocked_until_a_rule_lets_it_in(clients):
    one, two = clients
    assert not fetches(one, two.address)
    assert set_rules(two, "in ip saddr $one tcp dport 80 accept\n").status == 0
    assert (fetches(one, two.address, 60), fetches(two, one.address)) == (True, False)


def test_forged_source_is_blocked_until_that_rule_is_lifted(lan, clients):
    one, two = clients

    def arrives():
        before = echo_requests(lan)
        one.attempt(f"ping -I {two.address} -c 3 -W 1 {SERVER}")
        return echo_requests(lan) != before

    one.run(f"ip address add {two.address}/32 dev eth0")
    assert not arrives()
    Shell(lan, "firewall").run(
        f"for at in source out; do nft insert rule inet xenveil ${{at}}_{one.domid}_0 accept; done"
    )
    assert arrives()

    # Any change of the client's rules puts the check back.
    assert set_rules(one, "out accept").status == 0
    assert not arrives()
    one.run(f"ip address del {two.address}/32 dev eth0")


def test_arp_tells_a_client_nothing_of_its_neighbours(lan, clients):
    one, _ = clients
    gateway, neighbours_gateway = (str(IPv4Address(each.address) - 1) for each in clients)

    def is_answered(sender, wanted):
        one.run(f"ip address add {sender}/32 dev eth0")
        result = one.attempt(f"arping -c 2 -w 3 -I eth0 -s {sender} {wanted}")
        one.run(f"ip address del {sender}/32 dev eth0")
        return not result.status

    questions = (neighbours_gateway, gateway), ("10.203.9.9", gateway), ("10.203.9.9", neighbours_gateway)
    assert [is_answered(*each) for each in questions] == [False, False, False]
    firewall = Shell(lan, "firewall")
    firewall.run(f"cd /proc/sys/net/ipv4/conf; echo 0 >all/arp_ignore; echo 0 >vif{one.domid}.0/arp_ignore")
    assert [is_answered(*each) for each in questions] == [False, True, True]


@pytest.mark.parametrize(
    ("line", "complaint"), [("out tcp dprot 25 drop", "syntax error"), ("tcp dport 25 drop", 'write "out" or "in"')]
)
def test_rules_that_do_not_load_let_nothing_through(lan, clients, line, complaint):
    one, two = clients
    result = set_rules(one, f"out udp dport 9 drop\n{line}\n")
    assert (result.status, f"{RULES}/one.rules:2: {complaint}" in result.output) == (1, True), result.output
    assert (fetches(one), fetches(two, seconds=60)) == (False, True)


def test_outside_reaches_no_client_until_rules_let_it_in(lan, clients):
    """The firewall stands for a client here, as the network domain has the same rules and dom0 is its neighbour."""
    report = json.loads(lan.run("xenveil firewall list --json"))
    address, uplink = (report["uplinks"][name].split()[1] for name in ("firewall", "net"))
    lan.run(f"ip route replace 10.203.0.0/16 via {uplink}")
    counted = "nft list chain inet xenveil count"
    firewall = Shell(lan, "firewall")
    firewall.run(
        "nft 'add chain inet xenveil count { type filter hook prerouting priority -400; };"
        " add rule inet xenveil count icmp type echo-request iifname eth0 counter'"
    )
    lan.attempt(f"ping -c 2 -W 1 {address}")
    assert "packets 0 " in firewall.run(counted)
    assert set_rules(firewall, "in icmp type echo-request accept").status == 0
    lan.attempt(f"ping -c 2 -W 1 {address}")
    assert "packets 2 " in firewall.run(counted)


@pytest.mark.parametrize("victim", [pytest.param("net", marks=pytest.mark.long), "firewall"])
def test_clients_come_back_by_themselves_and_nothing_passes_unfiltered(lan, clients, victim):
    one, two = clients
    assert set_rules(two, "out icmp type echo-request drop").status == 0
    two.run(f"ping -i 0.5 {SERVER} >/pings 2>&1 & echo $! >/pinger")
    lan.run(f"xl destroy {victim}; xl create -q all/{victim}.cfg", 1200)
    for guest in clients:
        routed.wait_until_it_fetches(guest)
    assert fetches(one, "server.example", 60)
    assert "bytes from" not in two.run("kill -INT $(cat /pinger); sleep 1; cat /pings")
    assert re.search(f"Reconnected vif0 of \\w+ to {victim}", lan.run("cat services.log"))
    assert lan.run(f"xenstore-read /local/domain/{one.domid}/device/vif/0/trusted") == "0\n"
    assert_healthy(one)


@pytest.mark.long
def test_guest_on_debians_kernel_gets_a_new_card_after_a_crash_of_the_firewall(lan, clients):
    guest = routed.client(lan, "debian", image="debian-6.1")
    lan.run("xenveil start all/debian.cfg; rm all/debian.cfg")
    address = routed.go_online(guest)
    card = guest.run("cat /sys/class/net/eth0/ifindex")
    lan.run("xl sysrq firewall c")
    guest.run(f"until [ $(cat /sys/class/net/eth0/ifindex || echo 0) -gt {card} ]; do sleep 1; done 2>/dev/null")
    assert address in guest.run(f"{routed.DHCP_CLIENT} ip -4 address")
    routed.wait_until_it_fetches(guest)
    guest.destroy()


@pytest.mark.long
def test_host_that_stops_leaves_xendomains_nothing_to_save(lan, clients):
    lan.run("mkdir empty")
    stopped = re.findall(r"Stopped (\w+)", lan.run("xenveil stop --force --driver-domains empty", 1200))
    assert (sorted(stopped[:2]), stopped[2:]) == (["one", "two"], ["firewall", "net"])
