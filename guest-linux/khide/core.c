// SPDX-License-Identifier: GPL-2.0-only
/* Finds out whether Xen wants KHide, and seals the core kernel. */

#include <linux/export.h>
#include <linux/flare.h>
#include <linux/ftrace.h>
#include <linux/init.h>
#include <linux/mm.h>
#include <linux/panic.h>
#include <linux/panic_notifier.h>
#include <linux/pfn.h>
#include <linux/unaligned.h>

#include <asm/cpufeature.h>
#include <asm/sections.h>

#include <xen/interface/sched.h>
#include <xen/xen-ops.h>

#include "private.h"

/* Skips the opcode of the MOVABS. */
#define CANARY_DATA	(khide_canary + 2)

bool khide_enabled __ro_after_init;
EXPORT_SYMBOL_GPL(khide_enabled);

void __init khide_detect(void)
{
	struct xen_khide_op op = {};

	khide_enabled = !khide_call(XEN_KHIDE_status, &op) &&
			op.u.status.state != XEN_KHIDE_STATE_off;
	if (khide_enabled)
		khide_detect_integrity();
}

bool khide_refuses(const char *feature)
{
	if (khide_enabled)
		pr_notice_ratelimited("%s is not possible while code is hidden; it needs khide = 0\n",
				      feature);
	return khide_enabled;
}

static int __init hide_core_text(void)
{
	struct khide_text text = {
		.start = _text,
		.end = (void *)PFN_ALIGN(_etext),
		.static_calls = __start_static_call_sites,
		.nr_static_calls = __stop_static_call_sites - __start_static_call_sites,
		.trampolines = __static_call_text_start,
		.trampolines_end = __static_call_text_end,
		.data = CANARY_DATA,
		.data_size = sizeof(u64),
	};
#ifdef CONFIG_DYNAMIC_FTRACE
	void * const ftrace_calls[] = { ftrace_call, ftrace_regs_call };

	text.other_calls = ftrace_calls;
	text.nr_other_calls = ARRAY_SIZE(ftrace_calls);
	text.fentries = __start_mcount_loc;
	text.nr_fentries = __stop_mcount_loc - __start_mcount_loc;
#endif
#ifdef CONFIG_JUMP_LABEL
	text.jumps = __start___jump_table;
	text.nr_jumps = __stop___jump_table - __start___jump_table;
#endif

	return khide_hide(&text);
}

/*
 * FLARE's executable dummies are hidden too. Otherwise their permissions in the EPT
 * would tell them from real code.
 */
static int __init hide_dummies(void)
{
	struct khide_text text = { .start = flare_code, .end = flare_code + PMD_SIZE };

	return flare_enabled ? khide_hide(&text) : 0;
}

/*
 * Turns a panic into a power-off. The same failure would recur at each boot, so
 * on_crash = "restart" must not see a crash.
 */
static int power_off(struct notifier_block *block, unsigned long event, void *message)
{
	xen_reboot(SHUTDOWN_poweroff);
	return NOTIFY_DONE;
}

void khide_give_up(const char *format, ...)
{
	static struct notifier_block refusal = { .notifier_call = power_off };
	va_list arguments;
	struct va_format reason = { format, &arguments };

	atomic_notifier_chain_register(&panic_notifier_list, &refusal);
	va_start(arguments, format);
	panic("KHide: %pV", &reason);
}

/*
 * The seal comes late, so that the patching at boot needs no hypercalls. It still
 * comes before the tables of patch sites in init memory are freed.
 */
static int __init khide_seal(void)
{
	struct xen_khide_op op = {};
	u64 expected;
	int err;

	if (!khide_enabled)
		return 0;

	/* Call depth tracking writes thunks into hidden padding whenever a module loads. */
	if (cpu_feature_enabled(X86_FEATURE_CALL_DEPTH))
		khide_give_up("cannot be combined with call depth tracking; drop the =stuff mitigation options");

	/* Page poisoning turns init_on_free off, which leaves copies of modules in the slabs. */
	if (!want_init_on_free())
		khide_give_up("cannot be combined with page poisoning; drop page_poison= and debug_pagealloc=");

	expected = get_unaligned((u32 *)(CANARY_DATA + 4)) |
		   (0x01010101ULL * XEN_KHIDE_SHADOW_BYTE << 32);

	/* With integrity the seal ends the right to run init code, so it has to wait. */
	err = hide_core_text() ?: hide_dummies() ?:
	      khide_integrity ? 0 : khide_call(XEN_KHIDE_seal, &op);
	if (err == -ENOSPC)
		khide_give_up("the kernel's code exceeds khide_memory; raise it in the guest's config");
	if (err)
		khide_give_up("Xen refused the kernel's code (%d); check the host's free memory and xl dmesg",
			      err);

	khide_hide_kernel_tables();

	if (READ_ONCE(*(u64 *)(CANARY_DATA + 4)) != expected)
		khide_give_up("sealed code does not read as its shadow");

	pr_info("kernel code is execute-only\n");
	return 0;
}
late_initcall(khide_seal);
