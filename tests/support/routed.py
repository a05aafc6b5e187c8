# SPDX-License-Identifier: MIT
"""Clients behind a firewall and a network domain. dom0 stands for the outside world, with DHCP, DNS and HTTP."""

import base64
import hashlib
import os
import secrets
from pathlib import Path

from xenveil_lab import Guest, Host, Kernel, Result, make_initrd
from xenveil_lab.common import COMMAND_TIMEOUT

SERVER = "192.0.2.1"
DATA = os.urandom(256 << 10)
CHECKSUM = f"{hashlib.md5(DATA).hexdigest()}  -"
# Modules move only once a second, because QEMU translates their code again after every move.
PERIOD_MS = 1000

DHCP_SERVER = f"""start 192.0.2.100
end 192.0.2.199
lease_file /dev/null
option subnet 255.255.255.0
option router {SERVER}
option dns {SERVER}
"""
# It answers each question for an IPv4 address with its own, and every other with nothing.
DNS_SERVER = f"""import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("{SERVER}", 53))
while True:
    question, client = server.recvfrom(512)
    is_a = question.endswith(b"\\0\\1\\0\\1")
    answer = bytes.fromhex("c00c00010001000000000004") + socket.inet_aton("{SERVER}")
    server.sendto(question[:2] + bytes([0x81, 0x80, 0, 1, 0, is_a, 0, 0, 0, 0]) + question[12:] + answer * is_a, client)
"""
DHCP_CLIENT = """
printf '%s\\n' '#!/bin/sh' '[ $1 = bound ] || exit 0' 'ip address add $ip/$mask dev $interface' \
    'ip route add default via $router' 'echo nameserver ${dns%% *} >/etc/resolv.conf' >/bound
chmod +x /bound; ip link set eth0 up; udhcpc -s /bound -nq -t 40 -T 1 >/dev/null 2>&1
"""


def detached(command: str) -> str:
    return f"setsid {command} >>/lab/services.log 2>&1 </dev/null &\n"


def serve_outside(host: Host, card: str) -> None:
    host.run("mkdir -p www /etc/xenveil/firewall")
    host.put("www/file", DATA)
    host.put("dhcp.conf", f"interface {card}\n{DHCP_SERVER}".encode())
    host.put("dns.py", DNS_SERVER.encode())
    host.run(
        f"ip address add {SERVER}/24 dev {card}; ip link set {card} up; httpd -h www; httpd -h www -p 81\n"
        + "".join(map(detached, ("udhcpd -f -a 10 dhcp.conf", "python3 dns.py", "xenveil connect")))
    )


def client_initrd(folder: Path, kernel: str = "xenveil") -> Path:
    return make_initrd(folder / f"{kernel}-client.cpio", Kernel(kernel).drivers("xen-netfront"))


def client(host: Host, name: str, backend: str = "firewall", image: str = "xenveil") -> Guest:
    """Writes the guest's config into the folder all/."""
    ramdisk, vif = f"/lab/{image}-client.cpio", [f"backend={backend},untrusted"]
    guest = Guest(host, name, image, f"adelie.period_ms={PERIOD_MS}", ramdisk=ramdisk, vif=vif)
    host.put(f"all/{name}.cfg", guest.config().encode())
    return guest


def go_online(guest: Guest) -> str:
    """Returns the address that the guest has got."""
    guest.find()
    guest.wait_until_ready()
    return guest.run(f"{DHCP_CLIENT} ip -4 -o address show eth0").split()[3].partition("/")[0]


def fetches(guest: Guest, place: str = SERVER, seconds: int = 4) -> bool:
    return guest.run(f"timeout {seconds} wget -q -O - http://{place}/file 2>/dev/null | md5sum") == CHECKSUM


def wait_until_it_fetches(guest: Guest) -> None:
    guest.run(f"until timeout 10 wget -q --spider http://{SERVER}/file 2>/dev/null; do sleep 0.2; done")
    assert fetches(guest, seconds=60)


class Shell(Guest):
    """A running driver domain, which takes commands in the root shell on its console."""

    def __init__(self, host: Host, name: str):
        super().__init__(host, name)
        assert self.find()
        # The first line that is typed starts the shell.
        if not host.attempt(f"mkdir /run/shell-{self.domid}").status:
            self._ask("built-in shell", " ", COMMAND_TIMEOUT)

    def attempt(self, script: str, timeout: float = COMMAND_TIMEOUT) -> Result:
        token, encoded = secrets.token_hex(4), base64.b64encode(script.encode()).decode()
        # The quotes keep the console's echo of this line from passing for the answer.
        line = f"echo {encoded} | base64 -d | sh >/tmp/out 2>&1; echo @'{token}' $? $(base64 -w0 /tmp/out)"
        _, status, *output = self._ask(f"@{token}", line, timeout).split()
        return Result(int(status), base64.b64decode("".join(output)).decode(errors="replace"))
