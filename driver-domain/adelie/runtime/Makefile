# SPDX-License-Identifier: GPL-2.0-only
obj-y += adelie.o
adelie-y := arena.o entry.o frames.o gates.o generation.o land.o module.o mover.o near.o pins.o
adelie-y += round.o stacks.o state.o status.o tlb.o unwind.o use.o window.o

# A tracer's callback may be in a module itself.
CFLAGS_REMOVE_frames.o := $(CC_FLAGS_FTRACE)
CFLAGS_REMOVE_pins.o := $(CC_FLAGS_FTRACE)
CFLAGS_REMOVE_unwind.o := $(CC_FLAGS_FTRACE)
CFLAGS_REMOVE_use.o := $(CC_FLAGS_FTRACE)

offsets-header := ../../../../include/generated/adelie-offsets.h
always-y += $(offsets-header)
targets += offsets.s

$(obj)/$(offsets-header): $(obj)/offsets.s FORCE
	$(call filechk,offsets,__ADELIE_OFFSETS_H__)

$(obj)/entry.o $(obj)/land.o: $(obj)/$(offsets-header)
