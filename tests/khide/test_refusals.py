# SPDX-License-Identifier: MIT
"""KHide is in force, or the guest does not run."""

import pytest

from support import BUILD
from support.probing import assert_refused
from xenveil_lab import Guest

pytestmark = pytest.mark.xen


class TestOnACapableHost:
    @pytest.fixture(scope="class")
    def host(self, boot_host):
        with boot_host("intel", files={"/lab/debian": BUILD / "lab/debian-6.1/vmlinuz"}) as running:
            yield running

    @pytest.mark.parametrize(
        ("settings", "cause", "remedy"),
        [
            ({"kernel": "debian"}, "kernel does not support KHide", "CONFIG_XENVEIL_KHIDE=y"),
            ({"type": "pv"}, "PV guests", 'type = "pvh"'),
            ({"hap": 0}, "needs EPT", "remove hap = 0"),
            ({"nestedhvm": 1}, "nestedhvm", "turn one of them off"),
            ({"altp2m": "external"}, "altp2m views", "remove the altp2m key"),
        ],
    )
    def test_create_names_cause_and_remedy(self, host, settings, cause, remedy):
        assert_refused(Guest(host, "refused", khide=1, **settings), cause, remedy)

    def test_failed_seal_panics_and_is_not_restarted(self, host):
        guest = Guest(host, "tight", khide=1, khide_memory=4, on_crash="restart")
        assert guest.create().status == 0
        guest.wait_until_gone()
        assert "Kernel panic - not syncing: KHide: the kernel's code exceeds khide_memory" in guest.console()
        assert "guest-ready" not in guest.console()
        assert "Action for shutdown reason code 0 is destroy" in host.run("cat /var/log/xen/xl-tight.log")
        assert not guest.find()

    def test_guest_that_never_seals_is_stopped_but_not_while_paused(self, host, request):
        host.run("xl set-parameters khide-deadline=3")
        request.addfinalizer(lambda: host.run("xl set-parameters khide-deadline=300"))
        guest = Guest(host, "unsealed", args="initcall_blacklist=khide_seal", khide=1, on_crash="restart")
        assert guest.create("-p").status == 0
        host.run("sleep 5")
        status = guest.layers()["khide"]
        assert (status["requested"], status["active"], status["state"]) == (True, False, "waiting")
        guest.xl("unpause")
        guest.wait_until_gone()
        assert "did not seal its code within 3 s" in host.run("xl dmesg")
        assert not guest.find()


@pytest.mark.long
def test_host_without_altp2m(boot_host):
    with boot_host("intel", xen_args=["altp2m=0"]) as host:
        assert_refused(Guest(host, "refused", khide=1), "needs altp2m", "add altp2m=1 to Xen's command line")
        assert "add altp2m=1" in host.run("xenveil status")
