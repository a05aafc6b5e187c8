// SPDX-License-Identifier: GPL-2.0-only
/*
 * Checks that each module is diversified. An external module may not be, if the
 * plugin did not load into its compiler.
 */

#define pr_fmt(fmt) "xenveil: " fmt

#include <linux/cache.h>
#include <linux/diversity.h>
#include <linux/module.h>
#include <linux/xenveil.h>

static bool required __ro_after_init;
static bool exempted;

bool diversity_in_force(void)
{
	return DIVERSIFIED && !exempted;
}

bool __init diversity_require(void)
{
	required = true;
	return diversity_in_force();
}

int diversity_check_module(const struct module *mod, bool diversified)
{
	if (diversified)
		return 0;

	pr_warn("module %s is not diversified%s; rebuild it with the kernel's compiler\n",
		mod->name, required ? ", which xenveil.require= forbids" : "");

	if (required)
		return -ENOEXEC;

	exempted = true;
	xenveil_report();
	return 0;
}
