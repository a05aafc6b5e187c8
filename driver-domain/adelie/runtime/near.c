// SPDX-License-Identifier: GPL-2.0-only
/* Near windows: those in the module area, from which a direct jump reaches the kernel. */

#include <linux/flare.h>
#include <linux/random.h>
#include <linux/sizes.h>
#include <linux/vmalloc.h>

#include "private.h"

#define MAX_DRAWS	16

u64 adelie_near_places(void)
{
	return PFN_DOWN(flare_code_end() - MODULES_VADDR);
}

int adelie_prepare_near(void)
{
	return flare_unshare_code_tables();
}

/*
 * vmalloc takes the first gap at or above the address that we draw, and a process
 * can shape the gaps by loading BPF filters. So if the drawn address is taken, draw
 * again, up to MAX_DRAWS times.
 */
static struct vm_struct *draw_area(unsigned long size)
{
	for (int tries = 1;; tries++) {
		unsigned long page = get_random_u32_below(adelie_near_places() -
							  PFN_UP(2 * size + SZ_2M));
		unsigned long start = MODULES_VADDR + page * PAGE_SIZE;
		struct vm_struct *area = __get_vm_area_caller(size, VM_SPARSE | VM_OVER_DUMMIES, start,
							      flare_code_end(), adelie_open_near);

		if (!area || area->addr == (void *)start || tries == MAX_DRAWS)
			return area;
		free_flushed_vm_area(area);
	}
}

static int set_next_pte(pte_t *pte, unsigned long address, void *data)
{
	const pte_t **next = data;

	/* Setting the bit would take time, which would tell the page from a dummy. */
	native_set_pte(pte, flare_enabled ? pte_mkyoung(**next) : **next);
	++*next;
	return 0;
}

static int no_change(pte_t *pte, unsigned long address, void *data)
{
	return 0;
}

int adelie_open_near(struct adelie_window *window, const pte_t *ptes)
{
	unsigned long size = window->nr_pages * PAGE_SIZE;
	struct vm_struct *area = draw_area(size);

	if (!area)
		return -ENOMEM;

	/* Only allocating page tables can fail, so that is done before any page is mapped. */
	if (apply_to_page_range(&init_mm, (unsigned long)area->addr, size, no_change, NULL)) {
		free_flushed_vm_area(area);
		return -ENOMEM;
	}

	window->area = area;
	window->address = (unsigned long)area->addr;
	if (flare_enabled)
		bitmap_fill(window->cached, window->nr_pages);

	return apply_to_page_range(&init_mm, window->address, size, set_next_pte, &ptes);
}

static int take_pte(pte_t *pte, unsigned long address, void *data)
{
	struct adelie_window *window = data;

	if (pte_young(native_ptep_get_and_clear(pte)))
		__set_bit(PFN_DOWN(address - window->address), window->cached);
	return 0;
}

/* FLARE's dummies come back only at the release, as a lagging CPU has to fault here. */
void adelie_close_near(struct adelie_window *window)
{
	apply_to_existing_page_range(&init_mm, window->address, window->nr_pages * PAGE_SIZE,
				     take_pte, window);
}

void adelie_release_near(struct adelie_window *window)
{
	free_flushed_vm_area(window->area);
}
