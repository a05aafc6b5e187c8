# SPDX-License-Identifier: MIT
"""The throwaway guests of 'xenveil selftest'."""
