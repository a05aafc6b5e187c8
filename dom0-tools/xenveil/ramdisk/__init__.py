# SPDX-License-Identifier: MIT
"""Reads ramdisks, and makes those of guests and driver domains."""
