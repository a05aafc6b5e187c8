# SPDX-License-Identifier: MIT
"""Under FLASK, hidden code is as safe from a privileged domain as the guest's other memory.

Only the Xen with assertions has FLASK. Without it, every right here is simply dom0's.
"""

import errno
import re
import subprocess

import pytest

from support import BUILD
from xenveil_lab import Guest

pytestmark = pytest.mark.xen

DEBUG = BUILD / "xen-debug"
COMMANDS = {"status": 1, "export": 66, "hide": 2, "release": 3, "seal": 4, "patch": 5, "report": 6, "enable": 65}


def load_policy(host, folder, withheld=""):
    """Loads a policy that allows everything, except for the withheld right of dom0 over guests."""
    parts = [(DEBUG / "flask" / name).read_text() for name in ("security_classes", "initial_sids", "access_vectors")]
    classes, sids = re.findall(r"^class (\w+)", parts[0], re.M), re.findall(r"^sid (\w+)", parts[1], re.M)
    limited, _, right = withheld.partition(":")
    lines = [
        *parts,
        "type host_t; type guest_t;",
        *(f"allow {{ host_t guest_t }} host_t:{name} *; allow guest_t guest_t:{name} *;" for name in classes),
        *(f"allow host_t guest_t:{name} {f'~{right}' if name == limited else '*'};" for name in classes),
        "role system_r; role system_r types { host_t guest_t }; user system_u roles system_r;",
        *(f"sid {sid} system_u:system_r:{'guest_t' if sid == 'domU' else 'host_t'}" for sid in sids),
    ]
    (folder / "policy.conf").write_text("\n".join(lines) + "\n")
    subprocess.run("checkpolicy -t Xen -c 30 -o policy policy.conf".split(), cwd=folder, check=True)
    host.put("policy", (folder / "policy").read_bytes())
    host.run("xl loadpolicy policy")


@pytest.fixture(scope="module")
def guest(boot_host, tmp_path_factory):
    with boot_host("intel", shared=False, xen_args=["xsm=flask flask=late"]) as host:
        load_policy(host, tmp_path_factory.mktemp("policy"))
        paused = Guest(host, "labelled", khide=1, seclabel="system_u:system_r:guest_t")
        created = paused.create("-p")
        assert created.status == 0, created.output
        yield paused


@pytest.mark.parametrize(
    ("withheld", "allowed"),
    [
        ("", set(COMMANDS)),
        ("mmu:map_write", {"status", "export"}),
        ("mmu:map_read", {"status"}),
        ("hvm:altp2mhvm", set()),
    ],
)
def test_commands_need_their_rights(guest, tmp_path, withheld, allowed):
    load_policy(guest.host, tmp_path, withheld)
    errors = guest.host.run("".join(f"dom0-probe khide {guest.domid} {number:x}\n" for number in COMMANDS.values()))
    assert {name for name, error in zip(COMMANDS, errors.split(), strict=True) if int(error) != errno.EACCES} == allowed
