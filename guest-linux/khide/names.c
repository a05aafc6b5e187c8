// SPDX-License-Identifier: GPL-2.0-only
/*
 * Hides kallsyms. Its names stand in the order of their addresses, which is the
 * secret of shuffling. Encrypting them would not do, since each lookup walks over
 * the names before its own, and anybody can ask for a list of all. So the names are
 * sorted and stay plain, and only the way from a symbol to its name is encrypted.
 */

#include <linux/slab.h>
#include <linux/unaligned.h>

#include "../../../../kernel/kallsyms_internal.h"
#include "private.h"

/* Where each symbol's name is, once the names are sorted. */
static u32 *name_offsets __ro_after_init;

/* scripts/kallsyms.c puts the markers right after the names, and the tokens after those. */
#define NAMES_SIZE	((u8 *)kallsyms_markers - kallsyms_names)
#define MARKERS_SIZE	((u8 *)kallsyms_token_table - (u8 *)kallsyms_markers)

unsigned int khide_name_offset(unsigned long symbol)
{
	return __khide_read(&name_offsets[symbol], sizeof(*name_offsets));
}

/* A name is its length, in one or two bytes of ULEB128, and its tokens. */
static __always_inline size_t size_of_name(const u8 *name)
{
	return name[0] & 0x80 ? 2 + (name[0] & 0x7f) + (name[1] << 7) : 1 + name[0];
}

/* Returns the sorted names for khide_hide_kallsyms(), or NULL without memory. */
u8 * __init khide_sort_names(void)
{
	const unsigned int count = kallsyms_num_syms;
	u8 *sorted = kvmalloc(NAMES_SIZE + KHIDE_BLOCK, GFP_KERNEL);
	u32 *offsets = kvmalloc(ALIGN(count * sizeof(u32), KHIDE_BLOCK), GFP_KERNEL);
	u32 at = 0;

	if (!sorted || !offsets) {
		kvfree(sorted);
		kvfree(offsets);
		return NULL;
	}

	for (unsigned int symbol = 0; symbol < count; symbol++) {
		offsets[symbol] = at;
		at += size_of_name(&kallsyms_names[at]);
	}

	at = 0;
	for (unsigned int rank = 0; rank < count; rank++) {
		u32 *offset = &offsets[get_unaligned_be24(&kallsyms_seqs_of_names[3 * rank])];
		const u8 *name = &kallsyms_names[*offset];
		size_t size = size_of_name(name);

		/* Most names take one step. What it copies too much, the next name overwrites. */
		for (size_t done = 0; done < size; done += KHIDE_BLOCK)
			__builtin_memcpy(&sorted[at + done], &name[done], KHIDE_BLOCK);
		*offset = at;
		at += size;
	}
	memset(&sorted[at], 0, NAMES_SIZE - at);

	khide_crypt_table(offsets, offsets + count, KERNEL_NONCE);
	name_offsets = offsets;
	return sorted;
}

/* At worst, a lookup that this interrupts prints a wrong name. */
void __init khide_hide_kallsyms(const u8 *sorted)
{
	memcpy((void *)kallsyms_names, sorted, NAMES_SIZE);
	memset((void *)kallsyms_markers, 0, MARKERS_SIZE);

	khide_crypt_table((void *)kallsyms_offsets, (void *)&kallsyms_offsets[kallsyms_num_syms],
			  KERNEL_NONCE);
	khide_crypt_table((void *)kallsyms_seqs_of_names,
			  (void *)&kallsyms_seqs_of_names[3 * kallsyms_num_syms], KERNEL_NONCE);
}
