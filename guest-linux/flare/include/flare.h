/* SPDX-License-Identifier: GPL-2.0-only */
/* FLARE, dummy mappings around the kernel's own: the hooks that the kernel calls. */

#ifndef _LINUX_FLARE_H
#define _LINUX_FLARE_H

#include <linux/types.h>

struct execmem_info;

/*
 * A flag for a vm area in the module range, from the bits that are left to the
 * architecture. Its dummies stay, and its owner replaces and flushes them.
 */
#define VM_OVER_DUMMIES	0x00100000

#ifdef CONFIG_XENVEIL_FLARE

/* Set before the kernel has page tables of its own, and never changes. */
extern bool flare_enabled;

/* The PMD_SIZE bytes of INT3 that every executable dummy maps. */
extern void *flare_code;

void flare_select(void);
void flare_place_regions(unsigned long start, unsigned long end, unsigned long direct_map_size,
			 unsigned long vmemmap_size);
void flare_init(void);
void flare_split_execmem(struct execmem_info *info);
void flare_finalize(void);

/*
 * Copies the dummies into a new top-level table. Linux clones only the entries from
 * the direct map upwards, and dummies lie below it too.
 */
void flare_clone_pgd(void *pgd);

/* Does this page-table entry, of any level, lead only to dummies? */
bool flare_is_dummy(unsigned long entry);

/* Returns the end of the part of the module range that holds code. */
unsigned long flare_code_end(void);

/* Removes the dummies from a new vmap area, whose @size includes its guard page. May sleep. */
int flare_make_way(unsigned long start, unsigned long size);
void flare_unmapped(unsigned long start, unsigned long end);

/* Call this before the first use of VM_OVER_DUMMIES. Later calls do nothing. */
int flare_unshare_code_tables(void);

/* Updates the dummies after the page at @address has changed its attributes or its size. */
void flare_follow(unsigned long address);

/*
 * Call the first two before memory below @end_pfn is added, and the last after any
 * has been added or removed.
 */
int flare_grow_direct_map(unsigned long end_pfn);
int flare_grow_vmemmap(unsigned long end_pfn);
void flare_hotplug_end(void);

#else

#define flare_enabled	false
#define flare_code	NULL
#define flare_code_end() MODULES_END

static inline void flare_select(void) {}
static inline void flare_place_regions(unsigned long start, unsigned long end,
				       unsigned long direct_map_size,
				       unsigned long vmemmap_size) {}
static inline void flare_init(void) {}
static inline void flare_split_execmem(struct execmem_info *info) {}
static inline void flare_finalize(void) {}
static inline void flare_clone_pgd(void *pgd) {}
static inline bool flare_is_dummy(unsigned long entry) { return false; }
static inline int flare_make_way(unsigned long start, unsigned long size) { return 0; }
static inline void flare_unmapped(unsigned long start, unsigned long end) {}
static inline int flare_unshare_code_tables(void) { return 0; }
static inline void flare_follow(unsigned long address) {}
static inline int flare_grow_direct_map(unsigned long end_pfn) { return 0; }
static inline int flare_grow_vmemmap(unsigned long end_pfn) { return 0; }
static inline void flare_hotplug_end(void) {}

#endif

#endif /* _LINUX_FLARE_H */
