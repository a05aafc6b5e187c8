# SPDX-License-Identifier: LGPL-2.1-only
# What xenveil adds to libxl.
OBJS-y += $(patsubst %.c,%.o,$(wildcard libxl_xenveil_*.c xenveil/*.c))

# The rules that libxl shares with xl and "xenveil check" are no part of its interface.
xenveil/%.opic: CFLAGS += -fvisibility=hidden
