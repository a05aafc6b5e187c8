# SPDX-License-Identifier: GPL-2.0-only
obj-y += adelie.o
adelie-y := arena.o entry.o frames.o gates.o generation.o module.o mover.o stacks.o status.o unwind.o

# A tracer's callback may be in a module itself.
CFLAGS_REMOVE_frames.o := $(CC_FLAGS_FTRACE)
CFLAGS_REMOVE_unwind.o := $(CC_FLAGS_FTRACE)
