# SPDX-License-Identifier: GPL-2.0-only
obj-y += adelie.o
adelie-y := arena.o entry.o frames.o gates.o generation.o module.o mover.o stacks.o state.o status.o
adelie-y += unwind.o

# A tracer's callback may be in a module itself.
CFLAGS_REMOVE_frames.o := $(CC_FLAGS_FTRACE)
CFLAGS_REMOVE_unwind.o := $(CC_FLAGS_FTRACE)

offsets-header := ../../../../include/generated/adelie-offsets.h
always-y += $(offsets-header)
targets += offsets.s

$(obj)/$(offsets-header): $(obj)/offsets.s FORCE
	$(call filechk,offsets,__ADELIE_OFFSETS_H__)

$(obj)/entry.o: $(obj)/$(offsets-header)
