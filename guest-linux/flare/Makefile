# SPDX-License-Identifier: GPL-2.0-only
obj-y += mirror.o setup.o tables.o vmap.o
