/* SPDX-License-Identifier: GPL-2.0-only */
/* Entries are plain words here, whatever their level: FLARE does not run on paravirtual tables. */

#ifndef _FLARE_PRIVATE_H
#define _FLARE_PRIVATE_H

#undef pr_fmt
#define pr_fmt(fmt) "FLARE: " fmt

#include <linux/flare.h>
#include <linux/mm.h>

enum { PTE_LEVEL, PMD_LEVEL, PUD_LEVEL, P4D_LEVEL, PGD_LEVEL };

/* The range in which one randomized region may lie. Dummies fill what the region leaves free. */
struct flare_zone {
	unsigned long start, end;

	/* The dummy tables of the PUD and P4D levels, which the whole zone shares. */
	u64 *puds, *p4ds;
};

enum { DIRECT_MAP_ZONE, VMALLOC_ZONE, VMEMMAP_ZONE, NR_ZONES };

/* The zones are empty if the memory regions are not randomized. */
extern struct flare_zone flare_zones[NR_ZONES];

static inline unsigned long size_at(int level)
{
	return PAGE_SIZE << 9 * level;
}

static inline unsigned int index_at(unsigned long address, int level)
{
	return (address >> (PAGE_SHIFT + 9 * level)) % PTRS_PER_PTE;
}

static inline u64 *table_of(u64 entry)
{
	return __va(entry & PTE_PFN_MASK);
}

static inline u64 entry_for(const u64 *table)
{
	return table ? __pa(table) | _KERNPG_TABLE : 0;
}

/* tables.c */
int flare_create_dummies(void);
int flare_protect_dummies(void);

/* Returns the entry of a read-only dummy that has the present, NX and global bits of @real. */
u64 flare_page_like(u64 real, int level);

/*
 * These return the entry of a dummy for an ordinary page of code or data, and a
 * shared page table that is full of such entries.
 */
u64 flare_page(bool code);
u64 *flare_pages(bool code);

u64 *flare_new_table(u64 fill, gfp_t gfp);
int flare_create_zone(struct flare_zone *zone, u64 pud);

/*
 * Returns the entry for @address at *@level. If the walk ends higher up, it returns
 * the entry there and updates *@level.
 */
u64 *flare_walk(unsigned long address, int *level);

/*
 * These add dummies to a range and remove them. They leave real mappings alone, and
 * the caller serializes them.
 */
int flare_pad(const struct flare_zone *zone, unsigned long start, unsigned long end);
int flare_clear(unsigned long start, unsigned long end, int level);
int flare_unshare(unsigned long start, unsigned long end);

/* mirror.c and vmap.c */
int flare_start_mirrors(void);
int flare_pad_vmap(void);

#endif /* _FLARE_PRIVATE_H */
