// SPDX-License-Identifier: GPL-2.0-only
/*
 * A mirror is a set of dummies that repeats the shape of the image, the direct map
 * or vmemmap over the whole range in which it may lie, and that follows when the
 * shape changes. An attacker who probes the range learns the real region's position
 * modulo the period of the repetition, and no more.
 */

#include <linux/memblock.h>
#include <linux/spinlock.h>

#include <asm/sections.h>
#include <asm/setup.h>
#include <asm/tlbflush.h>

#include "private.h"

struct mirror {
	struct flare_zone *zone;
	unsigned long start;
	unsigned int bytes_per_frame;
	unsigned long hotplug_end_pfn;

	/*
	 * Both count PUD entries. @size is how many are kept for the real region.
	 * @period is a power of two, so that one table can repeat the pattern.
	 */
	unsigned long size, period;
};

static struct mirror mirrors[] = {
	{ .zone = &flare_zones[DIRECT_MAP_ZONE], .bytes_per_frame = PAGE_SIZE },
	{ .zone = &flare_zones[VMEMMAP_ZONE], .bytes_per_frame = sizeof(struct page) },
};

#define for_each_mirror(mirror) \
	for (struct mirror *mirror = mirrors; mirror < mirrors + ARRAY_SIZE(mirrors); mirror++)

/* Guards the dummies of the PMD and PTE levels. */
static DEFINE_SPINLOCK(shape_lock);
static bool dummy_split;

/* Guards the upper levels, and the size and period of each mirror. */
static DEFINE_MUTEX(layout_lock);
static bool started;

static bool is_shared(const u64 *ptes)
{
	return ptes == flare_pages(false) || ptes == flare_pages(true);
}

static u64 *follow_page(u64 *ptes, unsigned int index, u64 real)
{
	u64 wanted = flare_page_like(real, PTE_LEVEL);

	if (ptes[index] == wanted)
		return ptes;

	if (is_shared(ptes)) {
		u64 *own = flare_new_table(ptes[0], GFP_ATOMIC | __GFP_NOWARN);

		if (!own) {
			pr_warn_once("out of memory: a dummy differs from what it stands for\n");
			return ptes;
		}
		ptes = own;
	}

	WRITE_ONCE(ptes[index], wanted);
	return ptes;
}

/*
 * Returns what the PMD entry @dummy must become to look like @real, of whose pages
 * only those from @first to @last have changed.
 */
static u64 follow_slot(u64 dummy, u64 real, unsigned int first, unsigned int last)
{
	u64 *ptes = table_of(dummy);

	if (!(real & _PAGE_PRESENT) || (real & _PAGE_PSE))
		return flare_page_like(real, PMD_LEVEL);

	if (!dummy || (dummy & _PAGE_PSE)) {
		dummy_split |= !!dummy;
		ptes = flare_pages(!(*table_of(real) & _PAGE_NX));
		first = 0;
		last = PTRS_PER_PTE - 1;
	}

	for (; first <= last; first++)
		ptes = follow_page(ptes, first, READ_ONCE(table_of(real)[first]));

	/* The table must be filled before the caller stores the entry that points to it. */
	smp_wmb();
	return entry_for(ptes);
}

static void follow_image(unsigned long address)
{
	u64 *slots = (u64 *)level2_kernel_pgt;
	unsigned int first = pmd_index((unsigned long)_text), last = pmd_index(_brk_end - 1);
	unsigned int period = last - first + 1, real = pmd_index(address), page = pte_index(address);
	unsigned int twin = real >= period ? real - period : real + period;
	u64 dummy;

	if (twin >= PTRS_PER_PMD)
		return;

	dummy = follow_slot(slots[twin], READ_ONCE(slots[real]), page, page);
	if (dummy == slots[twin])
		return;

	for (unsigned int slot = real % period; slot < PTRS_PER_PMD; slot += period)
		if (slot != real)
			WRITE_ONCE(slots[slot], dummy);
}

static u64 real_slot(unsigned long address)
{
	int level = PMD_LEVEL;
	u64 *entry = flare_walk(address, &level);

	return level == PMD_LEVEL ? READ_ONCE(*entry) : 0;
}

static void follow_region(const struct mirror *mirror, unsigned long address, unsigned int last_page)
{
	u64 pud = READ_ONCE(mirror->zone->puds[pud_index(address)]), *dummy;

	if (!pud)
		return;

	dummy = table_of(pud) + pmd_index(address);
	WRITE_ONCE(*dummy, follow_slot(*dummy, real_slot(address), pte_index(address), last_page));
}

/* Returns whether a large dummy became small ones. */
static bool follow(unsigned long address)
{
	guard(spinlock_irqsave)(&shape_lock);
	dummy_split = false;

	if (address >= (unsigned long)_text && address < ALIGN(_brk_end, PMD_SIZE))
		follow_image(address);

	for_each_mirror(mirror)
		if (address - mirror->start < mirror->period * PUD_SIZE)
			follow_region(mirror, address, pte_index(address));

	return dummy_split;
}

void flare_follow(unsigned long address)
{
	/*
	 * No TLB may hold a large and a small entry for the same dummy. A flush is safe
	 * here, since the code that split the real page has just flushed too.
	 */
	if (READ_ONCE(started) && follow(address))
		flush_tlb_all();
}

/* Removes the dummies from all addresses that the region needs for memory below @end_pfn. */
static int grow(struct mirror *mirror, unsigned long end_pfn)
{
	u64 *puds = mirror->zone->puds;
	unsigned long size = DIV_ROUND_UP(ALIGN(end_pfn, PAGES_PER_SECTION) * mirror->bytes_per_frame,
					  PUD_SIZE);
	unsigned long period = min(roundup_pow_of_two(size), PTRS_PER_PUD);
	int err;

	if (size > period)
		pr_warn_once("memory ends beyond what the dummies can repeat, and shows its base\n");

	size = max(size, period);
	if (size <= mirror->size)
		return 0;

	err = flare_clear(mirror->start + mirror->size * PUD_SIZE, mirror->start + size * PUD_SIZE,
			  PUD_LEVEL);
	if (err)
		return err;

	guard(spinlock_irqsave)(&shape_lock);
	for (unsigned long i = mirror->period; i < period; i++)
		WRITE_ONCE(puds[pud_index(mirror->start + i * PUD_SIZE)], 0);
	mirror->size = size;
	mirror->period = period;
	return 0;
}

static int copy_shape(const struct mirror *mirror, unsigned long start)
{
	u64 *dummy = &mirror->zone->puds[pud_index(start)];
	int level = PMD_LEVEL;

	flare_walk(start, &level);
	if (level != PMD_LEVEL) {
		/* Memory was removed. The table is not freed, as CPUs may have cached it. */
		WRITE_ONCE(*dummy, 0);
	} else if (!*dummy) {
		u64 *pmds = flare_new_table(0, GFP_KERNEL);

		if (!pmds)
			return -ENOMEM;
		/* A CPU that walks through the new entry must find the table zeroed. */
		smp_store_release(dummy, entry_for(pmds));
	}

	for (unsigned long slot = start; slot < start + PUD_SIZE; slot += PMD_SIZE) {
		guard(spinlock_irqsave)(&shape_lock);
		follow_region(mirror, slot, PTRS_PER_PTE - 1);
	}

	return 0;
}

static int repeat(const struct mirror *mirror)
{
	const struct flare_zone *zone = mirror->zone;
	unsigned int first = pud_index(mirror->start);
	int err = 0;

	for (unsigned long i = 0; !err && i < mirror->period; i++)
		err = copy_shape(mirror, mirror->start + i * PUD_SIZE);

	for (unsigned int i = mirror->period; i < PTRS_PER_PUD; i++)
		WRITE_ONCE(zone->puds[(first + i) % PTRS_PER_PUD],
			   zone->puds[(first + i % mirror->period) % PTRS_PER_PUD]);

	return err ?: flare_pad(zone, zone->start, mirror->start) ?:
	       flare_pad(zone, mirror->start + mirror->size * PUD_SIZE, zone->end);
}

int flare_start_mirrors(void)
{
	int err = 0;

	guard(mutex)(&layout_lock);
	WRITE_ONCE(started, true);

	for (unsigned long slot = (unsigned long)_text; slot < _brk_end; slot += PMD_SIZE)
		flare_follow(slot);

	mirrors[0].start = PAGE_OFFSET;
	mirrors[1].start = VMEMMAP_START;
	for_each_mirror(mirror)
		if (!err && mirror->zone->end)
			err = flare_create_zone(mirror->zone, 0) ?:
			      grow(mirror, max(max_pfn_mapped, mirror->hotplug_end_pfn)) ?:
			      repeat(mirror);

	return err;
}

#ifdef CONFIG_MEMORY_HOTPLUG
static int grow_for_hotplug(struct mirror *mirror, unsigned long end_pfn)
{
	guard(mutex)(&layout_lock);
	mirror->hotplug_end_pfn = max(mirror->hotplug_end_pfn, end_pfn);

	return mirror->period ? grow(mirror, end_pfn) : 0;
}

int flare_grow_direct_map(unsigned long end_pfn)
{
	return grow_for_hotplug(&mirrors[0], end_pfn);
}

int flare_grow_vmemmap(unsigned long end_pfn)
{
	return grow_for_hotplug(&mirrors[1], end_pfn);
}

void flare_hotplug_end(void)
{
	guard(mutex)(&layout_lock);
	for_each_mirror(mirror)
		if (mirror->period && repeat(mirror))
			pr_warn("out of memory: the dummies do not cover the memory that was added\n");

	if (started)
		flush_tlb_all();
}
#endif
