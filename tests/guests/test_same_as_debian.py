# SPDX-License-Identifier: MIT
"""Linux's selftests and stress-ng end in the same way on the full kernel with every layer as on Debian's."""

import re

import pytest

from servers import Server, server_host
from support.probing import complaints, run_selftests

pytestmark = [pytest.mark.xen, pytest.mark.long]

# These are the stressors that spend their time in the kernel, and across its subsystems.
STRESSORS = """
access aio aiol brk cap chdir chmod chown chroot clock clone close context copy-file dentry dir dnotify dup epoll
eventfd fallocate fanotify fault fcntl fiemap fifo flock fork fp-error futex get getdent getrandom handle inotify
io-uring ioprio itimer kcmp key kill klog landlock lease link lockf loop madvise membarrier memfd mincore mknod mlock
mmap mprotect mq mremap msg msync netdev netlink-proc nice open personality pidfd pipe poll prctl pthread ptrace pty
rename rlimit rseq seal seccomp sem sem-sysv sendfile shm shm-sysv sigfd sigfpe sigpipe sigq sigsegv sigtrap sock
sockdiag sockpair splice symlink sysinfo tee timer timerfd udp unshare userfaultfd utime vdso vfork vm-splice wait
xattr yield zombie
""".split()


def run_stressors(guest):
    """Returns each stressor's exit status, which also tells a lack of support from a wrong result."""
    command = "cd /var/tmp; stress-ng --{0} 1 --{0}-ops 20 --timeout 1 --verify >/dev/null 2>&1"
    return {name: guest.attempt(command.format(name), 1200).status for name in STRESSORS}


@pytest.fixture(scope="module")
def results(boot_host, tmp_path_factory):
    found = {}
    with server_host(boot_host, tmp_path_factory.mktemp("server")) as host:
        for name, protected in ("debian", False), ("ours", True):
            with Server(host, protected, "init=/bare-init") as guest:
                found[name] = {"selftests": run_selftests(guest), "stressors": run_stressors(guest)}
                # Times, process ids, line numbers and offsets differ between kernels.
                found[name]["complaints"] = set(re.sub(r"\[.*?\] |0x\w+|\d+", "", complaints(guest)).splitlines())
                guest.run("sync")
    return found


@pytest.mark.parametrize("suite", ["selftests", "stressors"])
def test_same_results(results, suite):
    debian, ours = results["debian"][suite], results["ours"][suite]
    print(
        f"Of {len(debian)}, these fail on Debian's kernel too:", {name: code for name, code in debian.items() if code}
    )
    assert ours == debian
    assert list(debian.values()).count(0) > len(debian) * 0.75


def test_no_complaint_that_debians_kernel_lacks(results):
    """On Bochs, a selftest of single steps makes Debian's kernel warn too."""
    assert results["ours"]["complaints"] <= results["debian"]["complaints"]
