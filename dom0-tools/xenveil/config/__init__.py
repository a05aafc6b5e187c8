# SPDX-License-Identifier: MIT
"""A guest's config, in xl's syntax or libvirt's, and what it would put in force."""
