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
 * Turns a panic during the seal into a power-off. The same failure would recur at
 * each boot, so on_crash = "restart" must not see a crash.
 */
static int __init power_off(struct notifier_block *block, unsigned long event, void *message)
{
	xen_reboot(SHUTDOWN_poweroff);
	return NOTIFY_DONE;
}

static struct notifier_block refusal __initdata = { .notifier_call = power_off };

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

	atomic_notifier_chain_register(&panic_notifier_list, &refusal);

	/* Call depth tracking writes thunks into hidden padding whenever a module loads. */
	if (cpu_feature_enabled(X86_FEATURE_CALL_DEPTH))
		panic("KHide: cannot be combined with call depth tracking; drop the =stuff mitigation options");

	/* Page poisoning turns init_on_free off, which leaves copies of modules in the slabs. */
	if (!want_init_on_free())
		panic("KHide: cannot be combined with page poisoning; drop page_poison= and debug_pagealloc=");

	expected = get_unaligned((u32 *)(CANARY_DATA + 4)) |
		   (0x01010101ULL * XEN_KHIDE_SHADOW_BYTE << 32);

	err = hide_core_text() ?: hide_dummies() ?: khide_call(XEN_KHIDE_seal, &op);
	if (err == -ENOSPC)
		panic("KHide: the kernel's code exceeds khide_memory; raise it in the guest's config");
	if (err)
		panic("KHide: Xen refused the kernel's code (%d); check the host's free memory and xl dmesg",
		      err);

	khide_hide_kernel_tables();

	if (READ_ONCE(*(u64 *)(CANARY_DATA + 4)) != expected)
		panic("KHide: sealed code does not read as its shadow");

	atomic_notifier_chain_unregister(&panic_notifier_list, &refusal);
	pr_info("kernel code is execute-only\n");
	return 0;
}
late_initcall(khide_seal);
