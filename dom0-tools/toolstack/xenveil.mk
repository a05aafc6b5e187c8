# SPDX-License-Identifier: LGPL-2.1-only
# What xenveil adds to libxenguest.
OBJS-y += xg_dom_xenveil.o xg_khide.o
OBJS-y += $(addprefix kaslr/,cmdline.o entry.o errors.o image.o load.o place.o random.o record.o stub.o)

# The loader is no part of the library's interface.
kaslr/%.opic: CFLAGS += -fvisibility=hidden
