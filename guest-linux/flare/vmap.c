// SPDX-License-Identifier: GPL-2.0-only
/*
 * Dummies in the ranges that vmalloc hands out. They make way for each new area.
 *
 * In the module range they fill every free page, and come back when an area is
 * unmapped. Code goes into the lower half of that range and data into the upper, so
 * that NX changes at a fixed address. In the vmalloc range they are removed 2 MiB
 * at a time and never come back, since guard pages there must fault.
 */

#include <linux/execmem.h>
#include <linux/filter.h>
#include <linux/mutex.h>

#include "private.h"

#define MODULE_DATA_START	(MODULES_VADDR + MODULES_LEN / 2)

/* Held until the dummies that made way have left every TLB. */
static DEFINE_MUTEX(way_lock);

static bool in_modules(unsigned long address)
{
	return address >= MODULES_VADDR && address < MODULES_END;
}

static u64 *real_entry(unsigned long address, int level)
{
	int found = level;
	u64 *entry = flare_walk(address, &found);

	return found == level ? entry : NULL;
}

int __init flare_pad_vmap(void)
{
	struct flare_zone *zone = &flare_zones[VMALLOC_ZONE];
	u64 *pmds;

	BUILD_BUG_ON(!IS_ALIGNED(MODULE_DATA_START, PMD_SIZE));
	for (unsigned long address = MODULES_VADDR; address < MODULES_END; address += PMD_SIZE)
		*real_entry(address, PMD_LEVEL) = entry_for(flare_pages(address < MODULE_DATA_START));

	if (!zone->end)
		return 0;

	pmds = flare_new_table(entry_for(flare_pages(false)), GFP_KERNEL);
	if (!pmds)
		return -ENOMEM;

	return flare_create_zone(zone, entry_for(pmds)) ?: flare_pad(zone, zone->start, zone->end);
}

void __init flare_split_execmem(struct execmem_info *info)
{
	struct execmem_range *code = &info->ranges[EXECMEM_DEFAULT];
	struct execmem_range *data = &info->ranges[EXECMEM_MODULE_DATA];

	if (!flare_enabled)
		return;

	*data = *code;
	data->start += MODULE_DATA_START - MODULES_VADDR;
	code->end = MODULE_DATA_START;
}

unsigned long flare_code_end(void)
{
	return flare_enabled ? MODULE_DATA_START : MODULES_END;
}

#ifdef CONFIG_BPF_JIT
/* Overrides the size of the JIT's space, of which processes may fill half with their filters. */
u64 bpf_jit_alloc_exec_limit(void)
{
	return flare_code_end() - MODULES_VADDR;
}
#endif

/* Is the range free of dummies? It nearly always is, and then vmalloc() takes no lock of ours. */
static bool way_is_free(unsigned long start, unsigned long end)
{
	for (start &= PMD_MASK; start < end; start += PMD_SIZE) {
		int level = PMD_LEVEL;

		if (flare_is_dummy(READ_ONCE(*flare_walk(start, &level))))
			return false;
	}

	/* Whoever removed the dummies took the lock first, and may still be flushing the TLBs. */
	smp_rmb();
	return !mutex_is_locked(&way_lock);
}

int flare_make_way(unsigned long start, unsigned long size)
{
	unsigned long end = start + size;
	int err;

	if (!flare_enabled)
		return 0;

	/*
	 * The guard page gets its dummy back, but now in a table of its own, which
	 * vunmap() may write to.
	 */
	if (in_modules(start)) {
		guard(mutex)(&way_lock);
		err = flare_clear(start, end, PTE_LEVEL);
		flare_unmapped(err ? start : end - PAGE_SIZE, end);
		return err;
	}

	/* The page below a stack is its guard, whether or not an area owns it. */
	start -= PAGE_SIZE;
	if (!flare_zones[VMALLOC_ZONE].end || way_is_free(start, end))
		return 0;

	guard(mutex)(&way_lock);

	/*
	 * An area as large as Adelie's arena is cleared at the PUD level, or it would
	 * need a table for each GiB.
	 */
	return flare_clear(start, end, size < size_at(P4D_LEVEL) ? PMD_LEVEL : PUD_LEVEL);
}

int flare_unshare_code_tables(void)
{
	static bool done;
	int err;

	guard(mutex)(&way_lock);
	err = done || !flare_enabled ? 0 : flare_unshare(MODULES_VADDR, MODULE_DATA_START);
	done = !err;
	return err;
}

void flare_unmapped(unsigned long start, unsigned long end)
{
	if (!in_modules(start) || !flare_enabled)
		return;

	for (; start < end; start += PAGE_SIZE)
		WRITE_ONCE(*real_entry(start, PTE_LEVEL), flare_page(start < MODULE_DATA_START));
}
