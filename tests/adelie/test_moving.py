# SPDX-License-Identifier: MIT
"""The mover module reports on itself, on QEMU alone. The control is the same source, built the ordinary way."""

import math
import re
from collections import Counter

import pytest

from support.moving import PERIOD, TWO_CPUS, ask, keep_in_use, moves, numbers, report, set_period
from support.probing import PAGE, PROBES, assert_healthy
from support.user_view import compile_probes, outcomes
from xenveil.xen import moving_modules
from xenveil_lab import Kernel, LabError, PlainGuest, make_initrd
from xenveil_lab.common import tool

pytestmark = pytest.mark.qemu

MODULE_AREA = 0xFFFFFFFFC0000000
ARENA_PAGES = 24 << 28
# Each row has a CPU model, a kernel command line, the words in which the kernel reports the mitigation, and whether its
# return thunk keeps moving code near the kernel.
MITIGATIONS = {
    "none": ("qemu64", "mitigations=off", "Vulnerable", False),
    "retpoline": ("qemu64", "", "Retpolines", False),
    "preempting": ("qemu64", "preempt=full", "Retpolines", False),
    "lfence": ("qemu64", "spectre_v2=retpoline,lfence", "LFENCE", False),
    "its": ("Skylake-Client", "retbleed=off indirect_target_selection=force", "Aligned branch/return thunks", False),
    "retbleed": ("EPYC,-xsavec", "", "untrained return thunk", True),
    "retbleed with dummies": ("EPYC,-xsavec", "preempt=full lazarus=off", "untrained return thunk", True),
    # Linux's stand-in for cmpxchg16b answers in a flag, which this mitigation's return thunk overwrites.
    "call-depth": ("Skylake-Client,+cx16", "spectre_v2=retpoline retbleed=stuff", "Stuffing", True),
}
PREEMPT = "/sys/kernel/debug/sched/preempt"
CALLS = "123456789 55 1 12 6 on the stack"
FIXUPS = "7 -14 -14 100 1"
SLEEPERS = {"wait_for_completion", "msleep", "_copy_from_user", "__get_user_4", "kstrdup", "__SCT__cond_resched"}


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    files = [PROBES / name for name in ("mover.ko", "unmoved.ko", "guest-probe")]
    scratch = tmp_path_factory.mktemp("initrd")
    initrd = make_initrd(scratch / "initrd", files=[*files, *compile_probes(scratch)])

    def start(args="", cpu="qemu64", options=()):
        options = (*TWO_CPUS, "-cpu", f"{cpu},+rdrand", *options)
        return PlainGuest(Kernel().folder / "vmlinuz", initrd, args, options=options)

    return start


@pytest.fixture(scope="module")
def running(boot):
    with boot() as guest:
        yield guest


@pytest.fixture(params=["mover"])
def guest(running, request):
    """The kernel preempts only once the module is loaded, so that its brief calls stay brief."""
    load = f"echo voluntary >{PREEMPT}; insmod /{request.param}.ko; echo full >{PREEMPT}"
    running.run(f"echo 20 >{PERIOD}; dmesg -c >/dev/null; {load}")
    assert_healthy(running)
    yield running
    running.run("rmmod mover")
    assert_healthy(running)


both_ways = pytest.mark.parametrize("guest", ["mover", "unmoved"], indirect=True)
both_ways_known = pytest.mark.parametrize(
    ("guest", "moving"), [("mover", True), ("unmoved", False)], indirect=["guest"]
)


def mapping(guest, address):
    """Returns (frame, writable, executable) for the address, or None if it is not mapped."""
    return tuple(numbers(guest, "mapping", address)) or None


def move_from_the_other_cpu(guest):
    """The thread that moves modules gets a real-time priority first, because a deadline task cannot be pinned."""
    guest.run("taskset -p 2 $PPID; /guest-probe fifo $(pidof adelie); taskset -p 1 $(pidof adelie)")


@both_ways_known
def test_code_stack_and_key_change(guest, moving):
    first = numbers(guest, "where")
    guest.run("sleep 0.2")
    second = numbers(guest, "where")
    code, home, _, stored = first
    assert report(guest)["modules"]["mover"]["moving"] == moving
    if moving:
        assert [a != b for a, b in zip(first, second, strict=True)] == [True, False, True, True]
        assert code < MODULE_AREA <= home
        assert stored < 1 << 63
    else:
        assert code == home == second[0]
        assert MODULE_AREA <= stored == second[3]


def test_generation_is_an_alias_that_lasts_only_while_it_is_current(guest):
    set_period(guest, 0)
    code, home, stack, _ = numbers(guest, "where")
    guest.run("sleep 0.5")
    assert numbers(guest, "where")[0] == code
    frame = mapping(guest, home)[0]
    assert (mapping(guest, code), mapping(guest, home)) == ((frame, 0, 1), (frame, 0, 0))

    set_period(guest, 300)
    guest.run("moves() { grep -o ' moves=[0-9]*' /proc/adelie; }; old=$(moves); while [ $(moves) = $old ]; do :; done")
    assert (mapping(guest, code), mapping(guest, stack)) == (None, None)


def test_keys_and_gates_are_read_only(guest):
    set_period(guest, 0)
    keys = int(guest.run("cat /sys/module/mover/sections/.rodata..adelie"), 16)
    fixed = min(int(each, 16) for each in guest.run("cat /sys/module/mover/sections/.text..fixed*").split())
    code, home, _, _ = numbers(guest, "where")
    direct_map = guest.symbols("page_offset_base")["page_offset_base"]
    direct_map = int.from_bytes(bytes.fromhex(guest.run(f"/guest-probe read {direct_map:x} 8")), "little")
    for address in keys, code + fixed // PAGE * PAGE - home:
        frame, writable, _ = mapping(guest, address)
        assert (writable, mapping(guest, direct_map + frame * PAGE)[1:]) == (0, (0, 0))


@both_ways_known
def test_call_with_interrupts_off_loses_its_address_too(guest, moving):
    set_period(guest, 1)
    before, _ = numbers(guest, "hold", 100)
    if moving:
        keep_in_use(guest, 2)
    assert (mapping(guest, before) is None) == moving


@pytest.mark.parametrize(("module", "places"), [("mover", 5), ("unmoved", 1)])
def test_oops_in_a_brief_call_ends_only_its_task(boot, module, places):
    with boot() as guest:
        guest.run(f"insmod /{module}.ko; echo 0 >/proc/sys/kernel/panic_on_oops")
        assert guest.attempt("sh -c 'exec 3<>/sys/kernel/debug/mover; echo oops 8 >&3; cat <&3'").status != 0
        reliable = re.findall(r"(?m)^(?:\[.*\])? +(\w+)[\w.]*\+0x", guest.run("dmesg"))
        assert {"probe_oops", "vfs_read"} <= set(reliable)
        assert (ask(guest, "calls"), numbers(guest, "brief", places)) == (CALLS, [places, 0])


def mover_switches(guest):
    return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", guest.run("cat /proc/$(pidof adelie)/status"))))


def last_address_stays_mapped(guest, call):
    """Makes the call, notes the code's address, and looks for it again after less than two idle periods."""
    script = "ask() { exec 3<>/sys/kernel/debug/mover; echo $* >&3; cat <&3; echo; exec 3<&-; }\n"
    return bool(guest.run(f"{script}ask {call} >/dev/null; code=$(ask where); usleep 35000; ask mapping ${{code%% *}}"))


def test_modules_rest_after_a_last_move_and_resume_within_a_period(boot):
    """The guest's clock counts instructions, so a busy machine delays no move."""
    with boot(options=("-smp", "1", "-icount", "shift=2,sleep=off")) as guest:
        guest.run("insmod /unmoved.ko")
        assert last_address_stays_mapped(guest, "where 0")
        assert numbers(guest, "stay", 50)[0] > 22_000

        guest.run("rmmod mover; insmod /mover.ko; sleep 1")
        assert not last_address_stays_mapped(guest, "where 0")
        assert not last_address_stays_mapped(guest, "stay 64")

        guest.run("sleep 0.1")
        before = mover_switches(guest), moves(guest)
        guest.run("sleep 10")
        assert (mover_switches(guest), moves(guest)) == before

        assert numbers(guest, "stay", 15)[0] < 15_000
        guest.run("sleep 1")
        assert numbers(guest, "stay", 500)[0] < 22_000
        assert moves(guest)["mover"] >= before[1]["mover"] + 24
        assert report(guest)["modules"]["mover"]["late_moves"] == 0


@both_ways_known
def test_sleeper_pins_nothing_and_holds_no_address(guest, moving):
    set_period(guest, 0)
    code, pid = numbers(guest, "sleep")
    found = numbers(guest, "scan")[0]
    set_period(guest, 5)
    guest.run("sleep 0.2")
    frames = re.findall(r"\] (\w+)", guest.run(f"cat /proc/{pid}/stack"))
    still_mapped = bool(mapping(guest, code))
    total, before, after = numbers(guest, "wake")

    assert frames[-3:] == ["kthread", "ret_from_fork", "ret_from_fork_asm"]
    assert (frames.count("sleep_deep_inside"), total) == (6, 15)
    assert (found > 0, still_mapped, before == after) == (not moving,) * 3


@both_ways
@pytest.mark.parametrize("period", [0, 1])
def test_no_task_finds_what_another_has_left_on_a_stack(guest, period):
    set_period(guest, period)
    open_probe = "exec 3<>/sys/kernel/debug/mover; echo stain >&3"
    by_new_tasks = guest.run(f"taskset -p 1 $$ >/dev/null; for i in $(seq 20); do {open_probe}; cat <&3; echo; done")
    assert by_new_tasks.split() == ["0"] * 20
    if not period:
        by_one = guest.run(f"taskset -p 1 $$ >/dev/null; for i in 1 2; do {open_probe}; read n <&3 || :; done; echo $n")
        assert int(by_one, 16) > 1000


def test_tasks_that_take_turns_keep_their_own_stacks(guest):
    """A task that finds its marks again shows that its stack was not cleared for the other one."""
    set_period(guest, 1)
    keep_in_use(guest, 2)
    set_period(guest, 0)
    stain = "exec 3<>/sys/kernel/debug/mover; echo stain >&3; read n <&3 || :; echo $n"
    _, other, again = guest.run(f"taskset -p 1 $$ >/dev/null; {stain}; sh -c '{stain}'; {stain}").split()
    assert (int(other, 16), int(again, 16) > 1000) == (0, True)


@both_ways
def test_each_system_call_starts_at_its_own_offset(guest):
    """There are 64 offsets, so 16 calls get five or fewer different ones less than once in a million runs."""
    set_period(guest, 0)
    assert len({numbers(guest, "where")[2] % PAGE for _ in range(16)}) > 5


def test_ordinary_user_cannot_tell_a_generation_from_an_unmapped_address(guest):
    set_period(guest, 0)
    code = numbers(guest, "where")[0]
    assert outcomes(guest, code, 16) == outcomes(guest, code ^ 1 << 29, 16)


@pytest.mark.parametrize(("cpus", "period"), [(1, 20), (2, 250)])
def test_modules_keep_their_period_beside_real_time_loops(boot, cpus, period):
    """The guest's clock counts instructions, so a busy machine makes no move late.

    Two emulated CPUs then take turns of up to 30 ms. Each wait for the other one counts against the mover's share of
    the CPU, so they need a longer period. A reader keeps taking the mover's lock.
    """
    with boot(f"adelie.period_ms={period}", options=("-smp", str(cpus), "-icount", "shift=2,sleep=off")) as guest:
        guest.run("insmod /mover.ko; (while :; do cat /proc/adelie; done) >/dev/null 2>&1 &")
        before = report(guest)["modules"]["mover"]
        others = "".join(f"taskset {1 << cpu} /guest-probe hog 2 & " for cpu in range(1, cpus))
        guest.run(f"taskset -p 1 $$; {others}/guest-probe hog 2; wait")
        after = report(guest)["modules"]["mover"]
        assert after["moves"] - before["moves"] >= 1900 // period
        assert after["late_moves"] == before["late_moves"]

        numbers(guest, "hold", 4 * period)
        guest.run(f"usleep {20_000 * period}")
        held_up = report(guest)
        assert held_up["modules"]["mover"]["late_moves"] > after["late_moves"]
        assert "of them LATE" in "".join(moving_modules.describe(held_up))
        assert_healthy(guest)


def test_threads_that_end_inside_give_their_stacks_back(guest):
    set_period(guest, 2)
    ask(guest, "die", 300)
    assert report(guest)["stacks"] < 100


def test_failed_fork_leaves_its_parents_stack_alone(guest):
    """The parent's last sleep before the failing fork is inside the module."""
    set_period(guest, 1)
    guest.run(
        "limit=/proc/sys/kernel/threads-max; usual=$(cat $limit); for i in $(seq 10); do\n"
        "sh -c 'exec 3<>/sys/kernel/debug/mover; echo sample 5 >&3; read x <&3\n"
        "echo 20 >$0; true & wait' $limit || true\n"
        "echo $usual >$limit; done 2>/run/errors; grep -q fork /run/errors"
    )
    assert ask(guest, "calls") == CALLS


def test_cpu_comes_and_goes(guest):
    set_period(guest, 1)
    guest.run("for i in 1 2 3; do for on in 0 1; do echo $on >/sys/devices/system/cpu/cpu1/online; done; done")
    assert numbers(guest, "spin", 20) == [20, 0]


def test_placements_are_uniform(guest, long):
    set_period(guest, 1)
    pages = [address // PAGE for address in numbers(guest, "sample", 10_000 if long else 2000)]
    assert len(set(pages)) >= len(pages) - 2
    assert report(guest)["entropy_bits"] == round(math.log2(ARENA_PAGES), 1) >= 32

    start = min(pages) >> 27 << 27
    assert max(pages) - start < ARENA_PAGES
    parts = [lambda page: (page - start) * 64 // ARENA_PAGES]
    parts += [lambda page, shift=shift: page >> shift & 63 for shift in range(0, 22, 3)]
    for part in parts:
        counts, expected = Counter(map(part, pages)), len(pages) / 64
        # This is a chi-square test with 63 degrees of freedom. Uniform placements fail it once in a million.
        assert 22 < sum((counts[cell] - expected) ** 2 / expected for cell in range(64)) < 135


@both_ways
def test_warning_has_its_backtrace(guest):
    assert ask(guest, "warn") == "survived"
    log = guest.run("dmesg -c")
    assert re.search(r"WARNING: CPU.* complain_inner\+", log)
    reliable = re.findall(r"(?m)^(?:\[.*\])? +(\w+)[\w.]*\+0x", log)
    wanted = ["complain_outer", "probe_warn", "seq_read_iter", "vfs_read", "do_syscall_64"]
    assert [name for name in dict.fromkeys(reliable) if name in wanted] == wanted


@both_ways
def test_backtrace_and_return_address(guest):
    *frames, caller = (line.split()[-2 if line.endswith("]") else -1] for line in ask(guest, "trace").splitlines())
    wanted = ["trace_inner", "probe_trace", "show", "seq_read_iter", "do_syscall_64"]
    assert [name for name in dict.fromkeys(each.partition(".")[0] for each in frames) if name in wanted] == wanted
    # If the module moves before the function reads its return address, the caller is named adelie_caller.
    assert caller.partition(".")[0] in ("probe_trace", "adelie_caller")


def test_jump_label_is_patched_under_a_running_call(guest):
    set_period(guest, 1)
    ask_for = "ask() { exec 3<>/sys/kernel/debug/mover; echo label $1 >&3; cat <&3; echo; }\n"
    answers = guest.run(
        f"{ask_for}(while [ ! -e /run/stop ]; do ask 100000; done >/dev/null) &\n"
        "for i in $(seq 20); do ask 1; ask 0; done; touch /run/stop; wait; rm /run/stop"
    )
    assert answers.split() == ["1", "0"] * 20


def test_wrappers_can_be_traced_and_moving_code_refuses_a_probe(guest):
    tracing = "cd /sys/kernel/debug/tracing"
    guest.run(f"{tracing}; echo p:null null_ioctl >kprobe_events; echo 1 >events/kprobes/enable")
    guest.run("/guest-probe loop ioctl 1")
    assert "(null_ioctl+0x0/" in guest.run(f"{tracing}; cat trace; echo 0 >events/kprobes/enable; : >kprobe_events")
    assert guest.attempt(f"{tracing}; echo p:inner null_ioctl.moving >kprobe_events").status != 0
    assert "null_ioctl.moving [mover] moves" in guest.run("dmesg")


def test_brief_calls_outlast_a_tracer_that_hooks_their_returns(boot):
    """With two tracers on a function, ftrace uses no trampoline. Under KHide it never does."""
    with boot("adelie.period_ms=1") as guest:
        guest.run(
            "insmod /mover.ko; cd /sys/kernel/debug/tracing; mkdir instances/second\n"
            "echo '_raw_spin_lock _raw_spin_unlock' | tee set_ftrace_filter >instances/second/set_ftrace_filter\n"
            "echo function_graph >current_tracer; echo function >instances/second/current_tracer"
        )
        move_from_the_other_cpu(guest)
        assert (numbers(guest, "brief", 300), numbers(guest, "long", 60_000)) == ([300, 0], [1])
        assert "_raw_spin_lock" in guest.run("head -n 20 /sys/kernel/debug/tracing/trace")
        assert_healthy(guest)


def test_stopped_tracer_holds_up_no_move(boot):
    """A graph that starts in an interrupt leaves a flag on the interrupted shell, and its children inherit that."""
    with boot("adelie.period_ms=1") as guest:
        guest.run("insmod /mover.ko")
        move_from_the_other_cpu(guest)
        traced, moved = guest.run(
            "cd /sys/kernel/debug/tracing; echo hrtimer_interrupt | tee set_ftrace_filter >set_graph_function\n"
            "echo function_graph >current_tracer; n=0; while [ $n -lt 5000 ]; do n=$((n + 1)); done\n"
            "grep -c hrtimer_interrupt trace; echo nop >current_tracer\n"
            f"exec 3<>/sys/kernel/debug/mover; echo long {60_000:x} >&3; cat <&3",
            300,
        ).split()
        assert (int(traced) > 0, moved) == (True, "1")


def test_only_calls_that_cannot_sleep_are_brief():
    names = tool("nm", "--just-symbols", PROBES / "mover.ko").decode().split()
    brief = {name.removesuffix(".usual") for name in names if name.endswith(".usual")}
    assert brief >= {"__rcu_read_lock", "__rcu_read_unlock", "_raw_spin_lock", "_raw_spin_unlock"}
    assert brief >= {"memchr", "memset", "strlen"}
    assert {f"{name}.exit" for name in SLEEPERS} <= set(names)
    assert not brief & SLEEPERS


def test_status_and_period(guest):
    set_period(guest, 50)
    keep_in_use(guest, 20)
    module = report(guest)["modules"]["mover"]
    assert (module["generations"], module["moves"] >= 20, module["period_us"] > 25_000) == (1, True, True)
    assert not re.search("[0-9a-f]{12}", guest.run("cat /proc/adelie"))

    for wrong in "-1", "soon", "3600001":
        assert guest.attempt(f"echo {wrong} >{PERIOD}").status != 0
    assert "from 0 to 3600000, and stays 50" in guest.run("dmesg")


def test_loading_and_unloading_under_load(running):
    set_period(running, 1)
    running.run(
        "(while [ ! -e /run/stop ]; do /guest-probe loop ioctl 300; done || true) >/dev/null 2>&1 &\n"
        "for i in $(seq 15); do insmod /mover.ko; while grep -q moves=1.p /proc/adelie; do :; done\n"
        "until rmmod mover 2>/dev/null; do :; done; done\n"
        "touch /run/stop; wait; rm /run/stop"
    )
    assert moves(running) == {}
    assert_healthy(running)


@pytest.mark.parametrize("mitigation", MITIGATIONS)
def test_each_mitigation_stays_in_force(boot, mitigation):
    cpu, args, claim, near = MITIGATIONS[mitigation]
    with boot(f"{args} adelie.period_ms=1", cpu) as guest:
        assert claim in guest.run("cat /sys/devices/system/cpu/vulnerabilities/*")
        for module, places in ("unmoved", 1), ("mover", 50):
            guest.run(f"rmmod mover || true; insmod /{module}.ko")
            assert (ask(guest, "calls"), ask(guest, "fixups")) == (CALLS, FIXUPS)
            # A kernel that preempts has no use for cond_resched().
            assert ask(guest, "shortcuts") == f"1 0 0 {'preempt=full' not in args:d}"
            if "preempt=full" not in args:
                # The probe spins without yielding.
                move_from_the_other_cpu(guest)
            assert numbers(guest, "spin", places) == numbers(guest, "brief", places) == [places, 0]
            assert numbers(guest, "stale", 100 if module == "unmoved" else 10_000) == [module == "mover"]
            assert numbers(guest, "long", 200 if module == "unmoved" else 60_000) == [module == "mover"]
        assert (numbers(guest, "where")[0] >= MODULE_AREA, report(guest)["entropy_bits"] <= 18) == (near, near)
        assert_healthy(guest)


def test_required_layer_refuses_a_module_that_stays(boot):
    with boot("xenveil.require=adelie") as guest:
        assert guest.attempt("insmod /unmoved.ko").status != 0
        assert "not loading mover, which xenveil.require= wants to move: it was not built to" in guest.run("dmesg")
        guest.run("insmod /mover.ko")
    refusal = "adelie is required but not in force"
    with pytest.raises(LabError, match=refusal), boot("xenveil.require=adelie adelie.period_ms=0"):
        pass
