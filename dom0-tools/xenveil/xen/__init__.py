# SPDX-License-Identifier: MIT
"""The running host: Xen, its toolstack, and what they know of each guest."""
