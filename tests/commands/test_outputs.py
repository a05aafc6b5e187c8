# SPDX-License-Identifier: MIT
"""No command writes over a file that it reads."""

import shutil

import pytest

from support import BUILD, images

pytestmark = pytest.mark.qemu


@pytest.fixture(scope="module")
def built_modules():
    (folder,) = BUILD.glob("guest/lib/modules/*")
    return folder


@pytest.fixture(scope="module")
def modules(built_modules, tmp_path_factory):
    return shutil.copytree(built_modules, tmp_path_factory.mktemp("kernel") / "modules")


def assert_survives(victim, *arguments, **options):
    before, others = victim.read_bytes(), set(victim.parent.iterdir())
    done = images.xenveil(*arguments, **options)
    unchanged = victim.read_bytes() == before and set(victim.parent.iterdir()) == others
    assert (done.returncode, "name another file" in done.stderr, unchanged) == (1, True, True), done.stderr


@pytest.mark.parametrize("output", ["k", "./link"])
def test_initrd_keeps_its_kernel(built_modules, tmp_path, output):
    shutil.copy(BUILD / "guest/vmlinuz", tmp_path / "k")
    (tmp_path / "link").symlink_to("k")
    assert_survives(tmp_path / "k", "initrd", "--kernel", "k", "--modules", built_modules, "-o", output, cwd=tmp_path)


@pytest.mark.parametrize("name", ["ext4.ko", "modules.dep"])
def test_initrd_keeps_its_modules(modules, name):
    (victim,) = modules.rglob(name)
    assert_survives(victim, "initrd", "--modules", modules, "-o", victim)


def test_randomize_keeps_its_seed(tmp_path):
    (seed := tmp_path / "seed").write_text("c0ffee\n")
    assert_survives(seed, "randomize", BUILD / "guest/vmlinuz", "--seed-file", seed, "-o", seed)


@pytest.mark.xen
def test_driver_domain_keeps_its_kernel_but_may_reuse_its_own_copy(built_modules, tmp_path):
    command = "driver-domain", "net", "--modules", built_modules, "-o", tmp_path, "--kernel"
    shutil.copy(BUILD / "guest/vmlinuz", kernel := tmp_path / "net.initrd")
    assert_survives(kernel, *command, kernel)
    assert images.xenveil(*command, kernel.rename(tmp_path / "net.vmlinuz")).returncode == 0
