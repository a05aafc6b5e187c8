# SPDX-License-Identifier: MIT
"""Kernel files, their symbols, and the logs that they print."""
