// SPDX-License-Identifier: GPL-2.0-only
/* A generation is one more mapping of a module's code, with a key of its own. */

#include <linux/flare.h>
#include <linux/khide.h>
#include <linux/khide-integrity.h>
#include <linux/random.h>
#include <linux/set_memory.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include <asm/text-patching.h>
#include <asm/tlbflush.h>

#include "private.h"

#define MAX_DRAWS	16

static_assert(offsetof(struct adelie_keys, token) == ADELIE_KEYS_TOKEN &&
	      offsetof(struct adelie_keys, shift) == ADELIE_KEYS_SHIFT &&
	      offsetof(struct adelie_keys, delta) == ADELIE_KEYS_DELTA &&
	      sizeof(struct adelie_keys) == ADELIE_KEYS_SIZE);

static unsigned int code_pages(const struct adelie_module *m)
{
	return m->size / PAGE_SIZE;
}

static pte_t executable(const void *page)
{
	return mk_pte(vmalloc_to_page(page), PAGE_KERNEL_ROX);
}

/* Makes @address the current generation, through a writable view of the keys. */
static void publish(struct adelie_module *m, struct adelie_keys *keys, unsigned long address)
{
	unsigned int next = !(keys->token % 2);
	unsigned long token = TOKEN_MARK | (get_random_u64() & TOKEN_RANDOM) | m->index * 2 | next;

	keys->shift[next] = address - m->home;
	keys->delta[next] = key_of(m, token) - address;
	m->generations[next].born = ktime_get();
	WRITE_ONCE(m->generations[next].token, token);

	/* A CPU that reads the new token must also see its shift and delta. */
	smp_store_release(&keys->token, token);
}

/* Makes the home address the first generation. The module must still be writable. */
void adelie_start_at_home(struct adelie_module *m)
{
	struct adelie_keys *keys = (struct adelie_keys *)m->keys;

	/* The secret is below TOKEN_MARK, so a key keeps that bit of its token and is positive. */
	keys->secret = get_random_u64() % TOKEN_MARK;
	publish(m, keys, m->home);
}

static int prepare(const struct adelie_module *m, struct adelie_generation *generation)
{
	generation->gates = vmalloc(PAGE_SIZE);
	if (!generation->gates)
		return -ENOMEM;

	memset(generation->gates, INT3_INSN_OPCODE, PAGE_SIZE);
	set_vm_flush_reset_perms(generation->gates);

	return set_memory_ro((unsigned long)generation->gates, 1) ?:
	       khide_hide_generated(generation->gates, PAGE_SIZE) ?:
	       adelie_stays_near() ? 0 : adelie_init_window(&generation->window, code_pages(m) + 1);
}

int adelie_prepare_generations(struct adelie_module *m)
{
	m->ptes = kvmalloc_array(code_pages(m) + 1, sizeof(*m->ptes), GFP_KERNEL);
	if (!m->ptes)
		return -ENOMEM;

	for (unsigned int i = 0; i < code_pages(m); i++)
		m->ptes[i] = executable((void *)m->home + i * PAGE_SIZE);

	return prepare(m, &m->generations[0]) ?: prepare(m, &m->generations[1]);
}

u64 adelie_places(void)
{
	return adelie_stays_near() ? PFN_DOWN(flare_code_end() - MODULES_VADDR) :
				     adelie_arena_places();
}

static int set_next_pte(pte_t *pte, unsigned long address, void *data)
{
	const pte_t **next = data;

	set_pte_at(&init_mm, address, pte, *(*next)++);
	return 0;
}

/*
 * vmalloc takes the first gap at or above the address that we draw, and a process
 * can shape the gaps by loading BPF filters. So if the drawn address is taken, draw
 * again, up to MAX_DRAWS times.
 */
static struct vm_struct *draw_area(unsigned long size)
{
	for (int tries = 1;; tries++) {
		unsigned long page = get_random_u32_below(adelie_places() - PFN_UP(2 * size + SZ_2M));
		unsigned long start = MODULES_VADDR + page * PAGE_SIZE;
		struct vm_struct *area = __get_vm_area_caller(size, VM_SPARSE, start,
							      flare_code_end(), adelie_move);

		if (!area || area->addr == (void *)start || tries == MAX_DRAWS)
			return area;
		free_vm_area(area);
	}
}

/* Maps a generation into the module area, through vmalloc. Returns its address, or 0. */
static unsigned long map_near(const struct adelie_module *m, struct adelie_generation *generation)
{
	unsigned long size = m->size + PAGE_SIZE;
	struct vm_struct *area = draw_area(size);
	const pte_t *next = m->ptes;

	if (area && apply_to_page_range(&init_mm, (unsigned long)area->addr, size, set_next_pte,
					&next)) {
		free_vm_area(area);
		area = NULL;
	}

	generation->near_area = area;
	return area ? (unsigned long)area->addr : 0;
}

static void unmap(struct adelie_generation *generation)
{
	WRITE_ONCE(generation->token, 0);
	adelie_close_window(&generation->window);
	if (generation->near_area)
		free_vm_area(generation->near_area);
	generation->near_area = NULL;
}

/*
 * Maps and publishes a new generation. The caller must have retired the previous
 * one, whose slot this reuses. @period_ms serves only to count late moves.
 */
int adelie_move(struct adelie_module *m, unsigned int period_ms)
{
	struct adelie_generation *last = &m->generations[m->keys->token % 2];
	struct adelie_generation *next = &m->generations[!(m->keys->token % 2)];
	unsigned long address;
	u64 period;

	m->ptes[code_pages(m)] = executable(next->gates);
	if (adelie_stays_near()) {
		address = map_near(m, next);
		if (!address)
			return -ENOMEM;
	} else {
		adelie_open_window(&next->window, m->ptes);
		address = next->window.address;
	}

	/* Gates that are copies of thunks work at any address, so each page is written once. */
	if (adelie_stays_near() || m->moves < ARRAY_SIZE(m->generations))
		adelie_write_gates(m, next->gates, address + m->size);

	publish(m, adelie_unprotect(m->keys), address);
	adelie_protect();

	period = ktime_sub(next->born, last->born);
	if (m->on_beat) {
		m->period_ns = m->period_ns ? (7 * m->period_ns + period) / 8 : period;
		m->late_moves += period > 2 * ms_to_ktime(period_ms);
	}
	m->on_beat = m->moves++;

	return 0;
}

/* Unmaps the previous generation, which no CPU may still depend on. The caller flushes the TLBs. */
void adelie_retire(struct adelie_module *m)
{
	unmap(&m->generations[!(m->keys->token % 2)]);
}

void adelie_free_generations(struct adelie_module *m)
{
	unmap(&m->generations[0]);
	unmap(&m->generations[1]);
	flush_tlb_all();

	for (int i = 0; i < ARRAY_SIZE(m->generations); i++) {
		adelie_free_window(&m->generations[i].window);
		khide_execmem_free(m->generations[i].gates);
		vfree(m->generations[i].gates);
		m->generations[i].gates = NULL;
	}
	kvfree(m->ptes);
	m->ptes = NULL;
}
