# SPDX-License-Identifier: MIT
"""Random hypercalls from two vCPUs harm neither Xen nor a neighbour. boot_host fails if Xen trips an assertion."""

import contextlib
import struct

import pytest

from support.probing import (
    NOP,
    PLAIN_FUNCTION,
    TWO_CPUS,
    Probed,
    address_of,
    assert_healthy,
    free_pages,
    read_function,
    run_workload,
)
from xenveil_lab import LabError

pytestmark = pytest.mark.xen


def test_random_hypercalls(boot_host, long):
    calls = 100_000 if long else 4000
    with boot_host("intel", **TWO_CPUS) as host:
        start = len(host.console())
        with Probed(host, "neighbour", khide=1, integrity=1, memory=96) as neighbour:
            before = neighbour.counters()
            with Probed(host, "hostile", khide=1, integrity=1, vcpus=2, memory=112, maxmem=128) as hostile:
                for guest, peer in (neighbour, hostile), (hostile, neighbour):
                    guest.run(f"echo {peer.domid} >/sys/module/probe/parameters/peer")
                reference = neighbour.probe("grant", address_of(neighbour, PLAIN_FUNCTION))
                assert hostile.probe("map_grant", int.from_bytes(reference, "little")) == NOP * 64

                # Another guest gets stock Xen's answer, and cannot have anything logged under the neighbour's name.
                assert hostile.probe("mem_access") == "EPERM"
                assert "KHide rules out" not in host.console()[start:]

                answers = hostile.run(
                    f"for cpu in 1 2; do taskset $cpu sh -c 'exec 3<>/sys/kernel/debug/probe/run;"
                    f" echo fuzz ${{0}}{calls // 2:08x} >&3; cat <&3; echo' $cpu >/tmp/$cpu & done; wait; cat /tmp/?",
                    7200,
                )
                counts = [struct.unpack("<6I", bytes.fromhex(answer)) for answer in answers.split()]
                succeeded, failed, hidden, patched, written, foreign = map(sum, zip(*counts, strict=True))
                print(f"{hidden} hidden, {patched} patched, {written} written")
                assert succeeded + failed == calls
                # Enough calls must have hidden, patched and written pages, or the test would show nothing.
                assert min(hidden, patched, written) > calls // 1000
                assert failed > calls // 4
                assert foreign == 0
                assert read_function(hostile) == NOP * 64

            after = neighbour.counters()
            assert [after[key] - before[key] for key in ("hidden_pages", "patches", "emulated_reads")] == [0, 0, 0]
            run_workload(neighbour, 2)
            assert read_function(neighbour) == NOP * 64
            assert_healthy(neighbour)

        assert free_pages(host) > 1300 * 256
        assert "domain_crash" not in host.console()[start:]


@pytest.mark.long
def test_draining_the_paging_pool_ends_only_the_guest(boot_host):
    with boot_host("intel") as host:
        # The two sizes give paging pools that differ by an odd number of pages. In one of them, the last page therefore
        # goes to the host p2m, and none is left for the execute view.
        for maxmem in 128, 130:
            with Probed(host, "drain", khide=1, memory=112, maxmem=maxmem) as guest, contextlib.suppress(LabError):
                guest.probe("drain")
        assert "KHide: cannot update the view" in host.console()
        assert free_pages(host) > 1300 * 256
