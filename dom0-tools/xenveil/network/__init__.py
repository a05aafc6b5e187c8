# SPDX-License-Identifier: MIT
"""dom0's part in the network of driver domains' clients: their addresses, their rules, and their reconnection."""
