# SPDX-License-Identifier: MIT
"""An application guest behind two driver domains, with every layer in all three."""

import json
import re

import pytest

from support.desktop import DOMAINS, FETCH, SERVER, SET_UP_DOM0, Desktop
from support.probing import assert_healthy, audit
from xenveil import LAYERS
from xenveil_lab import Guest

pytestmark = pytest.mark.xen


@pytest.fixture(scope="module")
def period_ms(long):
    return 5 if long else 20


@pytest.fixture(scope="module")
def desktop(tmp_path_factory, period_ms):
    return Desktop(tmp_path_factory.mktemp("desktop"), period_ms=period_ms)


@pytest.fixture(scope="module")
def client(boot_host, desktop):
    """Boots the hypervisor that the packages ship, whereas the other tests of KHide use the one with assertions."""
    with boot_host("intel", kernels=(), files=desktop.files, hypervisor=None, shared=False) as host:
        host.run(SET_UP_DOM0)
        yield desktop.client(host)


@pytest.fixture
def app(desktop, client):
    """Starts the three domains, unless they still run from an earlier test."""
    if not running(client.host):
        # The client must start last, although its name sorts first.
        assert re.findall(r"Started (\w+)", desktop.start(client))[2:] == ["app"]
        assert client.run(FETCH.format("file")) == desktop.checksum
    return client


def status(host):
    return {domain["name"]: domain for domain in json.loads(host.run("xenveil status --json"))["domains"]}


def moves(report):
    return {
        (name, driver): module["moves"]
        for name, domain in report.items()
        for driver, module in domain["layers"]["adelie"]["modules"].items()
    }


def test_file_comes_through_one_and_goes_through_the_other(desktop, app, period_ms):
    before = moves(status(app.host))
    assert app.run(FETCH.format("again") + "; sleep 5") == desktop.checksum
    after = status(app.host)
    assert {("net", "xen_netback"), ("net", "bridge"), ("storage", "xen_blkback"), ("app", "ext4")} <= before.keys()
    assert all(moves(after)[driver] > count for driver, count in before.items())
    for name in DOMAINS:
        layers = after[name]["layers"]
        assert [layer for layer in LAYERS if not (layers[layer]["requested"] and layers[layer]["active"])] == ["flare"]
        assert layers["adelie"]["period_ms"] == period_ms
    assert_healthy(app)


def test_status_shows_each_backend(app):
    report = status(app.host)
    served = {
        name: [(each["name"], each["backend"]["name"], each["state"], each["error"]) for each in domain["devices"]]
        for name, domain in report.items()
    }
    assert served == {
        "app": [("vif0", "net", "connected", None), ("xvda", "storage", "connected", None)],
        "net": [("vif0", "Domain-0", "connected", None)],
        "storage": [("xvda", "Domain-0", "connected", None)],
    }
    assert [report[name]["backends"] for name in DOMAINS] == ["ready", "ready", None]


def test_audit_passes(app, long):
    for name in DOMAINS if long else ["net"]:
        report = audit(Guest(app.host, name))
        assert [name for name, layer in report["layers"].items() if layer["result"] != "pass"] == ["diversity", "flare"]


def devices(guest):
    (domain,) = json.loads(guest.host.run(f"xenveil status --json {guest.name}"))["domains"]
    return {device["name"]: device for device in domain["devices"]}


def running(host):
    return set(host.run("xl list | tail -n +3 | cut -d ' ' -f 1").split())


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"vif": ["backend=net,bridge=absent"], "disk": []}, "there is no bridge 'absent'"),
        ({"vif": [], "disk": ["backend=storage,vdev=xvda,target=/dev/absent"]}, "there is no /dev/absent"),
        ({"vif": [], "disk": ["backend=storage,vdev=xvda,access=ro,target=xvda"]}, "only readers may share it"),
        ({"vif": ["backend=net,vifname=eth0"], "disk": []}, "check its vifname"),
        ({"vif": ["backend=absent"]}, "the driver domain absent is not running"),
        ({"vif": ["backend=other"]}, "the backends of other go round in a circle"),
        ({"vif": ["bakend=net"]}, 'write "backend=VALUE"'),
        ({"khdie": 1}, 'did you mean "khide"'),
    ],
)
def test_client_that_would_stall_is_refused(desktop, app, settings, complaint):
    desktop.client(app.host, "other", **settings)
    result = app.host.attempt(f"mv {desktop.folder}/other.cfg /lab; xenveil start /lab/other.cfg")
    assert (result.status, complaint in result.output) == (1, True), result.output
    assert running(app.host) == {"net", "storage", "app"}


def test_guest_that_refuses_to_boot_is_not_called_started(desktop, app):
    desktop.client(app.host, "other", vif=[], disk=[], khide_memory=1)
    result = app.host.attempt(f"mv {desktop.folder}/other.cfg /lab; xenveil start /lab/other.cfg")
    assert (result.status, "Started" in result.output) == (1, False)
    assert "it has powered off: Kernel panic - not syncing: KHide: the kernel's code exceeds" in result.output
    app.host.run("while [ $(xl list | wc -l) -gt 5 ]; do sleep 1; done")


def test_backends_words_stay_text(app):
    backend = app.host.run(f"xenstore-read /libxl/{app.domid}/device/vif/0/backend").strip()
    app.host.run(f"xenstore-write {backend}/hotplug-error \"$(printf 'a\\033[2J\\nkhide on')\"")
    assert "ERROR: the backend's script failed: a\\x1b[2J khide on\n" in app.host.run("xenveil status app")
    app.host.run(f"xenstore-rm {backend}/hotplug-error")


@pytest.mark.long
def test_success_of_xens_own_script_without_a_device_is_an_error(app):
    key = app.host.run(f"xenstore-read /libxl/{app.domid}/device/vbd/51712/backend").strip() + "/physical-device"
    hidden = f"was=$(xenstore-read {key}); xenstore-rm {key}; xenveil status app; xenstore-write {key} $was"
    assert "ERROR: the backend has no /dev/xvda" in app.host.run(hidden)


@pytest.mark.long
def test_driver_domain_is_not_stopped_under_its_client(desktop, app):
    result = app.host.attempt(f"xenveil stop {desktop.folder}/net.cfg")
    assert (result.status, "app still uses it" in result.output) == (1, True)
    assert "net" in running(app.host)


@pytest.mark.long
def test_client_that_does_not_power_off_is_destroyed_only_by_force(desktop, app):
    deaf = desktop.client(app.host, "deaf", disk=[])
    app.host.run(f"mv {desktop.folder}/deaf.cfg /lab")
    assert deaf.create("-p").status == 0
    result = app.host.attempt("xenveil stop --timeout 1 deaf.cfg")
    assert (result.status, "or add --force" in result.output, "deaf" in running(app.host)) == (1, True, True)
    assert "Destroyed deaf." in app.host.run("xenveil stop --timeout 1 --force deaf.cfg")
    assert "deaf" not in running(app.host)


def test_idle_client_goes_on_after_the_loss_of_a_driver_domain(desktop, app, long):
    """The card comes back with its driver domain. For a disk, the client has to be saved and restored as well."""
    app.host.run("xl destroy net; xl destroy storage" if long else "xl destroy net")
    assert [device["state"] for device in devices(app).values()] == ["gone", "gone" if long else "connected"]
    result = app.host.attempt(desktop.command("start"), 1200)
    assert "Reconnected vif0 of app to net." in result.output
    assert (result.status, "but xvda has failed: its backend's domain is gone" in result.output) == (long, long)
    assert app.run(f"timeout 60 wget -q -O - http://{SERVER}/file | md5sum") == desktop.checksum

    # After 'xl restore -e' the guest has no xl process to monitor it, and 'xenveil stop' must cope with that.
    app.host.run("xl save app /lab/app.saved; xl restore -e /lab/app.saved; rm /lab/app.saved")
    app.find()
    assert app.run(FETCH.format("later")) == app.run("md5sum </mnt/file") == desktop.checksum
    assert [device["state"] for device in devices(app).values()] == ["connected", "connected"]
    assert_healthy(app)


@pytest.mark.long
def test_client_that_hangs_on_its_disk_is_restarted(desktop, app):
    app.run("(while :; do dd if=/dev/zero of=/mnt/busy bs=64k count=4 conv=fsync; done) >/dev/null 2>&1 &")
    app.host.run("xl destroy storage; xl destroy app")
    desktop.start(app)
    assert app.run("md5sum </mnt/file") == app.run(FETCH.format("last")) == desktop.checksum


def test_stop_goes_from_the_client_down(desktop, app):
    assert re.findall(r"Stopped (\w+)", app.host.run(desktop.command("stop")))[0] == "app"
    assert running(app.host) == set()
    assert_healthy(app.host)
    app.host.run("mount -o loop /lab/disk.img /mnt")
    assert app.host.run("md5sum </mnt/file; umount /mnt").strip() == desktop.checksum
