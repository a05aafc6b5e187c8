# SPDX-License-Identifier: GPL-2.0-only
obj-y			+= asm.o core.o hide.o poke.o readable.o sites.o
obj-$(CONFIG_MODULES)	+= module.o
obj-y			+= scrub.o
obj-y			+= aes.o cipher.o tables.o
obj-$(CONFIG_KALLSYMS)	+= names.o

# ftrace reads its records, and its tracers unwind, through this file.
CFLAGS_REMOVE_cipher.o	= $(CC_FLAGS_FTRACE)
