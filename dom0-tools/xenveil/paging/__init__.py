# SPDX-License-Identifier: MIT
"""What a guest's page tables show to a prober."""
