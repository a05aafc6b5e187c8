// SPDX-License-Identifier: GPL-2.0-only
/*
 * xenveil.require=LAYER,...: do not start init unless these are in force.
 * Stock xl ignores keys that it does not know, so only the guest can notice.
 */

#define pr_fmt(fmt) "xenveil: " fmt

#include <linux/adelie.h>
#include <linux/diversity.h>
#include <linux/fgkaslr.h>
#include <linux/flare.h>
#include <linux/init.h>
#include <linux/kernel.h>
#include <linux/khide.h>
#include <linux/khide-integrity.h>
#include <linux/printk.h>
#include <linux/reboot.h>
#include <linux/string.h>
#include <linux/xenveil.h>

#include <asm/lazarus.h>
#include <asm/setup.h>

static char required[COMMAND_LINE_SIZE] __initdata;

bool __init xenveil_requires(const char *layer)
{
	return parse_option_str(required, layer);
}

/* FLARE needs the list before the kernel builds its page tables. */
static int __init add_required(char *layers)
{
	if (layers && !xenveil_requires(layers)) {
		strlcat(required, layers, sizeof(required));
		strlcat(required, ",", sizeof(required));
	}

	return 0;
}
early_param("xenveil.require", add_required);

/* Early parameters do not include those from a bootconfig, which arrive only here. */
static int __init add_required_late(char *layers)
{
	add_required(layers);
	return 1;
}
__setup("xenveil.require=", add_required_late);

/* Returns how to bring the layer into force, or NULL if it is in force. */
static const char * __init remedy_for(const char *layer)
{
	if (!strcmp(layer, "kaslr"))
		return kaslr_enabled() ? NULL :
		       "boot the host into xenveil's Xen and set kaslr = \"base\"";

	if (!strcmp(layer, "fgkaslr"))
		return fgkaslr_shuffled ? NULL :
		       "boot the host into xenveil's Xen and set kaslr = \"function\"";

	if (!strcmp(layer, "diversity"))
		return diversity_require() ? NULL :
		       "build the kernel and its modules with CONFIG_XENVEIL_DIVERSITY=y";

	if (!strcmp(layer, "khide"))
		return khide_hides(_text) ? NULL :
		       "boot the host into xenveil's Xen and set khide = 1";

	if (!strcmp(layer, "lazarus"))
		return lazarus_enabled ? NULL :
		       "it needs CONFIG_XENVEIL_LAZARUS=y, a guest that is not PV, and no lazarus=off";

	if (!strcmp(layer, "flare"))
		return flare_enabled ? NULL :
		       "it needs CONFIG_XENVEIL_FLARE=y, a guest that is not PV, and no flare=off";

	if (!strcmp(layer, "adelie"))
		return adelie_require() ? NULL :
		       "it needs CONFIG_XENVEIL_ADELIE=y, a guest that is not PV, and no adelie.period_ms=0";

	/* Its seal is still to come, and powers the guest off if it fails. */
	if (!strcmp(layer, "integrity"))
		return khide_integrity ? NULL :
		       "boot the host into xenveil's Xen and set integrity = 1";

	return "this kernel has no such layer; it knows kaslr, fgkaslr, diversity, khide, lazarus, flare, adelie and integrity";
}

static int __init check_required(void)
{
	char *rest = required, *layer;
	bool refuse = false;

	while ((layer = strsep(&rest, ","))) {
		const char *remedy = *layer ? remedy_for(layer) : NULL;

		if (remedy) {
			pr_emerg("%s is required but not in force: %s\n",
				 layer, remedy);
			refuse = true;
		}
	}

	if (!refuse)
		return 0;

	/*
	 * Power off rather than panic, which on_crash = "restart" would turn into a
	 * loop. PVH has no power switch, but Xen powers off a guest whose CPUs all
	 * halt.
	 */
	if (kernel_can_power_off())
		kernel_power_off();
	else
		kernel_halt();

	panic("xenveil: cannot power off");
}
late_initcall_sync(check_required);
