// SPDX-License-Identifier: GPL-2.0-only
/*
 * Encrypts and decrypts the tables that locate code.
 *
 * Much of each table is known, so no stretch of the key stream may serve twice. A
 * table's position in the stream is its address. Since modules take each other's
 * places, each load also has a nonce. A hidden address has a ticket instead, which
 * it carries along.
 */

#include <linux/atomic.h>
#include <linux/bitfield.h>
#include <linux/irqflags.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/unaligned.h>

#include <asm/sections.h>

#include "private.h"

/* The kernel and its modules are in the top 2 GiB, so 31 bits say where. */
#define ADDRESS_BITS	GENMASK(30, 0)
#define TICKET_BITS	GENMASK(61, 31)
#define HIDDEN_BIT	BIT(63)

/*
 * Tickets run out after about 100,000 loads of a large module, and any user can have
 * a module fail to load again and again. They are then drawn anew, all but the first
 * few, which the kernel and the modules of its boot hold.
 */
#define NR_TICKETS	BIT(31)
#define LASTING_TICKETS	BIT(26)

unsigned long khide_tables_from __ro_after_init = ULONG_MAX;

static atomic64_t next_ticket;

static __always_inline void crypt(void *to, const void *from, size_t size, u64 position, u64 nonce)
{
	unsigned long flags;

	raw_local_irq_save(flags);
	khide_aes_ctr(to, from, size, position, nonce);
	raw_local_irq_restore(flags);
}

/* The random generator may have spilled its state, from which its output follows. */
static noinline void __init erase_stack(void)
{
	u8 dead_frames[1000];

	memzero_explicit(dead_frames, sizeof(dead_frames));
}

/* The round keys are independent, which needs no key schedule, and is no weaker. */
void __init khide_draw_key(void)
{
	while (wait_for_random_bytes())
		;

	guard(irq)();
	for (void *const *half = khide_half_keys; half < khide_half_keys_end; half++)
		get_random_bytes(*half, sizeof(u64));
	erase_stack();

	khide_tables_from = MODULES_VADDR;
}

bool khide_has_key(void)
{
	return khide_tables_from != ULONG_MAX;
}

#ifdef CONFIG_MODULES

/* A module's nonce is the last word of its constants. */
void khide_layout_module(struct module *mod)
{
	if (khide_has_key())
		mod->mem[MOD_RODATA].size += sizeof(u64);
}

static u64 *nonce_place(const struct module *mod)
{
	return mod->mem[MOD_RODATA].base + PAGE_ALIGN(mod->mem[MOD_RODATA].size) - sizeof(u64);
}

u64 khide_draw_nonce(struct module *mod)
{
	static atomic64_t last_nonce = ATOMIC64_INIT(KERNEL_NONCE);

	return *nonce_place(mod) = atomic64_inc_return(&last_nonce);
}

/* __module_address() ignores a module until it is formed, and until then its tables are plain. */
static u64 module_nonce(const void *field)
{
	struct module *mod;

	guard(preempt_notrace)();
	mod = __module_address((unsigned long)field);

	return mod ? *nonce_place(mod) : PLAIN;
}

#else

static u64 module_nonce(const void *field)
{
	return PLAIN;
}

#endif

static __always_inline u64 nonce_of(const void *field)
{
	return (unsigned long)field < MODULES_VADDR ? KERNEL_NONCE : module_nonce(field);
}

static __always_inline void decrypt(void *to, unsigned long start, unsigned long end, u64 nonce)
{
	if (nonce == PLAIN)
		memcpy(to, (void *)start, end - start);
	else
		crypt(to, (void *)start, end - start, start, nonce);
}

/* @size is at most 8. The bytes of the result beyond it mean nothing. */
u64 __khide_read(const void *field, size_t size)
{
	unsigned long at = (unsigned long)field;
	u8 bytes[2 * KHIDE_BLOCK] = {};
	u64 value;

	decrypt(bytes, ALIGN_DOWN(at, KHIDE_BLOCK), ALIGN(at + size, KHIDE_BLOCK), nonce_of(field));
	value = get_unaligned((u64 *)&bytes[at % KHIDE_BLOCK]);
	memzero_explicit(bytes, sizeof(bytes));

	return value;
}

static __always_inline void place_window(struct khide_window *window, unsigned long start,
					 unsigned long end)
{
	window->start = ALIGN_DOWN(start, KHIDE_BLOCK);
	window->end = ALIGN(end, KHIDE_BLOCK);
	window->used = max(window->used, window->end - window->start);
}

void __khide_move_window(struct khide_window *window, const void *field, size_t size, size_t ahead)
{
	unsigned long at = (unsigned long)field;

	if (window->nonce == PLAIN)
		window->nonce = nonce_of(field);

	/* The page after the field's may be unmapped. */
	ahead = min_t(size_t, max(size, ahead), KHIDE_MAX_VIEW);
	place_window(window, at, min(at + ahead, PAGE_ALIGN(at + size)));
	decrypt(window->bytes, window->start, window->end, window->nonce);
}

void khide_crypt_rows(void *rows, size_t count, size_t stride, size_t size, u64 nonce)
{
	DEFINE_KHIDE_WINDOW(window);

	window.nonce = nonce;
	for (; count; count--, rows += stride)
		memcpy(rows, __khide_view(&window, rows, size, KHIDE_MAX_VIEW), size);
}

void khide_crypt_table(void *start, void *end, u64 nonce)
{
	while (start < end) {
		size_t skew = (unsigned long)start % KHIDE_BLOCK;
		size_t size = min_t(size_t, ALIGN_DOWN(end - start, KHIDE_BLOCK), PAGE_SIZE);

		if (skew || !size) {
			size = min_t(size_t, end - start, KHIDE_BLOCK - skew);
			khide_crypt_rows(start, 1, 0, size, nonce);
		} else {
			crypt(start, start, size, (unsigned long)start, nonce);
		}
		start += size;
	}
}

void khide_flip_rows(void *rows, size_t count, size_t stride, size_t size)
{
	u64 nonce = khide_hides_table(rows) ? nonce_of(rows) : PLAIN;

	if (nonce != PLAIN)
		khide_crypt_rows(rows, count, stride, size, nonce);
}

static __always_inline u32 pad_of(struct khide_window *window, u64 ticket, size_t ahead)
{
	unsigned long position = ticket * sizeof(u32);

	if (position < window->start || position >= window->end) {
		place_window(window, position, position + ahead);
		crypt(window->bytes, empty_zero_page, window->end - window->start, window->start,
		      TICKETS_NONCE);
	}

	return get_unaligned((u32 *)&window->bytes[position - window->start]);
}

static __always_inline unsigned long reveal(struct khide_window *window, unsigned long word,
					    size_t ahead)
{
	/* An absolute symbol of a module can have any value. */
	if (!khide_has_key())
		return word;

	return (word ^ pad_of(window, FIELD_GET(TICKET_BITS, word), ahead)) | ~ADDRESS_BITS;
}

unsigned long __khide_next_address(struct khide_window *window, unsigned long word)
{
	return reveal(window, word, KHIDE_MAX_VIEW);
}

unsigned long __khide_address(unsigned long word)
{
	DEFINE_KHIDE_WINDOW(window);

	return reveal(&window, word, sizeof(u32));
}

void khide_hide_addresses(void *first, size_t count, size_t stride)
{
	u64 ticket;

	if (!khide_has_key())
		return;

	DEFINE_KHIDE_WINDOW(window);

	ticket = atomic64_fetch_add(count, &next_ticket);
	for (; count; count--, first += stride, ticket++) {
		unsigned long address = *(unsigned long *)first;
		size_t ahead = min_t(size_t, count * sizeof(u32), KHIDE_MAX_VIEW);

		/* Init code is not shuffled and is soon freed, which hidden records would slow. */
		if (address < ~ADDRESS_BITS || is_kernel_inittext(address))
			continue;

		if (ticket >= NR_TICKETS)
			ticket = LASTING_TICKETS +
				 (ticket - LASTING_TICKETS) % (NR_TICKETS - LASTING_TICKETS);

		WRITE_ONCE(*(unsigned long *)first,
			   HIDDEN_BIT | FIELD_PREP(TICKET_BITS, ticket) |
			   ((address ^ pad_of(&window, ticket, ahead)) & ADDRESS_BITS));
	}
}
