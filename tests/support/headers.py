# SPDX-License-Identifier: MIT
"""Holds Python's copies of C definitions against their headers."""

import subprocess


def assert_facts(facts, *headers):
    source = "#define __XEN_TOOLS__\n"
    source += "".join(f'#include "{header}"\n' for header in ("stddef.h", "stdint.h", *headers))
    source += "".join(f'_Static_assert({fact} == {value}, "{fact}");\n' for fact, value in facts.items())
    compiled = subprocess.run("gcc -fsyntax-only -x c -".split(), input=source, text=True, capture_output=True)
    assert compiled.stderr == ""
