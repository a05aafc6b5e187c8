// SPDX-License-Identifier: GPL-2.0-only
/* Hides each module before its first instruction runs, until it is freed. */

#include <linux/ftrace.h>
#include <linux/mm.h>
#include <linux/module.h>

#include "private.h"

static int hide_module_text(struct module *mod, enum mod_mem_type type)
{
	void *start = mod->mem[type].base;
	struct khide_text text = {
		.start = start,
		.end = start + PAGE_ALIGN(mod->mem[type].size),
		.flags = XEN_KHIDE_transient,
		.static_calls = mod->static_call_sites,
		.nr_static_calls = mod->num_static_call_sites,
		.trampolines = start,
		.trampolines_end = start + mod->mem[type].size,
#ifdef CONFIG_JUMP_LABEL
		.jumps = mod->jump_entries,
		.nr_jumps = mod->num_jump_entries,
#endif
#ifdef CONFIG_FTRACE_MCOUNT_RECORD
		/* ftrace has sorted these sites, unless it has failed and patches nothing more. */
		.fentries = mod->ftrace_callsites,
		.nr_fentries = ftrace_is_dead() ? 0 : mod->num_ftrace_callsites,
#endif
	};

	return mod->mem[type].size ? khide_hide(&text) : 0;
}

static int module_notify(struct notifier_block *nb, unsigned long state, void *data)
{
	struct module *mod = data;
	int err;

	if (state != MODULE_STATE_COMING)
		return NOTIFY_DONE;

	khide_hide_module_symbols(mod);

	err = hide_module_text(mod, MOD_TEXT) ?: hide_module_text(mod, MOD_INIT_TEXT);
	if (err)
		pr_err("not loading %s, as Xen did not hide it (%d): %s\n", mod->name, err,
		       err == -ENOSPC ? "raise khide_memory in the guest's config" :
					"check the host's free memory");

	return notifier_from_errno(err);
}

/* This notifier runs last, after those of jump labels and static calls have patched the module. */
static struct notifier_block module_nb = {
	.notifier_call = module_notify,
	.priority = INT_MIN,
};

static int __init watch_modules(void)
{
	return khide_enabled ? register_module_notifier(&module_nb) : 0;
}
early_initcall(watch_modules);
