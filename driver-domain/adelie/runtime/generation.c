// SPDX-License-Identifier: GPL-2.0-only
/* A generation is one more mapping of a module's code, with a key of its own. */

#include <linux/flare.h>
#include <linux/khide.h>
#include <linux/khide-integrity.h>
#include <linux/random.h>
#include <linux/set_memory.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include <asm/text-patching.h>
#include <asm/tlbflush.h>

#include "private.h"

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
	return pte_mkold(mk_pte(vmalloc_to_page(page), PAGE_KERNEL_ROX));
}

static struct adelie_generation *current_of(struct adelie_module *m)
{
	return &m->generations[m->keys->token % 2];
}

/* Returns the generation before the current one, whose slot the next one gets. */
static struct adelie_generation *other_of(struct adelie_module *m)
{
	return &m->generations[!(m->keys->token % 2)];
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

/*
 * A TLB may still hold one of FLARE's dummies at a new address in the module area.
 * So such a window is opened a round before its generation is published.
 */
bool adelie_opens_ahead(void)
{
	return flare_enabled && adelie_stays_near();
}

static int open_for_next(struct adelie_module *m, struct adelie_window *window)
{
	for (unsigned int i = 0; i < m->gate_pages; i++)
		m->ptes[code_pages(m) + i] = executable(other_of(m)->gates + i * PAGE_SIZE);

	return adelie_open_window(window, m->ptes);
}

static int init_window(const struct adelie_module *m, struct adelie_window *window)
{
	return adelie_init_window(window, PFN_DOWN(generation_size(m)), adelie_stays_near());
}

static int prepare(const struct adelie_module *m, struct adelie_generation *generation)
{
	size_t size = m->gate_pages * PAGE_SIZE;

	generation->gates = vmalloc(size);
	if (!generation->gates)
		return -ENOMEM;

	memset(generation->gates, INT3_INSN_OPCODE, size);
	set_vm_flush_reset_perms(generation->gates);

	return set_memory_ro((unsigned long)generation->gates, m->gate_pages) ?:
	       khide_hide_generated(generation->gates, size) ?: init_window(m, &generation->window);
}

int adelie_prepare_generations(struct adelie_module *m)
{
	int err;

	m->ptes = kvmalloc_array(PFN_DOWN(generation_size(m)), sizeof(*m->ptes), GFP_KERNEL);
	if (!m->ptes)
		return -ENOMEM;

	for (unsigned int i = 0; i < code_pages(m); i++)
		m->ptes[i] = executable((void *)m->home + i * PAGE_SIZE);

	err = prepare(m, &m->generations[0]) ?: prepare(m, &m->generations[1]);
	if (err || !adelie_opens_ahead())
		return err;

	return init_window(m, &m->ahead) ?: open_for_next(m, &m->ahead);
}

u64 adelie_places(void)
{
	return adelie_stays_near() ? adelie_near_places() : adelie_arena_places();
}

/*
 * Publishes a new generation, and unmaps the one before. The caller must have
 * retired the one before that, and has each CPU call adelie_flush_generations().
 */
int adelie_move(struct adelie_module *m)
{
	struct adelie_generation *last = current_of(m), *next = other_of(m);

	if (!adelie_opens_ahead()) {
		if (open_for_next(m, &next->window))
			return -ENOMEM;
	} else if (m->ahead.is_open) {
		swap(next->window, m->ahead);
	} else {
		return open_for_next(m, &m->ahead) ?: -EAGAIN;
	}

	/* Gates that are copies of thunks work at any address, so each page is written once. */
	if (adelie_stays_near() || m->moves < ARRAY_SIZE(m->generations))
		adelie_write_gates(m, next->gates, next->window.address + m->size);

	publish(m, adelie_unprotect(m->keys), next->window.address);
	adelie_protect();
	m->moves++;

	adelie_close_window(&last->window);

	/* If this fails, the next move tries again. */
	if (adelie_opens_ahead())
		open_for_next(m, &m->ahead);

	return 0;
}

/* Adds the last move to the module's figures, and returns whether it was late. */
bool adelie_count_move(struct adelie_module *m, ktime_t period)
{
	ktime_t now = current_of(m)->born, last = other_of(m)->born;
	bool late = m->on_beat && now - max(last, adelie_rest_ended) > 2 * period;

	if (m->on_beat && adelie_rest_ended < last)
		m->period_ns = m->period_ns ? (7 * m->period_ns + now - last) / 8 : now - last;
	m->late_moves += late;
	m->on_beat = true;
	return late;
}

void adelie_flush_generations(struct adelie_module *m)
{
	adelie_flush_window(&other_of(m)->window);
	adelie_flush_window(&m->ahead);
}

void adelie_generations_are_flushed(struct adelie_module *m)
{
	adelie_window_is_flushed(&other_of(m)->window);
	adelie_window_is_flushed(&m->ahead);
}

/* Gives up the address of the previous generation, to which no CPU may still return. */
void adelie_retire(struct adelie_module *m)
{
	WRITE_ONCE(other_of(m)->token, 0);
	adelie_release_window(&other_of(m)->window);
}

void adelie_free_generations(struct adelie_module *m)
{
	for (int i = 0; i < ARRAY_SIZE(m->generations); i++) {
		WRITE_ONCE(m->generations[i].token, 0);
		adelie_close_window(&m->generations[i].window);
	}
	adelie_close_window(&m->ahead);
	flush_tlb_all();

	for (int i = 0; i < ARRAY_SIZE(m->generations); i++) {
		adelie_free_window(&m->generations[i].window);
		khide_execmem_free(m->generations[i].gates);
		vfree(m->generations[i].gates);
		m->generations[i].gates = NULL;
	}
	adelie_free_window(&m->ahead);
	kvfree(m->ptes);
	m->ptes = NULL;
}
