# SPDX-License-Identifier: GPL-2.0-only
# Included by scripts/Makefile.build. It inserts NOPs into these assembly files, none of which relies on the distance
# between two instructions.

diversify-asm := clear_page_64 cmpxchg16b_emu copy_mc_64 copy_page_64 copy_user_64 copy_user_uncached_64 \
		 csum-copy_64 getuser hweight memcpy_64 memmove_64 memset_64 putuser
diversify-filter := $(srctree)/scripts/gcc-plugins/diversify/asm_nops.py

ifneq ($(DIVERSIFY_NOPS),off)
$(diversify-asm:%=arch/x86/lib/%.o): $(diversify-filter)
$(diversify-asm:%=arch/x86/lib/%.o): private cmd_as_o_S = \
	$(CPP) $(a_flags) -DDIVERSIFY_STAMP=$(DIVERSIFY_STAMP) -o $(tmp-target).s $(filter %.S,$^); \
	$(PYTHON3) -B $(diversify-filter) $(DIVERSIFY_SEED) $(DIVERSIFY_NOPS) $(tmp-target).s; \
	$(CC) $(filter-out -Wp%,$(a_flags)) -c -o $@ $(tmp-target).s; rm $(tmp-target).s $(cmd_objtool)
endif
