// SPDX-License-Identifier: GPL-2.0-only
/*
 * The arena is the part of the vmalloc range in which far windows get their
 * addresses. Each of them has a GiB to itself and brings its own page tables, so
 * that a move allocates nothing and leaves nothing behind.
 */

#include <linux/random.h>
#include <linux/sizes.h>
#include <linux/vmalloc.h>

#include <asm/pgalloc.h>
#include <asm/tlb.h>

#include "private.h"

/*
 * The vmalloc range has 32 TiB. The arena is in its middle, since vmalloc() fills
 * the range from below and per-CPU areas fill it from above.
 */
#define ARENA_OFFSET	(4 * SZ_1T)
#define ARENA_SIZE	(24 * SZ_1T)

static unsigned long arena;
static pud_t *puds[ARENA_SIZE / P4D_SIZE];
static DECLARE_BITMAP(taken, ARENA_SIZE / PUD_SIZE);

/* This window maps one read-only page as writable, until adelie_protect() is called. */
static struct adelie_window hatch = { .nr_pages = 1 };

static pud_t *pud_at(unsigned long address)
{
	return puds[(address - arena) / P4D_SIZE] + pud_index(address);
}

/* The size of the page tables that a window needs at its worst alignment. */
static size_t ptes_size(const struct adelie_window *window)
{
	return (DIV_ROUND_UP(window->nr_pages - 1, PTRS_PER_PTE) + 1) * PAGE_SIZE;
}

int adelie_init_far(struct adelie_window *window)
{
	window->pmds = (pmd_t *)get_zeroed_page(GFP_KERNEL);
	window->ptes = alloc_pages_exact(ptes_size(window), GFP_KERNEL | __GFP_ZERO);

	return window->pmds && window->ptes ? 0 : -ENOMEM;
}

void adelie_free_far(struct adelie_window *window)
{
	/* ptdump may be walking these tables, and this lock waits for it. */
	mmap_read_lock(&init_mm);
	free_page((unsigned long)window->pmds);
	if (window->ptes)
		free_pages_exact(window->ptes, ptes_size(window));
	mmap_read_unlock(&init_mm);
}

static unsigned long draw_address(unsigned long size, unsigned long alignment)
{
	for (;;) {
		unsigned long offset = get_random_u64() % roundup_pow_of_two(ARENA_SIZE) & -alignment;

		if (offset < ARENA_SIZE && offset % PUD_SIZE + size <= PUD_SIZE &&
		    !__test_and_set_bit(offset / PUD_SIZE, taken))
			return arena + offset;
	}
}

static unsigned int tables_in_use(const struct adelie_window *window)
{
	return DIV_ROUND_UP(pte_index(window->address) + window->nr_pages, PTRS_PER_PTE);
}

/* Nothing was at the address, so no TLB needs to be flushed. */
void adelie_open_far(struct adelie_window *window, const pte_t *ptes)
{
	/* A stack is aligned to its size, because the unwinder finds its ends by rounding. */
	unsigned long address = draw_address(window->nr_pages * PAGE_SIZE,
					     pte_write(*ptes) ? THREAD_SIZE : PAGE_SIZE);

	window->address = address;
	memcpy(window->ptes + pte_index(address), ptes, window->nr_pages * sizeof(*ptes));
	for (unsigned int i = 0; i < tables_in_use(window); i++)
		window->pmds[pmd_index(address) + i] =
			native_make_pmd(__pa(window->ptes + i * PTRS_PER_PTE) | _KERNPG_TABLE);

	/* A CPU that walks through the new entry must find the tables below it filled. */
	smp_wmb();
	native_set_pud(pud_at(address),
		       native_make_pud(__pa(window->pmds) | (_KERNPG_TABLE & ~_PAGE_ACCESSED)));
}

notrace bool adelie_page_is_dirty(const struct adelie_window *window, unsigned int page)
{
	return pte_dirty(ptep_get(window->ptes + pte_index(window->address) + page));
}

/*
 * A CPU sets the accessed bit of an entry before it caches it. Those bits start
 * clear, so they tell which few pages have to be flushed.
 */
void adelie_close_far(struct adelie_window *window)
{
	pte_t *ptes = window->ptes + pte_index(window->address);

	window->tables_cached = pud_young(native_pudp_get_and_clear(pud_at(window->address)));
	if (window->tables_cached) {
		for (unsigned int i = 0; i < window->nr_pages; i++)
			if (pte_young(native_ptep_get_and_clear(&ptes[i])))
				__set_bit(i, window->cached);
	} else {
		memset(ptes, 0, window->nr_pages * sizeof(*ptes));
	}

	memset(window->pmds + pmd_index(window->address), 0, tables_in_use(window) * sizeof(pmd_t));
}

void adelie_flush_far_tables(const struct adelie_window *window)
{
	for (unsigned int i = 0; i < tables_in_use(window); i++)
		adelie_flush_tables((window->address & PMD_MASK) + i * PMD_SIZE);
}

void adelie_release_far(struct adelie_window *window)
{
	__clear_bit((window->address - arena) / PUD_SIZE, taken);
}

/* Preemption is off while the hatch is open, so it is used under this PCID alone. */
static void set_hatch(pte_t pte)
{
	native_set_pte(hatch.ptes + pte_index(hatch.address), pte);
	invlpg(hatch.address);
}

/* Returns a writable alias of @read_only, which is valid on this CPU until adelie_protect(). */
void *adelie_unprotect(const void *read_only)
{
	pte_t pte = mk_pte(vmalloc_to_page(read_only), PAGE_KERNEL);

	lockdep_assert_held(&adelie_lock);
	preempt_disable();
	set_hatch(pte);
	return (void *)hatch.address + offset_in_page(read_only);
}

void adelie_protect(void)
{
	set_hatch(native_make_pte(0));
	preempt_enable();
}

static int reserve(void)
{
	unsigned long start = ALIGN(VMALLOC_START + ARENA_OFFSET, P4D_SIZE);
	struct vm_struct *area = __get_vm_area_caller(ARENA_SIZE, VM_SPARSE, start,
						      start + ARENA_SIZE + PAGE_SIZE,
						      adelie_create_arena);

	if (!area)
		return -ENOMEM;

	for (unsigned int i = 0; i < ARRAY_SIZE(puds); i++) {
		unsigned long address = start + i * P4D_SIZE;
		p4d_t *p4d = p4d_alloc(&init_mm, pgd_offset_k(address), address);

		puds[i] = p4d ? pud_alloc(&init_mm, p4d, address) : NULL;
		if (!puds[i]) {
			free_vm_area(area);
			return -ENOMEM;
		}
	}

	WRITE_ONCE(arena, start);
	return 0;
}

/* Creates the arena when the first moving module is loaded. Later calls do nothing. */
int adelie_create_arena(void)
{
	pte_t none = native_make_pte(0);
	int err;

	if (hatch.address)
		return 0;

	err = arena ? 0 : reserve();
	err = err ?: adelie_init_far(&hatch);
	if (err) {
		adelie_free_far(&hatch);
		hatch.pmds = NULL;
		hatch.ptes = NULL;
	} else {
		adelie_open_far(&hatch, &none);
	}

	return err;
}

u64 adelie_arena_places(void)
{
	return ARENA_SIZE / PAGE_SIZE;
}

void *adelie_stack_of(const void *address)
{
	unsigned long start = READ_ONCE(arena);

	return start && (unsigned long)address - start < ARENA_SIZE ?
	       PTR_ALIGN_DOWN((void *)address, THREAD_SIZE) : NULL;
}
