# SPDX-License-Identifier: MIT
"""One module for each command, with its add_arguments(), its run() and its report. options.py has what they share."""
