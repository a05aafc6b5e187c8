# SPDX-License-Identifier: GPL-2.0-only
obj-y += redirect.o setup.o stubs.o

# objtool cannot follow the stubs, which do not run where they are linked and get their jumps only at boot.
OBJECT_FILES_NON_STANDARD_stubs.o := y
