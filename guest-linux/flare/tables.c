// SPDX-License-Identifier: GPL-2.0-only
/* The dummy pages and tables, and how they go into the kernel's tables and out again. */

#include <linux/set_memory.h>
#include <linux/string.h>

#include <asm/text-patching.h>
#include <asm/tlbflush.h>

#include "private.h"

#define VISIBLE_FLAGS	(_PAGE_PRESENT | _PAGE_NX | _PAGE_GLOBAL)

void *flare_code __ro_after_init;
static void *zeroes __ro_after_init;
static u64 *page_tables[2] __ro_after_init;

/* Each dummy page and table has this value in page->private. None of them is ever freed. */
#define MARK		((unsigned long)&flare_code)

static int top_level(void)
{
	return pgtable_l5_enabled() ? PGD_LEVEL : P4D_LEVEL;
}

static void *allocate(unsigned int order, gfp_t gfp)
{
	struct page *page = alloc_pages(gfp, order);

	if (!page)
		return NULL;

	set_page_private(page, MARK);
	return page_address(page);
}

bool flare_is_dummy(unsigned long entry)
{
	unsigned long pfn = PHYS_PFN(entry & PTE_PFN_MASK);

	return flare_enabled && (entry & _PAGE_PRESENT) && pfn_valid(pfn) &&
	       page_private(pfn_to_page(pfn)) == MARK;
}

u64 flare_page_like(u64 real, int level)
{
	if (!(real & _PAGE_PRESENT))
		return 0;

	return __pa(real & _PAGE_NX ? zeroes : flare_code) | (real & VISIBLE_FLAGS) |
	       _PAGE_ACCESSED | (level == PMD_LEVEL ? _PAGE_PSE : 0);
}

u64 flare_page(bool code)
{
	return flare_page_like(pgprot_val(code ? PAGE_KERNEL_ROX : PAGE_KERNEL_RO), PTE_LEVEL);
}

u64 *flare_pages(bool code)
{
	return page_tables[code];
}

u64 *flare_new_table(u64 fill, gfp_t gfp)
{
	u64 *table = allocate(0, gfp);

	return table ? memset64(table, fill, PTRS_PER_PTE) : NULL;
}

int __init flare_create_dummies(void)
{
	flare_code = allocate(PMD_ORDER, GFP_KERNEL);
	zeroes = allocate(PMD_ORDER, GFP_KERNEL);
	if (!flare_code || !zeroes)
		return -ENOMEM;

	memset(flare_code, INT3_INSN_OPCODE, PMD_SIZE);
	memset(zeroes, 0, PMD_SIZE);
	page_tables[false] = flare_new_table(flare_page(false), GFP_KERNEL);
	page_tables[true] = flare_new_table(flare_page(true), GFP_KERNEL);

	return page_tables[false] && page_tables[true] ? 0 : -ENOMEM;
}

/*
 * The dummy pages become read-only in the direct map, because a write there would
 * put code at every dummy address.
 */
int flare_protect_dummies(void)
{
	return set_memory_ro((unsigned long)flare_code, PTRS_PER_PTE) ?:
	       set_memory_ro((unsigned long)zeroes, PTRS_PER_PTE);
}

int flare_create_zone(struct flare_zone *zone, u64 pud)
{
	zone->puds = flare_new_table(pud, GFP_KERNEL);
	if (!zone->puds || !pgtable_l5_enabled())
		return zone->puds ? 0 : -ENOMEM;

	zone->p4ds = flare_new_table(entry_for(zone->puds), GFP_KERNEL);
	return zone->p4ds ? 0 : -ENOMEM;
}

static bool is_table(u64 entry)
{
	return (entry & (_PAGE_PRESENT | _PAGE_PSE)) == _PAGE_PRESENT;
}

u64 *flare_walk(unsigned long address, int *level)
{
	u64 *entry = (u64 *)init_top_pgt + pgd_index(address), value;
	int at = top_level();

	for (; at > *level && is_table(value = READ_ONCE(*entry)); at--)
		entry = table_of(value) + index_at(address, at - 1);

	*level = at;
	return entry;
}

/* Each address space has its own copy of the top level, so an entry there is set in all of them. */
static void set_entry(u64 *entry, u64 value, int level)
{
	struct page *page;

	/* A CPU that walks through the new entry must find its table filled. */
	smp_store_release(entry, value);
	if (level < top_level())
		return;

	spin_lock(&pgd_lock);
	list_for_each_entry(page, &pgd_list, lru)
		WRITE_ONCE(*(u64 *)(page_address(page) + offset_in_page(entry)), value);
	spin_unlock(&pgd_lock);
}

void flare_clone_pgd(void *pgd)
{
	unsigned int first = pgd_index(flare_zones[DIRECT_MAP_ZONE].start);

	if (first)
		memcpy((pgd_t *)pgd + first, init_top_pgt + first,
		       (KERNEL_PGD_BOUNDARY - first) * sizeof(pgd_t));
}

/* Gives an empty or a shared entry a table of its own, with the same mappings. */
static int unshare(u64 *entry, int level)
{
	/* Reclaim must do no I/O here, because I/O may need a vmap area itself. */
	u64 *table = (u64 *)get_zeroed_page(GFP_NOIO);

	if (!table)
		return -ENOMEM;

	/*
	 * A huge ioremap() may free this PMD table, so it must be set up like one of
	 * Linux's own.
	 */
	if (level == PUD_LEVEL && !pagetable_pmd_ctor(virt_to_ptdesc(table))) {
		free_page((unsigned long)table);
		return -ENOMEM;
	}

	if (*entry)
		copy_page(table, table_of(*entry));
	set_entry(entry, entry_for(table), level);
	return 0;
}

/* This works with last bytes, since the last entry of the top level ends at address 0. */
static unsigned long entry_end(unsigned long address, unsigned long end, int level)
{
	return min(address | (size_at(level) - 1), end - 1) + 1;
}

static u64 padding_at(const struct flare_zone *zone, unsigned long address, int level)
{
	if (level == PUD_LEVEL)
		return zone->puds[index_at(address, level)];

	return entry_for(level == P4D_LEVEL ? zone->puds : zone->p4ds);
}

static int pad_table(const struct flare_zone *zone, u64 *table, int level, unsigned long address,
		     unsigned long end)
{
	unsigned long next;
	int err = 0;

	for (; !err && address < end; address = next) {
		u64 *entry = table + index_at(address, level);
		bool is_real = *entry && !flare_is_dummy(*entry);

		next = entry_end(address, end, level);
		if (!is_real && next - address == size_at(level)) {
			set_entry(entry, padding_at(zone, address, level), level);
		} else if (level > PUD_LEVEL) {
			err = is_real ? 0 : unshare(entry, level);
			err = err ?: pad_table(zone, table_of(*entry), level - 1, address, next);
		}
	}

	return err;
}

int flare_pad(const struct flare_zone *zone, unsigned long start, unsigned long end)
{
	return pad_table(zone, (u64 *)init_top_pgt, top_level(), start, end);
}

struct clearing {
	int level;
	bool tables_changed, pages_changed;
};

static int clear_table(struct clearing *job, u64 *table, int level, unsigned long address,
		       unsigned long end)
{
	unsigned long next;
	int err = 0;

	for (; !err && address < end; address = next) {
		u64 *entry = table + index_at(address, level);
		bool is_dummy = flare_is_dummy(*entry);

		next = entry_end(address, end, level);
		if (is_dummy) {
			*(level == PTE_LEVEL ? &job->pages_changed : &job->tables_changed) = true;
			if (level == job->level)
				set_entry(entry, 0, level);
			else
				err = unshare(entry, level);
		}
		if (!err && level > job->level && is_table(*entry))
			err = clear_table(job, table_of(*entry), level - 1, address, next);
	}

	return err;
}

int flare_clear(unsigned long start, unsigned long end, int level)
{
	struct clearing job = { level };
	int err = clear_table(&job, (u64 *)init_top_pgt, top_level(), start, end);

	/* INVLPG would leave the old tables in the paging caches of other PCIDs. */
	if (job.tables_changed)
		flush_tlb_all();
	else if (job.pages_changed)
		flush_tlb_kernel_range(start, end);

	return err;
}

/* Gives each PMD entry of the range a table of its own, and leaves the dummies in it. */
int flare_unshare(unsigned long start, unsigned long end)
{
	int err = 0;

	for (; !err && start < end; start += PMD_SIZE) {
		int level = PMD_LEVEL;
		u64 *entry = flare_walk(start, &level);

		if (flare_is_dummy(*entry))
			err = unshare(entry, level);
	}

	flush_tlb_all();
	return err;
}
