# SPDX-License-Identifier: MIT
"""The one place for the version of the command, the wheel and the Debian packages."""

VERSION = "0.1.0"
