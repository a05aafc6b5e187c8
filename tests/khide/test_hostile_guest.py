# SPDX-License-Identifier: MIT
"""Random hypercalls from two vCPUs harm neither Xen nor a neighbour. The long run has Xen's assertions on."""

import re
import struct

from probing import NOP, PLAIN_FUNCTION, Probed, address_of, assert_healthy, free_pages, read_function, run_workload
from xenveil_lab import BUILD


def test_random_hypercalls(boot_host, long):
    calls = 100_000 if long else 4000
    machine = {"cpus": 2, "hypervisor": BUILD / "xen-debug/boot/xen.gz"} if long else {}
    with boot_host("intel", **machine) as host:
        assert ("debug=y" in host.console()) == long
        with Probed(host, "neighbour", khide=1, memory=96) as neighbour:
            before = neighbour.layers()["khide"]
            with Probed(host, "hostile", khide=1, vcpus=2, memory=112, maxmem=128) as hostile:
                for guest, peer in (neighbour, hostile), (hostile, neighbour):
                    guest.run(f"echo {peer.domid} >/sys/module/probe/parameters/peer")
                reference = neighbour.probe("grant", address_of(neighbour, PLAIN_FUNCTION))
                assert hostile.probe("map_grant", int.from_bytes(reference, "little")) == NOP * 64

                answers = hostile.run(
                    f"for cpu in 1 2; do taskset $cpu sh -c 'exec 3<>/sys/kernel/debug/probe/run;"
                    f" echo fuzz ${{0}}{calls // 2:08x} >&3; cat <&3; echo' $cpu >/tmp/$cpu & done; wait; cat /tmp/?",
                    7200,
                )
                counts = [struct.unpack("<5I", bytes.fromhex(answer)) for answer in answers.split()]
                succeeded, failed, hidden, patched, foreign = map(sum, zip(*counts, strict=True))
                assert succeeded + failed == calls
                # The calls got somewhere, or the test would show nothing.
                assert min(hidden, patched) > calls // 1000
                assert failed > calls // 4
                assert foreign == 0
                assert read_function(hostile) == NOP * 64

            after = neighbour.layers()["khide"]
            assert [after[key] - before[key] for key in ("hidden_pages", "patches", "emulated_reads")] == [0, 0, 0]
            run_workload(neighbour, 2)
            assert read_function(neighbour) == NOP * 64
            assert_healthy(neighbour)

        assert free_pages(host) > 1300 * 256
        assert not re.search("BUG|Assertion|Xen WARN|order violation|domain_crash", host.console())
