/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The kernel's side of Adelie. docs/adelie.md explains the terms home,
 * generation, token and key. A file calls only into the layers below its own:
 *
 *   module.c status.c		loading and unloading; /proc/adelie
 *   mover.c			the thread that decides when modules move
 *   round.c			one move of all modules
 *   generation.c		one move of one module
 *   entry.S land.S		calls into and out of a module; returns from detached ones
 *   gates.c frames.c		thunks and direct jumps; calls in progress
 *   pins.c			the CPUs that may return into an old generation
 *   stacks.c unwind.c		random stacks; from a moved address to its home
 *   window.c			the life of a random address
 *   arena.c near.c		its page tables, far from the kernel or near it
 *   tlb.c use.c		flushing one address; noticing that module code runs
 *   state.c sections.h		shared variables; a module's ELF sections
 */

#ifndef _ADELIE_PRIVATE_H
#define _ADELIE_PRIVATE_H

#include <asm/adelie-abi.h>

#define MAX_MODULES		2048

/* The offsets of the fields of struct adelie_stack_top, for entry.S. */
#define STACK_TOP_NEXT		8
#define STACK_TOP_EPOCH		16
#define STACK_TOP_USER		24

/* The bits of a stack pointer that randomize_kstack_offset draws for each system call. */
#define STACK_OFFSET_BITS	0x3f0

/* The offsets of the fields of struct adelie_pool. */
#define POOL_FREE		0
#define POOL_EPOCH		8
#define POOL_STALE		16
#define POOL_MISSES		24

#ifndef __ASSEMBLY__

#undef pr_fmt
#define pr_fmt(fmt) "Adelie: " fmt

#include <linux/adelie.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/rtmutex.h>

/*
 * A token names a generation without revealing its address. Bit 0 says which of the
 * module's two generations it is, the next bits say which module, and the rest is
 * random but for TOKEN_MARK. Tokens, keys and encrypted addresses are all positive
 * numbers, which tells them from kernel addresses.
 */
#define TOKEN_MARK		BIT_ULL(62)
#define TOKEN_RANDOM		(TOKEN_MARK - 2 * MAX_MODULES)

/* This lies in the module's read-only data, where the stubs read it. */
struct adelie_keys {
	u64 version;
	unsigned long token;		/* of the current generation */
	unsigned long shift[2];		/* a generation's address, less the home address */
	unsigned long delta[2];		/* its key, less its address */
	unsigned long secret;		/* a generation's key is its token XOR this */
} __aligned(ADELIE_KEYS_SIZE);

/* window.c explains this. */
struct adelie_window {
	unsigned long address;		/* 0 once it is released */
	unsigned int nr_pages;
	bool near, is_open;

	/* What TLBs may still hold of the address's former mapping. */
	bool tables_cached;
	unsigned long *cached;		/* a bit for each page */

	pmd_t *pmds;			/* a far window's own tables */
	pte_t *ptes;
	struct vm_struct *area;		/* a near window's reservation */
};

enum adelie_gate { RETURN_GATE, JUMP_GATE, BRIEF_GATE, NR_GATES };

struct adelie_generation {
	struct adelie_window window;
	void *gates;			/* read-only */
	unsigned long token;		/* 0 once it is retired */
	ktime_t born;
};

struct adelie_module {
	struct module *mod;
	unsigned int index;
	const char *why_fixed;		/* NULL if it moves */

	/*
	 * The remaining fields are set for each module that was built to move, even if
	 * it cannot.
	 */
	const struct adelie_keys *keys;
	unsigned long home, size;
	void *gate_targets[NR_GATES];
	s32 *destinations;		/* of its direct gates */
	unsigned int nr_destinations, gate_pages;
	pte_t *ptes;			/* map its code, and then its gates */
	struct adelie_generation generations[2];
	struct adelie_window ahead;	/* see adelie_opens_ahead() */
	u64 moves, late_moves, period_ns;
	bool on_beat;			/* the period has not changed since the last move */

	struct list_head moving;
	struct rcu_head rcu;
};

/* This lies at the top of each random stack, above the frames. */
struct adelie_stack_top {
	unsigned long *caller_sp;
	struct adelie_stack_top *next;
	unsigned long epoch;
	unsigned long user;		/* the task that has left its data here, or 0 */
	struct adelie_stack *stack;

	/*
	 * The entry stub of a variadic function copies a fixed number of words from the
	 * caller's stack, and must not run off the top of this one.
	 */
	unsigned long slack[29];
};

struct adelie_pool {
	struct adelie_stack_top *free;	/* a list that ends with the epoch, not with NULL */
	unsigned long epoch;
	struct adelie_stack_top *stale;	/* stacks that came back after a new pool arrived */
	unsigned long misses;
};

DECLARE_PER_CPU(struct adelie_pool, adelie_pool);

/* How many pinned traps and nested calls on this CPU have not returned yet. */
DECLARE_PER_CPU(unsigned int, adelie_pins);

/* The brief call on this CPU that will return to adelie_land(). */
struct adelie_detached {
	unsigned long return_address;	/* encrypted, or 0 if there is no such call */
	unsigned long token;
};

DECLARE_PER_CPU(struct adelie_detached, adelie_detached);

/* Entry 0 stays empty. Readers have preemption off, or hold adelie_lock. */
extern struct adelie_module *adelie_modules[MAX_MODULES];
extern unsigned int adelie_modules_end;

/*
 * Protects the modules, the arena and the stacks. It is an rt_mutex so that its
 * holder inherits the priority of the mover, which may be waiting.
 */
extern struct rt_mutex adelie_lock;
DEFINE_LOCK_GUARD_0(adelie, rt_mutex_lock(&adelie_lock), rt_mutex_unlock(&adelie_lock))

static inline struct adelie_module *module_after(unsigned int index)
{
	struct adelie_module *m = NULL;

	while (!m && ++index < READ_ONCE(adelie_modules_end))
		m = READ_ONCE(adelie_modules[index]);
	return m;
}

#define for_each_adelie_module(m) for (m = module_after(0); m; m = module_after(m->index))

/* Returns the module that @token belongs to, or NULL if it is not a valid token. */
static __always_inline struct adelie_module *module_of(unsigned long token)
{
	struct adelie_module *m = READ_ONCE(adelie_modules[token / 2 % MAX_MODULES]);

	return token / TOKEN_MARK == 1 && m && m->keys ? m : NULL;
}

static __always_inline unsigned long key_of(const struct adelie_module *m, unsigned long token)
{
	return token ^ m->keys->secret;
}

static __always_inline unsigned long address_of(const struct adelie_module *m, unsigned long token)
{
	return m->home + READ_ONCE(m->keys->shift[token % 2]);
}

static __always_inline unsigned long generation_size(const struct adelie_module *m)
{
	return m->size + m->gate_pages * PAGE_SIZE;
}

/* arena.c */
int adelie_create_arena(void);
u64 adelie_arena_places(void);
int adelie_init_far(struct adelie_window *window);
void adelie_free_far(struct adelie_window *window);
void adelie_open_far(struct adelie_window *window, const pte_t *ptes);
bool adelie_page_is_dirty(const struct adelie_window *window, unsigned int page);
void adelie_close_far(struct adelie_window *window);
void adelie_flush_far_tables(const struct adelie_window *window);
void adelie_release_far(struct adelie_window *window);
void *adelie_unprotect(const void *read_only);
void adelie_protect(void);

/* entry.S and land.S, and what they call */
void adelie_land(void);
extern const char adelie_enter_end[];
void adelie_rekey_call(unsigned long *token, unsigned long bp);
unsigned long adelie_decrypt(unsigned long value, unsigned long token, unsigned long fallback);

static __always_inline bool in_adelie_enter(unsigned long address)
{
	return address >= (unsigned long)adelie_enter && address < (unsigned long)adelie_enter_end;
}

/* gates.c */
bool adelie_stays_near(void);
void adelie_choose_calls(struct adelie_module *m, const struct load_info *info);
int adelie_redirect_branches(struct adelie_module *m, const struct load_info *info);
void adelie_write_gates(const struct adelie_module *m, const void *pages, unsigned long address);

/* generation.c */
void adelie_start_at_home(struct adelie_module *m);
bool adelie_opens_ahead(void);
int adelie_prepare_generations(struct adelie_module *m);
void adelie_free_generations(struct adelie_module *m);
u64 adelie_places(void);
int adelie_move(struct adelie_module *m);
bool adelie_count_move(struct adelie_module *m, ktime_t period);
void adelie_flush_generations(struct adelie_module *m);
void adelie_generations_are_flushed(struct adelie_module *m);
void adelie_retire(struct adelie_module *m);

/* mover.c */
extern unsigned int adelie_period_ms;
bool adelie_available(void);

/* near.c */
u64 adelie_near_places(void);
int adelie_prepare_near(void);
int adelie_open_near(struct adelie_window *window, const pte_t *ptes);
void adelie_close_near(struct adelie_window *window);
void adelie_release_near(struct adelie_window *window);

/* pins.c */
extern struct cpumask adelie_lagging;
void adelie_pin(struct pt_regs *regs);
void adelie_unpin(void);
void adelie_check_in(void);

/* round.c */
bool adelie_run_round(ktime_t period);
bool adelie_round_is_due(void);
void adelie_restart_beat(void);
int adelie_start_moving(struct adelie_module *m);
void adelie_stop_moving(struct adelie_module *m);

/* stacks.c */
void adelie_claim_stack(struct adelie_stack_top **taken, unsigned long user);
bool adelie_stacks_ran_out(void);
void adelie_offer_stacks(void);
void adelie_swap_stacks(void);
void adelie_retire_stacks(void);
void adelie_flush_stacks(void);
void adelie_stacks_are_flushed(void);
void adelie_count_stacks(unsigned int *stacks, unsigned long *misses);

/* tlb.c */
void adelie_flush_tables(unsigned long address);
void adelie_flush_page(unsigned long address);

/* use.c. The flag is set while no module code has run since the last round began. */
extern unsigned long adelie_unused;
extern ktime_t adelie_rest_ended;	/* when module code first ran after the last rest */
bool adelie_forget_use(void);
void adelie_wait_for_use(void);

/* window.c */
int adelie_init_window(struct adelie_window *window, unsigned int nr_pages, bool near);
int adelie_open_window(struct adelie_window *window, const pte_t *ptes);
void adelie_close_window(struct adelie_window *window);
void adelie_flush_window(const struct adelie_window *window);
void adelie_window_is_flushed(struct adelie_window *window);
void adelie_release_window(struct adelie_window *window);
void adelie_free_window(struct adelie_window *window);

#endif /* __ASSEMBLY__ */

#endif /* _ADELIE_PRIVATE_H */
