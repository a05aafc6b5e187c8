# SPDX-License-Identifier: MIT
"""Each transformation, in the real compiler's output: there when it is on, and absent when it is off."""

import functools
import itertools
import random
import re
import subprocess

import pytest

from support import TOP

OFF = ("nops=off", "registers=off", "lift=off")
SEEDS = range(1, 9)
SOURCE = """
int a(int), b(int), c(int), tail(int), in_loop(int), setjmp(void *);
_Noreturn void die(void);

long mix(long *p) { return (p[0] * p[1] ^ p[2] * p[3]) + (p[0] + p[3]) * (p[1] - p[2]) * p[4]; }
int keep(int x) { return a(x) + x; }
int calls(int x) { x = c(b(a(x) + 1) + 2); if (x < 0) die(); return tail(x + 3); }
int loop(int n) { int sum = 0; for (int i = 0; i < n; i++) sum += in_loop(i); return sum; }
int sum(int *p, int n) { int s = 0; while (n--) s = s * 31 + *p++; return s; }
int twice(void *p) { return setjmp(p) + 1; }
void marked(void) { a(1); __asm__ volatile("hlt"); __builtin_unreachable(); }
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    """The plugin needs nothing of Linux. As a single unit it compiles in seconds, since GCC's headers are read once."""
    folder, path = TOP / "guest-linux/diversity", tmp_path_factory.mktemp("plugin") / "diversify.so"
    headers = subprocess.check_output(["gcc", "-print-file-name=plugin"], text=True).strip() + "/include"
    # GCC's headers forbid names that OpenSSL's header uses, so OpenSSL's comes first.
    includes = ["openssl/sha.h", *sorted(folder.glob("plugin/*.c"))]
    command = ["g++", "-shared", "-fPIC", "-fno-rtti", "-isystem", headers, "-I", folder, "-o", path, "-xc++", "-"]
    source = "".join(f'#include "{name}"\n' for name in includes)
    subprocess.run([*command, "-Wl,--no-as-needed", "-lcrypto"], input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def gcc(plugin, tmp_path_factory):
    """Compiles with these settings of the plugin, or without the plugin if the only setting is None."""
    folder = tmp_path_factory.mktemp("gcc")

    def run(*settings, seed=1, source=SOURCE, flags=("-S",), compiler="gcc", name="code.c"):
        (folder / "seed").write_bytes(seed if isinstance(seed, bytes) else b"%d" % seed)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source)
        command = [compiler, "-O2", "-fno-pie", folder / name, *flags]
        if settings != (None,):
            command += ["-fchecking", f"-fplugin={plugin}"]
            command += [f"-fplugin-arg-diversify-{each}" for each in (f"seed-file={folder}/seed", *settings)]
        command += [] if "-o" in flags else ["-o", "-"]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def functions(gcc):
    """Returns each function's instructions, labels and filler. Tests share the results, and must not change them."""

    @functools.cache
    def build(*settings, **options):
        done = gcc(*settings, **options)
        assert (done.returncode, done.stderr) == (0, "")
        bodies = re.findall(r"^(\w+):\n(.*?)\.cfi_endproc", done.stdout, re.M | re.S)
        kept = r"^(?:\t((?:[a-z]|\.skip).*)|(\.L\d+:))$"
        return {
            name: [" ".join("".join(line).split()) for line in re.findall(kept, body, re.M)] for name, body in bodies
        }

    return build


def is_padding(line):
    return line.startswith(("nop", "xchg %ax, %ax", ".skip"))


def is_lifted(body, callee):
    at = body.index(f"call {callee}")
    return body[at - 1].endswith(":") and body[at + 1].startswith("jmp .L")


def test_with_everything_off_the_code_is_gccs_own(gcc):
    assert gcc(*OFF).stdout == gcc(None).stdout != gcc().stdout


def test_nops_shift_the_code_and_change_nothing_else(functions):
    plain, builds = functions(None), [functions(*OFF, "nops=tuned", seed=seed) for seed in SEEDS]
    for name, body in plain.items():
        assert all([line for line in build[name] if not is_padding(line)] == body for build in builds)
        assert not any(map(is_padding, body))
        assert len({build[name][0] for build in builds}) >= 3


def test_tuned_nops_stay_out_of_loops_and_flat_ones_do_not(functions):
    def in_loop(body):
        end = max(at for at, line in enumerate(body) if re.match(r"j(?!mp)", line))
        return body[body.index(f"{body[end].split()[1]}:") : end]

    for seed in SEEDS:
        assert not any(map(is_padding, in_loop(functions("nops=tuned", seed=seed)["sum"])))
    assert sum(map(is_padding, in_loop(functions("nops=100")["sum"]))) >= 5


@pytest.mark.parametrize("percent", [10, 50, 100])
def test_flat_rate_is_the_rate(functions, percent):
    source = "void long_one(volatile int *p) {" + "*p = 1;" * 2000 + "}"
    body = functions(*OFF, f"nops={percent}", source=source)["long_one"]
    assert sum(map(is_padding, body)) == pytest.approx(20 * percent, abs=70)


def test_registers_differ_only_when_they_are_on(functions):
    for name in "mix", "keep":
        assert len({tuple(functions(*OFF, "registers=on", seed=seed)[name]) for seed in SEEDS}) >= 3
        assert len({tuple(functions(*OFF, seed=seed)[name]) for seed in SEEDS}) == 1


def test_calls_move_to_shuffled_stubs(functions):
    assert not any(is_lifted(functions(*OFF)["calls"], callee) for callee in "abc")
    orders = set()
    for seed in SEEDS:
        body = functions(*OFF, "lift=tuned", seed=seed)["calls"]
        assert all(is_lifted(body, callee) for callee in "abc")
        orders.add(tuple(line for line in body if line.startswith("call")))
    assert len(orders) >= 3


def test_calls_that_must_stay(functions):
    built = functions(*OFF, "lift=all")
    assert built["calls"][-1] == "call die"
    assert "jmp tail" in built["calls"]
    assert [built[name] for name in ("twice", "marked")] == [functions(None)[name] for name in ("twice", "marked")]


def test_call_in_a_loop_is_lifted_only_on_request(functions):
    assert is_lifted(functions(*OFF, "lift=all")["loop"], "in_loop")
    bodies = [functions(seed=seed)["loop"] for seed in SEEDS]
    assert not any(is_lifted(body, "in_loop") for body in bodies)
    assert len({body[body.index("call in_loop") + 1] for body in bodies}) >= 3


def test_choices_depend_on_the_seed_the_file_and_the_function_alone(functions):
    def calls(**options):
        return [re.sub(r"\.L\d+", "label", line) for line in functions(**options)["calls"]]

    fewer = "\n".join(line for line in SOURCE.splitlines() if not line.startswith(("long mix", "int keep")))
    assert calls() == calls(source=fewer) == calls(name="folder/code.c") == calls(seed=b"\xef\xbb\xbf 1\r\n")
    assert calls(seed=2) != calls() != calls(name="other.c")


def test_first_byte_of_a_function_has_its_line(gcc, tmp_path):
    for seed in SEEDS:
        assert gcc(seed=seed, flags=("-g1", "-c", "-o", tmp_path / "code.o")).returncode == 0
        assert subprocess.check_output(["addr2line", "-se", tmp_path / "code.o", "0"]) == b"code.c:5\n"


def test_seed_is_not_in_the_output(gcc):
    output = gcc(seed=b"5eed5eed5eed5eed", flags=("-S", "-g3", "-fverbose-asm", "-frecord-gcc-switches")).stdout
    assert ("diversify" in output, "5eed5eed" in output) == (True, False)


@pytest.mark.parametrize(
    ("settings", "seed", "words"),
    [
        (["nops=101"], 1, "use nops=tuned|off|1..100"),
        (["nops"], 1, "unknown setting"),
        (["lift=on"], 1, "lift=tuned|all|off"),
        (["registers=1"], 1, "registers=on|off"),
        (["seed=1"], 1, "unknown setting"),
        (["fresh-seed"], 1, "give either"),
        (["seed-file=/no/seed"], 1, "No such file"),
        (["seed-file=/dev/zero"], 1, "up to 64 hex digits in UTF-8"),
        ([], "c0ffee".encode("utf-16"), "up to 64 hex digits in UTF-8"),
        ([], b"f" * 65, "up to 64 hex digits"),
        ([], b"c0 ffee", "not one word"),
        ([], b"", "it is empty"),
        ([], b" \r\n", "it is empty; put 64 random hex digits there"),
    ],
)
def test_bad_argument_stops_the_compiler(gcc, settings, seed, words):
    done = gcc(*settings, seed=seed)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


def test_another_gcc_is_told_so(gcc):
    done = gcc(compiler="gcc-11")
    assert done.returncode == 1
    assert re.search(r"built for another GCC, 12\S* of \d+, than this 11.*rebuild the plugin", done.stderr), done.stderr


def test_fresh_seed_differs_every_time(plugin):
    command = ["gcc", "-O2", f"-fplugin={plugin}", "-fplugin-arg-diversify-fresh-seed", "-S", "-xc", "-", "-o", "-"]
    assert len({subprocess.check_output(command, input=SOURCE, text=True) for _ in range(2)}) == 2


def random_program(generator):
    """Calls, loops, switches, cold paths, arguments on the stack and longjmp, with a checksum of it all."""

    def expression(callees, depth=2):
        if not depth or generator.random() < 0.2:
            return generator.choice(["x", "y", "z", str(generator.randrange(99))])
        if callees and generator.random() < 0.4:
            return f"{generator.choice(callees)}({', '.join(expression(callees, 0) for _ in range(8))})"
        return f"({expression(callees, depth - 1)} {generator.choice('+-*^|')} {expression(callees, depth - 1)})"

    forms = [
        "x += {};",
        "if ({} & 1) y ^= {}; else z -= {};",
        "if (__builtin_expect({} % 5 == 0, 0)) z += rare({});",
        "for (unsigned i = 0; i < 2; i++) y += {} + i;",
        "switch ({} % 6) {{ case 0: x++; case 1: y = {}; break; case 2: z--; case 3: x *= 3; case 4: z = {}; }}",
        "if ({} % 97 == 0) {{ sum += x; longjmp(back, 1); }}",
        "if ({} % 7 == 0) return {};",
    ]
    lines = ["#include <setjmp.h>\n#include <stdio.h>\ntypedef unsigned U; jmp_buf back; U sum;"]
    lines.append("__attribute__((cold, noinline)) U rare(U x) { return sum += x; }")
    for number in range(30):
        callees = [f"f{each}" for each in range(number // 10 * 10)][-10:]
        body = (generator.choice(forms).format(*(expression(callees) for _ in range(3))) for _ in range(5))
        head = f"__attribute__((noinline)) U f{number}(U x, U y, U z, U a, U b, U c, U d, U e)"
        lines.append(f"{head} {{ {' '.join(body)} return x + y + z + d + e; }}")
    rounds = "".join(f"if (!setjmp(back)) sum += f{number}(i, sum, 3, 4, 5, 6, 7, 8);" for number in range(30))
    return "\n".join(
        [*lines, f'int main(void) {{ static U i; for (; i < 50; i++) {{ {rounds} }} printf("%u", sum); }}']
    )


@pytest.mark.parametrize(
    "flags", ["-O0", "-O2 -g", "-Os -fno-omit-frame-pointer", "-O3 -fcf-protection -fexceptions -mindirect-branch=keep"]
)
def test_random_programs_compute_the_same(gcc, tmp_path, long, flags):
    for seed in range(10 if long else 1):
        source, results = random_program(random.Random(f"{flags}{seed}")), []
        for number, settings in enumerate([[None], [], ["nops=50", "lift=all"]]):
            program = tmp_path / str(number)
            command = (*flags.split(), "-no-pie", "-c", "-o", f"{program}.o")
            done = gcc(*settings, seed=seed, source=source, flags=command)
            assert done.returncode == 0, done.stderr
            subprocess.run(["gcc", "-no-pie", "-o", program, f"{program}.o"], check=True)
            results.append(subprocess.check_output([program]))
        assert all(one == other != b"" for one, other in itertools.pairwise(results))
