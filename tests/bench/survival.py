# SPDX-License-Identifier: MIT
"""Prints how much of one build's code an attacker can know from other builds."""

from collections import Counter

from support import BUILD
from support.census import Census
from support.survival import Gadgets, measure, predicted, survivors


def column(builds: list[Gadgets]) -> dict[str, str]:
    total = sum(len(build.by_address) for build in builds) // len(builds)
    in_large = sum(len(build.by_offset) for build in builds) // len(builds)
    cells = {"Gadgets in a build": f"{total:,}"}
    for least in range(2, len(builds) + 1):
        cells[f"At one address in {least} or more builds"] = f"{survivors((b.by_address for b in builds), least):,}"
    cells["And in one function"] = f"{survivors((b.by_address_and_function for b in builds), len(builds)):,}"
    for least in sorted({2, len(builds)}):
        count = survivors((build.by_offset for build in builds), least)
        cells[f"At one offset in {least} or more builds"] = f"{count:,} ({count / in_large:.2%})"
    cells["Predicted behind a return address"] = f"{predicted(builds):.1%}"
    for name, count in ("ORC", builds[0].in_orc), ("any readable table", builds[0].in_any_table):
        cells[f"Located by {name}"] = f"{count:,} ({count / total:.1%})"
    return cells


def report_undiversified() -> None:
    functions = Census(BUILD / "guest/vmlinux").functions
    sizes = Counter[str]()
    for function in functions:
        sizes[function.name[0]] += 0 if function.diversified else function.size
    print(f"\nNot diversified, of the guest kernel's {sum(each.size for each in functions):,} bytes in functions:\n")
    print("| Source | Bytes |\n|---|--:|")
    for name, size in (*(+sizes).most_common(), ("All", sizes.total())):
        print(f"| {name} | {size:,} |")


def main() -> None:
    plain, default = column(measure("plain")), column(measure("default"))
    print("\nGadgets in small kernels, each built with another seed.\n")
    print("| | Without the plugin | Default |\n|---|--:|--:|")
    for name in plain:
        print(f"| {name} | {plain[name]} | {default[name]} |")
    report_undiversified()
