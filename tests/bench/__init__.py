# SPDX-License-Identifier: MIT
"""make bench: each figure beside its control, in the same run. docs/performance.md has the method."""
