# SPDX-License-Identifier: GPL-2.0-only
obj-y += redirect.o setup.o stubs.o

# It does not run where it is linked, and its jumps are written at boot.
OBJECT_FILES_NON_STANDARD_stubs.o := y
