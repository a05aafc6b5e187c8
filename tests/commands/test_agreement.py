# SPDX-License-Identifier: MIT
"""On generated configs, check says yes exactly when the real xl and libxl make the guest.

The configs leave out what check is documented to judge differently: slips that xl ignores in silence, faults that
only stop the running kernel, and faults that have no bearing on a layer.
"""

import json
import random
import re
import shlex

import pytest

from support import BUILD, tiny_kernels
from xenveil import LAYERS
from xenveil.commands import check

pytestmark = pytest.mark.xen

VENDORS = ("intel", "amd")
FOLDER = "/lab/agreement"
HISTORY = "/var/lib/xenveil/layouts/agreed-*.jsonl"
HOST_FILES = (
    "sys/hypervisor/type",
    "sys/hypervisor/version/major",
    "sys/hypervisor/version/minor",
    "sys/hypervisor/properties/features",
    "sys/hypervisor/properties/capabilities",
    "proc/cpuinfo",
)
HVM = {"type": "hvm", "vga": "none", "vnc": 0}
DISK_BOOT = {**HVM, "kernel": None}

# Changes to a sound config. Whether one is a fault depends on the rest of the config, and on the host.
TWISTS = [
    *({"kaslr": value} for value in ("yes", "Base", "", 1, ["base"], "base\x7f")),
    *({"khide": value} for value in ("on", "01", 2)),
    *(
        {"integrity": value, "khide": khide, "khide_memory": 8}
        for value, khide in ((1, 0), (1, None), ("on", 1), (0, 0))
    ),
    *({"khide_memory": value} for value in (0, 1025, "8M", " +08", str(8 - 2**64))),
    *({key: 1} for key in ("kalsr", "k_hide", "khide_mem", "fgkaslr", "flare", "kasan", "integrety")),
    *(
        {"device_model_args": [text]}
        for text in ("xenveil.khide=1", "xenveil.kaslr=function", "xenveil.khdie=1", "xenveil.kaslr", "kaslr=base")
    ),
    *({"type": value} for value in ("pv", "p", None)),
    *({"kernel": name} for name in ("distribution", "distribution", "fixed", "randomized")),
    *({"khide": 1, **conflict} for conflict in ({"hap": 0}, {"nestedhvm": 1}, {"altp2m": "external"}, {"altp2m": 1})),
    *({"switch": word} for word in ("nokaslr", "lazarus=off", "flare=0", "adelie.period_ms=0", "mem=18M")),
    *({"require": name} for name in (*LAYERS, "khdie")),
    # Debian's Xen has no shadow paging, so it refuses hap = 0 whatever the layers.
    {"kaslr": "base", "hap": 1},
    {"khide": 1, "altp2m": "disabled", "nestedhvm": 0, "hap": 1},
    {**HVM, "khide": 1, "altp2mhvm": 1},
    {**DISK_BOOT, "kaslr": "base"},
    *(
        {**HVM, "kaslr": "base", **firmware}
        for firmware in ({"bios": "ovmf"}, {"firmware": "uefi"}, {"bios_path_override": "/b"})
    ),
    {**HVM, "kaslr": None, "khide": None, "device_model_args": ["xenveil.kaslr=base"], "bios": "ovmf"},
    # These twists ask for kaslr, because without a key the stock builder would be the one to judge them.
    {"kaslr": "base", "pvshim": 1},
    *({"kaslr": "base", "kernel": name} for name in ("no-pvh", "elf", "truncated", "text", "missing")),
    *({"kaslr": "function", "memory": size} for size in (12, 19, 20, 22)),
]
# These twists may get as far as starting QEMU, which takes as long as ten other configs.
SLOW_TWISTS = [HVM, DISK_BOOT, {**HVM, "kaslr": "off", "khide": 1}, {**HVM, "kaslr": "base", "firmware": "bios"}]
# Each host gets these sound configs in every run.
CONTROLS = [{"kaslr": "function", "khide": khide, "require": "fgkaslr"} for khide in (0, 1)]
CONTROLS += [{"khide": 1, "integrity": 1, "khide_memory": 8, "require": "integrity"}]


def draw_config(rng, name, twist):
    keys = {
        "name": name,
        "type": "pvh",
        "memory": 32,
        # By default Xen's paging pool is in proportion to the memory, and too small for so little.
        "shadow_memory": 4,
        "kernel": "ours",
        "kaslr": rng.choice([None, "off", "base", "function", "function"]),
        "khide": rng.choice([None, None, 0, 1]),
        "khide_memory": 2,
        "require": rng.choice([None] * 8 + list(LAYERS)),
    }
    second = {} if twist in CONTROLS else rng.choice([{}, {}, rng.choice(TWISTS)])
    keys |= twist | ({} if twist.keys() & second.keys() else second)
    required, switch = keys.pop("require"), keys.pop("switch", "")
    if keys["kernel"]:
        keys["kernel"] = f"{FOLDER}/{keys['kernel']}"
        keys["cmdline"] = f"{switch} xenveil.require={required}" if required else switch
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items() if value is not None]
    return "".join(rng.sample(lines, len(lines)))


def draw_configs(vendor, long):
    """In the quick suite the hosts share the cheap twists. In the long one each host gets all, five times."""
    rng = random.Random(vendor)
    twists = CONTROLS + ((SLOW_TWISTS + TWISTS) * 5 if long else TWISTS[VENDORS.index(vendor) :: len(VENDORS)])
    return {f"agreed-{number}": draw_config(rng, f"agreed-{number}", twist) for number, twist in enumerate(twists)}


def create_each(host, configs):
    """Returns xl's status and output for each config. One script does it all, as each question to dom0 takes time."""
    script = "".join(
        f"printf %s {shlex.quote(config)} >{FOLDER}/cfg\n"
        f"if xl create -q -p -e {FOLDER}/cfg 2>&1; then echo @made; xl destroy {name} >/dev/null 2>&1 || exit\n"
        "else echo @refused; fi\n"
        for name, config in configs.items()
    )
    answers = re.findall(r"(?s)(.*?)@(made|refused)\n", host.run(script, timeout=60 + 10 * len(configs)))
    return {name: (word == "made", said) for name, (said, word) in zip(configs, answers, strict=True)}


def disagreement(report, made, said, mode):
    if report["ok"] != made:
        return "the verdicts differ"
    if made:
        drawn = [name for name in ("kaslr", "fgkaslr") if report["layers"][name]["result"] == "yes"]
        by_builder = drawn if drawn and not report["layers"]["kaslr"]["detail"] else []
        expected = {None: [], "base": ["kaslr"], "function": ["kaslr", "fgkaslr"]}[mode]
        return None if by_builder == expected else f"the builder's layout is {mode}"
    if not re.search("xenveil: |is a list|xc_dom_kernel_file", said):
        return "xl has failed for a reason that is not xenveil's"
    complaint = re.search(r"libxl__xenveil_check: xenveil: (.*)", said)
    if complaint and complaint[1] not in "\n".join(check.render(report)):
        return "check does not give libxl's reason"
    return None


@pytest.mark.parametrize("vendor", VENDORS)
def test_check_and_libxl_give_the_same_verdict(boot_host, make_host, tmp_path, long, vendor):
    kernels, path = tmp_path / "kernels", tmp_path / "guest.cfg"
    kernels.mkdir()
    tiny_kernels.write(kernels)
    configs = draw_configs(vendor, long)

    with boot_host(vendor, hvm=True) as host:
        host.run(f"mkdir {FOLDER}")
        try:
            for kernel in kernels.iterdir():
                host.put(f"{FOLDER}/{kernel.name}", kernel.read_bytes())
            support = json.loads(host.run("xenveil status --json"))["host"]
            texts = host.run("; echo @; ".join(f"cat /{name}" for name in HOST_FILES)).split("@\n")
            answers = create_each(host, configs)
            history = [json.loads(line) for line in host.run(f"cat {HISTORY}").splitlines()]
        finally:
            host.run(f"rm -rf {FOLDER} {HISTORY}")

    # check runs here, where it is fast, on a copy of what that dom0 says of itself.
    files = dict(zip(HOST_FILES, texts, strict=True))
    twin = make_host(support["khide"], files=files, toolstack=BUILD / "xen", integrity=support["integrity"])
    modes = {entry["name"]: entry["layout"]["mode"] for entry in history}
    faults, granted = [], set()
    for name, (made, said) in answers.items():
        path.write_text(configs[name].replace(FOLDER, str(kernels)))
        report = check.collect(path, None, twin)
        if fault := disagreement(report, made, said, modes.get(name)):
            faults.append("\n".join([f"=== {fault}", configs[name], f"xl: {said}", *check.render(report)]))
        granted |= {layer for layer, each in report["layers"].items() if made and each["requested"]}
    assert not faults, "\n".join(faults)

    # A run in which nearly every guest is refused would prove little.
    assert 0.1 < sum(made for made, _ in answers.values()) / len(answers) < 0.6
    assert granted >= {"kaslr", "fgkaslr"}
    assert ("khide" in granted) == ("integrity" in granted) == (vendor == "intel")
