// SPDX-License-Identifier: GPL-2.0-only
/* Has Xen keep each module's constants, from before its first instruction until it is freed. */

#include <linux/mm.h>
#include <linux/module.h>

#include <asm/adelie-abi.h>

#include "../../../../kernel/module/internal.h"
#include "../khide/private.h"

#define CONSTANTS	(XEN_KHIDE_constant | XEN_KHIDE_transient)

/*
 * Adelie changes a module's keys with every move, so they cannot be among the
 * constants that Xen keeps. They get the first page of those to themselves.
 */
void khide_layout_constants(struct module *mod, struct load_info *info)
{
	if (!khide_integrity)
		return;

	mod->mem[MOD_RODATA].size += PAGE_SIZE;
	for (unsigned int i = 0; i < info->hdr->e_shnum; i++) {
		Elf_Shdr *section = &info->sechdrs[i];

		if (!(section->sh_flags & SHF_ALLOC) ||
		    section->sh_entsize >> SH_ENTSIZE_TYPE_SHIFT != MOD_RODATA)
			continue;

		if (!strcmp(info->secstrings + section->sh_name, ADELIE_KEYS_SECTION) &&
		    section->sh_size <= PAGE_SIZE)
			section->sh_entsize &= ~SH_ENTSIZE_OFFSET_MASK;
		else
			section->sh_entsize += PAGE_SIZE;
	}
}

/* Once a module's init has run, its loading cannot fail any more, so this room is promised. */
static size_t after_init_size(const struct module *mod)
{
	return PAGE_ALIGN(mod->mem[MOD_RO_AFTER_INIT].size);
}

void khide_protect_after_init(struct module *mod)
{
	int err;

	if (!khide_integrity || !after_init_size(mod))
		return;

	err = khide_hide_promised(mod->mem[MOD_RO_AFTER_INIT].base, after_init_size(mod),
				  CONSTANTS);
	if (err)
		panic("KHide: Xen refused the constants of %s (%d)", mod->name, err);
}

static int module_notify(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *mod = data;
	const struct module_memory *rodata = &mod->mem[MOD_RODATA];
	int err;

	if (state == MODULE_STATE_GOING && !khide_flags_at(mod->mem[MOD_RO_AFTER_INIT].base))
		khide_take_back(after_init_size(mod));

	if (state != MODULE_STATE_COMING)
		return NOTIFY_DONE;

	err = khide_hide_pages(rodata->base + PAGE_SIZE, PAGE_ALIGN(rodata->size) - PAGE_SIZE,
			       CONSTANTS) ?:
	      khide_promise(after_init_size(mod));
	if (err)
		pr_err("not loading %s, as Xen did not take its constants (%d): raise khide_memory in the guest's config\n",
		       mod->name, err);

	return notifier_from_errno(err);
}

static struct notifier_block module_block = { .notifier_call = module_notify, .priority = INT_MIN };

static int __init watch_modules(void)
{
	return khide_integrity ? register_module_notifier(&module_block) : 0;
}
early_initcall(watch_modules);
