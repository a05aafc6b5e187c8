// SPDX-License-Identifier: GPL-2.0-only
/*
 * Gives a module's functions a new order at each load. The module loader does the
 * rest as usual: it relocates, and sorts ORC, the exception table and the ftrace
 * sites.
 */

#include <linux/fgkaslr.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/slab.h>

#include "../../../../kernel/module/internal.h"

/* Padding each function to this size keeps the size in /proc/modules independent of their order. */
#define UNIT_ALIGN 16

static bool is_text(const Elf_Shdr *section)
{
	return (section->sh_flags & SHF_ALLOC) &&
	       section->sh_entsize >> SH_ENTSIZE_TYPE_SHIFT == MOD_TEXT;
}

static bool is_unit(const struct load_info *info, const Elf_Shdr *section)
{
	return is_text(section) && strstarts(info->secstrings + section->sh_name, ".text");
}

static void place(struct module *mod, struct load_info *info, unsigned int index)
{
	Elf_Shdr *section = &info->sechdrs[index];

	section->sh_entsize = module_get_offset_and_type(mod, MOD_TEXT, section, index);
	mod->mem[MOD_TEXT].size = ALIGN(mod->mem[MOD_TEXT].size, UNIT_ALIGN);
}

/* Lays the text out again, after layout_sections(). */
int fgkaslr_shuffle_module(struct module *mod, struct load_info *info)
{
	unsigned int *order, nr_units = 0;

	if (!fgkaslr_shuffled)
		return 0;

	order = kvcalloc(info->hdr->e_shnum, sizeof(*order), GFP_KERNEL);
	if (!order)
		return -ENOMEM;

	mod->mem[MOD_TEXT].size = 0;

	for (unsigned int i = 0; i < info->hdr->e_shnum; i++) {
		if (is_unit(info, &info->sechdrs[i])) {
			unsigned int other = get_random_u32_below(nr_units + 1);

			order[nr_units++] = order[other];
			order[other] = i;
		} else if (is_text(&info->sechdrs[i])) {
			place(mod, info, i);
		}
	}

	for (unsigned int i = 0; i < nr_units; i++)
		place(mod, info, order[i]);

	kvfree_sensitive(order, nr_units * sizeof(*order));
	return 0;
}
