# SPDX-License-Identifier: MIT
"""Real Debian systems, and disks with one that takes the lab's commands on its console."""

import shutil
import subprocess

from support import BUILD, TOP
from support.probing import PROBES
from xenveil_lab.build import built
from xenveil_lab.initrd import GUEST_AGENT

AGENT_UNIT = """\
[Unit]
After=multi-user.target
[Service]
Type=idle
ExecStart=/guest-agent
StandardInput=tty
TTYPath=/dev/hvc0
"""


def root_archive(name):
    """Makes one of the systems that scripts/build-root knows, or takes it from the cache."""
    subprocess.run([TOP / "scripts/build-root", name], check=True)
    return BUILD / f"lab/{name}-root/root.tar"


def add_agent(root):
    units = root / "etc/systemd/system"
    (units / "graphical.target.wants").mkdir(parents=True, exist_ok=True)
    (units / "agent.service").write_text(AGENT_UNIT)
    (units / "graphical.target.wants/agent.service").symlink_to("../agent.service")
    for getty in "serial-getty@hvc0.service", "getty.target":
        (units / getty).symlink_to("/dev/null")
    for program in built(GUEST_AGENT), PROBES / "guest-probe":
        shutil.copy(program, root)


def make_root(folder, name, size, *command):
    """Writes an image of that system, with the agent and all of folder/extra. `command` runs on the root first."""
    add_agent(folder / "extra")
    script = 'mkdir -p root; tar -xf "$0" -C root; cp -r extra/. root; "${@:-true}" root\n'
    script += f"/sbin/mke2fs -q -t ext4 -d root debian.img {size}"
    subprocess.run(["fakeroot", "sh", "-ec", script, root_archive(name), *command], cwd=folder, check=True)
    shutil.rmtree(folder / "root")
    return folder / "debian.img"
