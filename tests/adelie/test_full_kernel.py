# SPDX-License-Identifier: MIT
"""The full kernel's modules, which are Debian's selection."""

import pytest

from relocatable import Relocatable
from support.moving import report
from support.probing import assert_healthy, audit
from support.subjects import full_kernel
from xenveil import LAYERS
from xenveil_lab import Guest, Kernel, PlainGuest, make_initrd

pytestmark = [pytest.mark.xen, pytest.mark.long]


def why_fixed(path):
    """Returns why the module stays in place, or None if it moves or has no code that stays loaded."""
    module = Relocatable(path.read_bytes())
    if module.section(".rodata..adelie"):
        return None
    notes = bytes(module.section(".modinfo").data).decode("latin-1").split("\0")
    reason = next((note.removeprefix("adelie_fixed=") for note in notes if note.startswith("adelie_fixed=")), None)
    has_code = any(each.is_code and each.data and not each.name.startswith(".init") for each in module.sections)
    return reason or ("it was not built to move" if has_code else None)


def test_nearly_all_modules_move_and_the_others_load(tmp_path):
    paths = sorted(full_kernel().glob("lib/modules/*/kernel/**/*.ko"))
    fixed = {path.stem: reason for path in paths if (reason := why_fixed(path))}
    print(
        f"{len(paths) - len(fixed)} of {len(paths)} move.", *(f"{name}: {why}" for name, why in fixed.items()), sep="\n"
    )
    assert len(paths) > 1000
    assert len(fixed) <= len(paths) * 0.01

    kernel, sample = Kernel("full"), ("xfs", "btrfs", "nf_tables", "dm-crypt", "kvm")
    initrd = make_initrd(tmp_path / "initrd", kernel.drivers(*sample))
    with PlainGuest(kernel.folder / "vmlinuz", initrd, "xenveil.require=diversity,lazarus,flare", 512) as guest:
        modules = report(guest)["modules"]
        assert [name for name in sample if not modules[name.replace("-", "_")]["moving"]] == ["kvm"]
        assert modules["kvm"]["reason"] == fixed["kvm"]
        assert_healthy(guest)


def test_it_boots_on_xen_with_every_layer_and_passes_the_audit(boot_host, tmp_path):
    kernel = Kernel(full_kernel().name)
    initrd = make_initrd(tmp_path / "initrd", kernel.drivers("xen-blkfront", "xen-netfront", "xfs"))
    files = {"/lab/full": kernel.folder / "vmlinuz", "/lab/full.cpio": initrd}
    required = f"xenveil.require={','.join(LAYERS)}"
    with (
        boot_host("intel", kernels=(), files=files) as host,
        Guest(host, "full", "full", required, memory=384, kaslr="function", khide=1, integrity=1) as guest,
    ):
        assert [name for name, layer in audit(guest)["layers"].items() if layer["result"] != "pass"] == ["diversity"]
        assert report(guest)["modules"]["xfs"]["moving"]
        assert "xts-aes-aesni" in guest.run("grep driver /proc/crypto").split()
        assert_healthy(guest)
