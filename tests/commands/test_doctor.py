# SPDX-License-Identifier: MIT
"""xenveil doctor names what keeps a host from running a layer, and the remedy."""

import json
import shutil

import pytest

from support import BUILD, TOP, images
from xenveil import LAYERS, XenveilError
from xenveil.commands import doctor

SERIES = (TOP / "xen-patches/upstream").read_text().strip()
FEATURES = "sys/hypervisor/properties/features"
NO_XEN = {FEATURES: "", "sys/hypervisor/type": ""}
AMD = {"proc/cpuinfo": "vendor_id\t: AuthenticAMD"}
INSTALLED = {"boot/xenveil/xen.gz": ""}
ENTRY = "menuentry 'Debian, with xenveil' $menuentry_id_option 'xenveil' {"
ON_KHIDE = ["khide", "integrity"]
BY_TOOLSTACK = ["kaslr", "fgkaslr", *ON_KHIDE]
MAPPED = "7f00-7f01 r--p 00000000 fe:01 12     /usr/lib/{}/libxenlight.so.{}{}"


def test_ready_host_passes(make_host):
    report = doctor.collect(None, make_host())
    assert (report["ok"], report["xen"], report["warnings"]) == (True, SERIES, [])
    assert [name for name, layer in report["layers"].items() if layer["ready"]] == list(LAYERS)


@pytest.mark.parametrize(
    ("host", "failed", "reason"),
    [
        ({"khide": "no_altp2m"}, ON_KHIDE, "add altp2m=1"),
        ({"khide": "no_hap"}, ON_KHIDE, "remove hap=0"),
        ({"khide": "no_exec_only"}, ON_KHIDE, "no execute-only"),
        ({"khide": "no_vmx", "files": AMD}, ON_KHIDE, "use an Intel host"),
        ({"khide": "stock_xen"}, BY_TOOLSTACK, "install xenveil-hypervisor"),
        ({"khide": "stock_xen", "files": INSTALLED}, BY_TOOLSTACK, "reboot into GRUB"),
        ({"khide": "stock_xen", "files": AMD}, BY_TOOLSTACK, "use an Intel host"),
        ({"stock": True}, BY_TOOLSTACK, "install xenveil-toolstack"),
        ({"files": {"usr/local/sbin/xl": "another"}}, BY_TOOLSTACK, "xl is stock"),
        ({"files": {"sys/hypervisor/version/minor": "99"}}, BY_TOOLSTACK, "no libxl for Xen 4.99"),
        ({"khide": "no_vmx", "files": {"sys/hypervisor/properties/capabilities": "xen-3.0"}}, LAYERS, "firmware"),
        ({"khide": None, "files": {FEATURES: "00002705"}}, LAYERS, "a guest of Xen"),
        ({"khide": None, "files": NO_XEN}, LAYERS, "not running Xen"),
        ({"khide": None, "files": NO_XEN | {"proc/cpuinfo": "vmx flags\t: vnmi ept"}}, LAYERS, "no execute-only"),
    ],
)
def test_obstacle_and_remedy(make_host, host, failed, reason):
    report = doctor.collect(None, make_host(**host))
    assert (report["ok"], report["failed"]) == (False, list(failed))
    assert reason in report["layers"]["khide"]["reason"]
    assert reason in "\n".join(doctor.render(report))


@pytest.mark.parametrize(
    ("answer", "reason"), [("no_mbec", "without ept=no-mbec"), ("other_version", "another version")]
)
def test_host_may_have_khide_without_integrity(make_host, answer, reason):
    report = doctor.collect(None, make_host(integrity=answer))
    assert (report["failed"], reason in report["layers"]["integrity"]["reason"]) == (["integrity"], True)


@pytest.mark.parametrize(("flag", "reason"), [("", "(MBEC)"), ("ept_mode_based_exec", "not running Xen")])
def test_cpu_is_judged_for_integrity_before_xen_runs(make_host, flag, reason):
    host = make_host(None, files=NO_XEN | {"proc/cpuinfo": f"vmx flags\t: ept ept_x_only {flag}"})
    assert reason in host.obstacle("integrity")


def test_installed_hypervisor_is_not_asked_for_again(make_host):
    assert "install" not in make_host("stock_xen", files=INSTALLED).obstacle("kaslr")


@pytest.mark.xen
@pytest.mark.parametrize(("root", "failed"), [("xen", []), ("lab/stock-xen", BY_TOOLSTACK)])
def test_real_toolstacks_are_told_apart(make_host, root, failed):
    assert doctor.collect(None, make_host(toolstack=BUILD / root))["failed"] == failed


def test_expect_narrows_the_question(make_host):
    host = make_host("no_vmx", files=AMD)
    assert doctor.collect(["kaslr", "flare"], host)["ok"]
    assert doctor.collect(["kaslr", "khide"], host)["failed"] == ["khide"]


def test_dom0_needs_root(make_host):
    with pytest.raises(XenveilError, match="sudo"):
        doctor.collect(None, make_host(None))


def packages(stock_version):
    common = "Status: install ok installed\nArchitecture: amd64\nMaintainer: m\nDescription: d\n"
    return {
        "var/lib/dpkg/status": f"Package: xenveil-hypervisor\n{common}Version: 1\nBuilt-Using: xen (= 1.2.5+9-1)\n\n"
        f"Package: xen-hypervisor-1.2-amd64\n{common}Version: {stock_version}\n"
    }


def menu(default):
    return INSTALLED | {"boot/grub/grub.cfg": f'set default="{default}"\n{ENTRY}'}


def libvirtd(folder, suffix):
    return {"proc/7/comm": "libvirtd", "proc/7/maps": MAPPED.format(folder, SERIES, suffix)}


@pytest.mark.parametrize(
    ("name", "healthy", "faulty"),
    [
        ("security_updates", packages("1.2.5+9-1"), packages("1.2.5+10-1")),
        ("stale_libxl", libvirtd("x86_64-linux-gnu", ""), libvirtd("x86_64-linux-gnu", " (deleted)")),
        ("stale_libxl", libvirtd("x86_64-linux-gnu", ""), libvirtd("xenveil/stock", "")),
        ("boot_default", menu("xenveil"), menu("0")),
        ("boot_default", menu("xenveil"), {"boot/grub/grub.cfg": 'set default="xenveil"'}),
        (
            "boot_default",
            menu("${saved_entry}") | {"boot/grub/grubenv": "saved_entry=xenveil\n###"},
            {"boot/grub/grubenv": "saved_entry=0\n###"},
        ),
    ],
)
def test_warning(make_host, name, healthy, faulty):
    assert doctor.collect(None, make_host(files=healthy))["warnings"] == []
    report = doctor.collect(None, make_host(files=faulty))
    assert (report["ok"], [warning["name"] for warning in report["warnings"]]) == (True, [name])


def test_libvirt_is_not_called_stale_without_xen(make_host):
    host = make_host(files=libvirtd("x86_64-linux-gnu", ""))
    shutil.rmtree(host.root / "sys/hypervisor")
    assert doctor.collect(None, host)["warnings"] == []


def test_readable_kernel(make_host):
    path = "usr/lib/xenveil/kernels/vmlinuz-6.12"
    host = make_host(files={path: ""})
    for mode, count in (0o600, 0), (0o644, 1):
        (host.root / path).chmod(mode)
        assert len(doctor.collect(None, host)["warnings"]) == count


def test_command_line():
    done = images.xenveil("doctor", "--json")
    assert (done.returncode, json.loads(done.stdout)["xen"]) == (1, None)
    assert images.xenveil("doctor", "--expect", "khdie").returncode == 2
