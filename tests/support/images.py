# SPDX-License-Identifier: MIT
"""Takes bzImages apart and puts them together again, with other tools than xenveil's own."""

import io
import os
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile  # type: ignore[import-not-found]

from support import BUILD, TOP
from support.cache import cached

COMPRESSORS = {
    "gzip": "gzip -1 -n",
    "bzip2": "bzip2 -1",
    "lzma": "xz --format=lzma -0",
    "xz": "xz --check=crc32 -0",
    "lzo": "lzop -1",
    "lz4": "lz4 -l -1",
    "zstd": "zstd -1",
}


def _filter(command: str, data: bytes) -> bytes:
    def run() -> bytes:
        return subprocess.run([*command.split(), "-c"], input=data, capture_output=True, check=True).stdout

    # Several modules pack the whole kernel, and the slower compressions take seconds over it.
    if len(data) < 1 << 20 or command.startswith(("lz4", "lzop", "zstd")):
        return run()
    return (cached([command, data], lambda folder: (folder / "output").write_bytes(run())) / "output").read_bytes()


def _payload_range(image: bytes) -> tuple[int, int]:
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    return start, start + length


def our_kernel() -> bytes:
    return (BUILD / "guest/vmlinuz").read_bytes()


def payload(image: bytes) -> bytes:
    """Returns a bzImage's decompressed payload: the ELF file with its relocations."""
    start, end = _payload_range(image)
    return _filter("lz4 -d" if image[start] == 0x02 else "zstd -d", image[start : end - 4])


def elf_size(payload: bytes) -> int:
    return int(struct.unpack_from("<Q", payload, 40)[0] + 64 * struct.unpack_from("<H", payload, 60)[0])


def repack(image: bytes, payload: bytes, compression: str = "lz4", claimed_size: int | None = None) -> bytes:
    """Returns a bzImage with another payload. Only the domain builder can boot it, as it lacks the decompressor."""
    packed = _filter(COMPRESSORS[compression], payload)
    if compression != "gzip":
        packed += struct.pack("<I", claimed_size or len(payload))
    header = bytearray(image[: _payload_range(image)[0]])
    struct.pack_into("<I", header, 0x1F4, len(packed) // 16)
    struct.pack_into("<I", header, 0x24C, len(packed))
    return bytes(header) + packed


def with_plan_word(payload: bytes, index: int, value: int) -> bytes:
    changed = bytearray(payload)
    plan = ELFFile(io.BytesIO(payload)).get_section_by_name(".xenveil.plan")
    struct.pack_into("<I", changed, plan["sh_offset"] + 4 * index, value)
    return bytes(changed)


def write_unpacked(kernel: Path, output: Path) -> Path:
    """Writes the unpacked copy that the packages put beside a kernel."""
    command = sys.executable, "-B", TOP / "dom0-tools/packaging/write_unpacked.py", kernel, output
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(TOP / "dom0-tools")}, check=True)
    return output


def xenveil(*arguments: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run([BUILD / "bin/xenveil", *arguments], capture_output=True, text=True, **options)


def randomize(kernel: Path, output: Path, *options: str | Path) -> Path:
    done = xenveil("randomize", kernel, "-o", output, *options)
    assert done.returncode == 0, done.stderr
    return output
