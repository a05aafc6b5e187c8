# SPDX-License-Identifier: MIT
"""All that a guest can read of its own memory, beside where its kernel's code really is."""

import json
import struct
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np  # type: ignore[import-not-found]
from numpy.typing import NDArray  # type: ignore[import-not-found]

from xenveil.elf import KERNEL_MAP, Elf
from xenveil.kernel import kernel_file
from xenveil.kernel.shuffle import Shuffle
from xenveil.paging.page_tables import PageTables
from xenveil.paging.ranges import MODULES_END, MODULES_START, SLOT
from xenveil.xen.layouts import LayoutRecord
from xenveil_lab import Guest, Host

PAGE = 4096
STT_FUNC = 2
LOW_HALF = 0xFFFFFFFF
# Code pages read as these, so they hold no table.
NOP_WORD = 0x90909090
# The tables of offsets: their bounds, the words in a row, and how many of those lead to code.
RELATIVE_TABLES = {
    "ORC": ("__start_orc_unwind_ip", "__stop_orc_unwind_ip", 1, 1),
    "ksymtab": ("__start___ksymtab", "__stop___ksymtab_gpl", 3, 1),
    "exceptions": ("__start___ex_table", "__stop___ex_table", 3, 2),
    "bugs": ("__start___bug_table", "__stop___bug_table", 3, 1),
    "jumps": ("__start___jump_table", "__stop___jump_table", 4, 2),
    "static calls": ("__start_static_call_sites", "__stop_static_call_sites", 2, 1),
}

Words: TypeAlias = NDArray[np.uint32]


def fetch(host: Host, command: str) -> bytes:
    """Returns what a command in dom0 prints, however long and binary it is."""
    with tempfile.TemporaryDirectory() as folder:
        host.run(f"{command} >fetched", 1800)
        host.get("fetched", Path(folder, "fetched"))
        host.run("rm fetched")
        return Path(folder, "fetched").read_bytes()


class Linked:
    """A kernel as it was linked."""

    def __init__(self, folder: Path):
        self.elf = Elf((folder / "vmlinux").read_bytes())
        self.kernel = kernel_file.read(folder / "vmlinuz").kernel
        named = [(self.elf.symbol_name(symbol), symbol) for symbol in self.elf.symbols]
        self.symbols = {name: symbol.value for name, symbol in named}
        self.text = range(self.symbols["_text"], self.symbols["_etext"])
        # The size of each function, by its address.
        self.functions = {
            symbol.value: symbol.size
            for name, symbol in named
            if symbol.info & 15 == STT_FUNC and symbol.value in self.text and not name.startswith("__pfx_")
        }
        self.image = self.kernel.load(0)

    def between(self, first: str, last: str) -> bytes:
        return bytes(self.image[self.symbols[first] - self.text.start : self.symbols[last] - self.text.start])

    @cached_property
    def address_taken(self) -> set[int]:
        """The addresses that the kernel's data holds, or that its code loads in order to store them."""
        lists = range(self.symbols["__start_mcount_loc"], self.symbols["__stop_mcount_loc"])
        blacklist = range(self.symbols["__start_kprobe_blacklist"], self.symbols["__stop_kprobe_blacklist"])
        wide, _, narrow = self.kernel.relocations()
        places = (place | ~LOW_HALF & (1 << 64) - 1 for place in (*wide, *narrow))
        offsets = (place - self.text.start for place in places if place not in lists and place not in blacklist)
        taken = {int.from_bytes(self.image[at : at + 4], "little") | KERNEL_MAP for at in offsets}
        # The pointers of PCI's quirks are relative ones.
        quirks = next(section for section in self.elf.sections if section.name == ".pci_fixup")
        rows = struct.iter_unpack("<12xi", self.elf.data[quirks.offset : quirks.offset + quirks.size])
        return taken | {quirks.address + 16 * row + 12 + hook for row, (hook,) in enumerate(rows)}


class Dump:
    """The memory of a guest with kaslr = "function". dom0 reads it through the same p2m as Xen's emulator does."""

    def __init__(self, guest: Guest, linked: Linked):
        self.linked = linked
        start = guest.run("grep 'Kernel code' /proc/iomem").split("-")[0]
        self.physical = int(start, 16)
        pages = int(str(guest.settings["memory"])) * 256
        # The guest runs again before the slow way out of dom0, or RCU would report a stall.
        dump = f"xl pause {guest.domid}; dom0-probe dump {guest.domid} {pages:x}; xl unpause {guest.domid}"
        self.bytes = fetch(guest.host, f"({dump})")
        record = guest.host.run(f"cat /var/lib/xen/userdata-d.{guest.domid}.*.xenveil-layout")
        layout = LayoutRecord.parse(json.loads(record))
        self.base = linked.text.start + layout.virtual_offset
        self._shuffle = Shuffle(linked.kernel.plan(), layout.seed)

    def running(self, linked_address: int) -> int:
        """Returns where something that was linked at this address is in the guest."""
        return self.base + self._shuffle.shuffled(linked_address - self.linked.text.start)

    def between(self, first: str, last: str) -> bytes:
        """Returns the guest's bytes between two symbols of its data."""
        start, end = (self.linked.symbols[name] - self.linked.text.start + self.physical for name in (first, last))
        return self.bytes[start:end]

    def read_tables(self) -> dict[str, set[int]]:
        """Returns the addresses that each of the image's tables has, for a reader who takes its bytes as they are."""
        offsets = memoryview(self.between("kallsyms_offsets", "kallsyms_relative_base")).cast("i")
        found = {"kallsyms": {self.base - 1 - offset for offset in offsets}}
        for name, (start, end, row, columns) in RELATIVE_TABLES.items():
            words, first = memoryview(self.between(start, end)).cast("i"), self.running(self.linked.symbols[start])
            found[name] = {first + 4 * index + word for index, word in enumerate(words) if index % row < columns}
        return found

    @cached_property
    def _tables(self) -> tuple[PageTables, int]:
        root = (self.linked.symbols["init_top_pgt"] - self.linked.text.start + self.physical) // PAGE
        return PageTables(lambda frames: [self.bytes[f * PAGE : (f + 1) * PAGE] for f in frames], [root]), root

    def read(self, address: int, size: int) -> bytes:
        tables, root = self._tables
        frames = (tables.translate(root, at) or 0 for at in range(address & -PAGE, address + size, PAGE))
        return b"".join(self.bytes[frame * PAGE : (frame + 1) * PAGE] for frame in frames)[address % PAGE :][:size]

    @cached_property
    def _virtual(self) -> Words:
        """For each frame, the low half of its address in the image or in a module, or else of its direct mapping."""
        low = np.arange(len(self.bytes) // PAGE, dtype=np.uint32) * np.uint32(PAGE)
        image = slice(self.physical // PAGE, (self.physical + self.linked.kernel.size) // PAGE)
        low[image] += np.uint32(self.base - self.physical & LOW_HALF)
        tables, root = self._tables
        for slot in range(MODULES_START, MODULES_END, SLOT):
            for page in tables.pages(root, slot):
                low[page.frame] = page.address & LOW_HALF
        return low

    @cached_property
    def _words(self) -> list[Words]:
        """Every 32-bit word that says anything, with its place and the word after it. Places are even."""
        found = []
        for skew in 0, 2:
            words = np.frombuffer(self.bytes, np.uint32, len(self.bytes) // 4 - 1, skew)
            (index,) = np.nonzero((words[:-1] != 0) & (words[:-1] != NOP_WORD))
            found.append((words[index], (4 * index + skew).astype(np.uint32), words[index + 1]))
        return [np.concatenate(column) for column in zip(*found, strict=True)]

    @cached_property
    def encodings(self) -> dict[str, tuple[Words, Words]]:
        """For each way in which Linux stores an address: the places of the words, and the low halves they stand for."""
        words, places, following = self._words
        base, is_wide = np.uint32(self.base & LOW_HALF), following == LOW_HALF
        return {
            "64-bit": (places[is_wide], words[is_wide]),
            "32-bit": (places[~is_wide], words[~is_wide]),
            "relative to the word": (places, words + self._virtual[places // PAGE] + places % np.uint32(PAGE)),
            "relative to the base": (places, words + base),
            "negated and relative to the base": (places, base + ~words),
        }

    def find(self, addresses: list[int], encoding: str) -> set[int]:
        """Returns those of the addresses that some word stands for."""
        wanted = np.array([address & LOW_HALF for address in addresses], dtype=np.uint32)
        values = self.encodings[encoding][1]
        values = values[(values >= wanted.min()) & (values <= wanted.max())]
        return {address for address, found in zip(addresses, np.isin(wanted, values), strict=True) if found}
