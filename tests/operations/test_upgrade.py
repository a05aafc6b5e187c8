# SPDX-License-Identifier: MIT
"""The full kernel is installed under guests and a driver domain that run the small one."""

import json
import subprocess

import pytest

from support import BUILD, TOP, release_of
from support.desktop import CLIENT, SERVER, SET_UP_DOM0
from support.probing import make_agent_root
from support.subjects import full_kernel
from xenveil.xen.releases import KERNELS, NEWEST
from xenveil_lab import Guest

pytestmark = [pytest.mark.xen, pytest.mark.long]

# QEMU has to translate a module's code again after every move.
PERIOD = 1000
GUESTS = ("alone", "client", "stored")
CONFIG = "name = '{0}'\nmemory = 256\nbootloader = 'pygrub'\ndisk = ['/lab/{0}.img,raw,xvda,rw']\n"


def packaged(kernel, folder):
    """The files that the packages of this build put into dom0."""
    subprocess.run([TOP / "scripts/build-boot-files", kernel, folder], check=True)
    release = release_of(kernel)
    return {
        f"{KERNELS}/{release}": folder,
        f"{KERNELS}/vmlinuz-{release}": kernel / "vmlinuz",
        f"/usr/lib/modules/{release}": kernel / "lib/modules" / release,
    }


@pytest.fixture(scope="module")
def host(boot_host, tmp_path_factory):
    files = {"/lab/root.img": make_agent_root(tmp_path_factory.mktemp("root"))}
    for kernel in BUILD / "guest", full_kernel():
        files |= packaged(kernel, tmp_path_factory.mktemp("boot"))
    with boot_host("amd", files=files, memory=3072, shared=False) as running:
        running.run(f"mkdir www; {SET_UP_DOM0}\nln -sfn {release_of()} {NEWEST}")
        running.run(
            f"xenveil driver-domain net -o all --vif bridge=xenbr0 --without khide" f" --period {PERIOD} --driver veth"
        )
        for name in GUESTS:
            running.put(
                f"all/{name}.cfg", (CONFIG.format(name) + "vif = ['backend=net']\n" * (name == "client")).encode()
            )
            running.run(f"cp root.img {name}.img")
        protect = f"xenveil protect --in-place --root /dev/xvda --append 'quiet adelie.period_ms={PERIOD}'"
        running.run(f"{protect} {' '.join(f'all/{name}.cfg' for name in GUESTS)}", 1800)
        # While other guests boot on the emulator's one CPU, Xen's hotplug script can miss libxl's deadline.
        for name in "net", *GUESTS:
            running.run(f"xenveil start all/{name}.cfg", 1800)
        yield running


def kernels(host):
    return {each["name"]: each["kernel"] for each in json.loads(host.run("xenveil status --json"))["domains"]}


def found(host, name):
    guest = Guest(host, name)
    assert guest.find()
    return guest


def test_guests_are_brought_over_and_an_old_oops_can_still_be_read(host):
    old, new = release_of(), release_of(full_kernel())
    assert kernels(host) == {name: {"release": old, "outdated": False} for name in ("net", *GUESTS)}
    found(host, "alone").run("echo l >/proc/sysrq-trigger")
    host.put("old.log", found(host, "alone").run("dmesg | sed -n '/sysrq: Show backtrace/,$p'").encode())
    host.run("xl sysrq net 9; xl sysrq net l; xl save stored stored.saved")

    host.run(f"ln -sfn {new} {NEWEST}; xl restore stored.saved")
    assert found(host, "stored").run("modprobe veth; uname -r") == old
    assert kernels(host) == {name: {"release": old, "outdated": True} for name in ("net", *GUESTS)}
    assert [line.count("(OUTDATED)") for line in host.run("xenveil status").splitlines()[:6]] == [0, 1, 1, 1, 1, 0]
    assert "Would restart net, client." in host.run("xenveil restart --outdated --dry-run").splitlines()

    # The first failure ends the run, and what was not reached runs on.
    host.run(f"mv /usr/lib/modules/{new} /lab/modules")
    failed = host.attempt("xenveil restart --outdated", 1800)
    host.run(f"mv /lab/modules /usr/lib/modules/{new}")
    assert (failed.status, kernels(host)["net"]["release"], kernels(host)["client"]["release"]) == (1, old, old)

    lines = host.run("xenveil restart --outdated", 1800).splitlines()
    steps = ["Remade the image of net.", "Stopped client.", "Stopped net.", "Started net.", "Started client."]
    assert [line for line in lines if line in steps] == steps
    assert kernels(host) == {name: {"release": new, "outdated": False} for name in ("net", *GUESTS)}
    assert [found(host, name).run("modprobe veth; uname -r") for name in GUESTS] == [new] * 3
    ping = f"modprobe xen-netfront; ip address add {CLIENT}/24 dev eth0; ip link set eth0 up; ping -c 1 -w 30 {SERVER}"
    assert "1 packets received" in found(host, "client").run(ping)
    assert host.run("grep -ac modules/always/.*-veth.ko all/net.initrd; ls /var/lib/xenveil").split() == [
        "1",
        "layouts",
    ]

    for name, log in ("alone", "old.log"), ("net", "/var/log/xen/console/guest-net.log"):
        places = json.loads(host.run(f"xenveil symbolize --json {name} {log} 2>/dev/null", 1800))["places"]
        assert -1 in {place["boot"] for place in places if place["function"] == "__handle_sysrq"}

    audited = json.loads(host.run("xenveil audit --all --json", 1800))
    assert (audited["ok"], len(audited["domains"])) == (True, 4)
    assert host.attempt("xenveil audit --all --expect khide", 1800).status == 1
