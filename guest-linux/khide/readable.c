// SPDX-License-Identifier: GPL-2.0-only
/*
 * Counts the kernel pages that can be executed and still be read, such as JIT
 * output, and tells Xen for "xenveil status".
 */

#include <linux/adelie.h>
#include <linux/flare.h>
#include <linux/mm.h>
#include <linux/sizes.h>
#include <linux/workqueue.h>

#include "private.h"

static unsigned long count_range(unsigned long addr, unsigned long end)
{
	unsigned long pages = 0;

	while (addr < end) {
		unsigned int level;
		bool nx, rw;
		pte_t *pte = lookup_address_in_pgd_attr(pgd_offset_k(addr), addr, &level, &nx, &rw);
		unsigned long size = page_level_size(level);
		pmd_t *pmd = lookup_pmd_address(addr);

		if (pmd && flare_is_dummy(pmd_val(*pmd)))
			size = PMD_SIZE;
		else if (pte && pte_present(*pte) && !nx && pte_exec(*pte) &&
			 !flare_is_dummy(pte_val(*pte)) &&
			 !khide_hides((void *)adelie_home_of(addr)))
			pages += size / PAGE_SIZE;

		/* Stay below the last byte: the top level wraps around. */
		addr = min(addr | (size - 1), end - 1) + 1;
	}

	return pages;
}

static void report(struct work_struct *work)
{
	struct xen_khide_op op = {};

	/* Count later, when the init code has been freed. */
	if (system_state < SYSTEM_RUNNING) {
		khide_execmem_changed();
		return;
	}

	/*
	 * ptdump takes the same lock to walk these tables. The first MiB of the direct
	 * map holds the real-mode trampolines.
	 */
	mmap_write_lock(&init_mm);
	op.u.value = count_range(__START_KERNEL_map, MODULES_END) +
		     count_range(PAGE_OFFSET, PAGE_OFFSET + SZ_1M);
	mmap_write_unlock(&init_mm);

	khide_call(XEN_KHIDE_report, &op);
}

static DECLARE_DELAYED_WORK(report_work, report);

/* The count is delayed, because memory becomes executable only some time after it is allocated. */
void khide_execmem_changed(void)
{
	if (khide_enabled && system_state >= SYSTEM_SCHEDULING)
		schedule_delayed_work(&report_work, HZ / 4);
}
