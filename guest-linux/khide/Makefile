# SPDX-License-Identifier: GPL-2.0-only
obj-y			+= asm.o core.o hide.o poke.o readable.o sites.o
obj-$(CONFIG_MODULES)	+= module.o
obj-y			+= scrub.o
