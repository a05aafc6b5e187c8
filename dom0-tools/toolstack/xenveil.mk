# SPDX-License-Identifier: LGPL-2.1-only
# What xenveil adds to libxenguest.
OBJS-y += xg_dom_xenveil.o xg_khide.o
OBJS-y += xg_dom_unpacked.o xg_unpacked.o xg_unpacked_store.o
OBJS-y += $(addsuffix .o,$(basename $(wildcard kaslr/*.[cS])))

libxenguest.so.%: LDLIBS += -lxxhash

# The loader is no part of the library's interface.
kaslr/%.opic: CFLAGS += -fvisibility=hidden
