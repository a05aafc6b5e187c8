# SPDX-License-Identifier: MIT
"""The loader's time on this machine, against a plain load of the same image."""

import tempfile
from pathlib import Path

from support import TOP
from xenveil.kernel import kernel_file
from xenveil_lab import Kernel
from xenveil_lab.common import tool

SCALES = (1, 2, 5, 10)


def _compile(program: Path, source: str) -> Path:
    """Compiles a program together with the loader, using the flags that Xen's tools are built with."""
    loader = TOP / "hv/kaslr-loader"
    tool(
        "gcc",
        "-O2",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        "-I",
        loader,
        "-o",
        program,
        TOP / source,
        *loader.glob("*.[cS]"),
    )
    return program


def _row(timer: Path, name: str, payload: bytes) -> None:
    plain, base, function, units = map(int, tool(timer, data=payload).split())
    shuffled = (
        f"{units:,} | {function / 1e6:.2f} | {function / plain:.2f} | {function / units:.0f}" if units else "| | |"
    )
    print(f"| {name} | {plain / 1e6:.2f} | {base / 1e6:.2f} | {base / plain:.3f} | {shuffled} |", flush=True)


def main() -> None:
    print("\nMilliseconds to load a decompressed kernel, natively.\n")
    print("| Kernel | Plain | `base` | Ratio | Units | `function` | Ratio | ns a unit |\n|---|" + "--:|" * 7)
    with tempfile.TemporaryDirectory() as scratch:
        timer = _compile(Path(scratch) / "timer", "tests/bench/timer.c")
        model = _compile(Path(scratch) / "model", "tests/native/shuffle.c")
        kernels = {
            name: kernel_file.read(Kernel(name).folder / "vmlinuz").kernel
            for name in ("debian-6.1", "debian-6.12", "xenveil")
        }
        for name, kernel in kernels.items():
            _row(timer, name, bytes(kernel.payload))
        for scale in SCALES:
            _row(timer, f"generated, {scale}x", tool(model, "write", str(scale * kernels["xenveil"].plan().nr_units)))
