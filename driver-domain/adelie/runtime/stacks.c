// SPDX-License-Identifier: GPL-2.0-only
/*
 * The random stacks. Each CPU has a pool, which entry.S takes from and which is
 * replaced at every move. A stack that is in use keeps its address until its call
 * returns, as the call may have handed out pointers into it.
 *
 * As with the kernel's own stacks, no task finds what another has left: a stack
 * is cleared when its user changes, and when it is retired.
 */

#include <linux/llist.h>
#include <linux/slab.h>

#include <asm/stacktrace.h>

#include "private.h"

#define STACK_PAGES	(THREAD_SIZE / PAGE_SIZE)
#define MIN_POOL	4
#define MAX_POOL	256
#define MAX_SPARES	(2 * MAX_POOL)

/*
 * A process can hold one stack with each thread that sleeps in a module. This many
 * stacks and all generations together take half of the arena, so drawing a free
 * address still takes few tries.
 */
#define MAX_STACKS	8192

static_assert(offsetof(struct adelie_stack_top, next) == STACK_TOP_NEXT &&
	      offsetof(struct adelie_stack_top, epoch) == STACK_TOP_EPOCH &&
	      offsetof(struct adelie_stack_top, user) == STACK_TOP_USER &&
	      offsetof(struct adelie_pool, free) == POOL_FREE &&
	      offsetof(struct adelie_pool, epoch) == POOL_EPOCH &&
	      offsetof(struct adelie_pool, stale) == POOL_STALE &&
	      offsetof(struct adelie_pool, misses) == POOL_MISSES);

struct adelie_stack {
	struct adelie_window window;
	pte_t ptes[STACK_PAGES];
	struct llist_node node;
};

/* The mover's side of a pool. */
struct supply {
	struct adelie_stack_top *offered, *unused, *stale;
	unsigned int size;
	unsigned long misses_seen;
};

DEFINE_PER_CPU(struct adelie_pool, adelie_pool);
static DEFINE_PER_CPU(struct supply, supplies);

/*
 * A retired stack is unmapped at once, and becomes a spare when the next round has
 * flushed it from the TLBs. Orphans are the stacks of tasks that ended inside a module.
 */
static LLIST_HEAD(retired);
static LLIST_HEAD(spares);
static LLIST_HEAD(orphans);
static unsigned int nr_stacks, nr_spares;
static unsigned long epoch;

static struct adelie_stack_top *top_of(void *stack)
{
	return (struct adelie_stack_top *)(stack + THREAD_SIZE) - 1;
}

static void destroy(struct adelie_stack *stack)
{
	for (int i = 0; i < STACK_PAGES && !pte_none(stack->ptes[i]); i++)
		__free_page(pte_page(stack->ptes[i]));
	adelie_free_window(&stack->window);
	kfree(stack);
	nr_stacks--;
}

static struct adelie_stack *create(void)
{
	struct adelie_stack *stack;
	int err;

	stack = nr_stacks < MAX_STACKS ? kzalloc(sizeof(*stack), GFP_KERNEL) : NULL;
	if (!stack)
		return NULL;

	nr_stacks++;
	err = adelie_init_window(&stack->window, STACK_PAGES, false);
	for (int i = 0; !err && i < STACK_PAGES; i++) {
		struct page *page = alloc_page(GFP_KERNEL | __GFP_ZERO);

		if (page)
			stack->ptes[i] = pte_mkold(pte_mkclean(mk_pte(page, PAGE_KERNEL)));
		else
			err = -ENOMEM;
	}

	if (err)
		destroy(stack);
	return err ? NULL : stack;
}

static struct adelie_stack *take_spare(void)
{
	struct llist_node *node = llist_del_first(&spares);

	nr_spares -= !!node;
	return node ? llist_entry(node, struct adelie_stack, node) : NULL;
}

/*
 * Erases what the last user has left. Most calls stay within one page, so only the
 * pages that the page tables show as dirty are cleared.
 */
static notrace void hand_over(struct adelie_stack_top *top, unsigned long user)
{
	const struct adelie_window *window = &top->stack->window;

	for (unsigned int i = 0; top->user && i < STACK_PAGES; i++) {
		void *page = (void *)window->address + i * PAGE_SIZE;

		if (adelie_page_is_dirty(window, i))
			memset(page, 0, min_t(size_t, PAGE_SIZE, (void *)top - page));
	}

	top->user = user;
}

/* Puts @top back in exchange for a stack that needs no clearing, if one of the next few is such. */
static notrace struct adelie_stack_top *trade(struct adelie_stack_top *top, unsigned long user)
{
	struct adelie_pool *pool = this_cpu_ptr(&adelie_pool);
	struct adelie_stack_top **link = &pool->free;

	/* An interrupt may bring a new pool, and may have done so since @top was taken. */
	guard(irqsave)();
	if (!top->user || top->epoch != pool->epoch)
		return top;

	for (int i = 1; i < MIN_POOL && (long)*link < 0; i++, link = &(*link)->next) {
		struct adelie_stack_top *other = *link;

		if (!other->user || other->user == user) {
			top->next = other->next;
			*link = top;
			other->next = pool->free;
			return other;
		}
	}

	return top;
}

/*
 * entry.S has @taken a stack whose last user was not @user. Without a trade, tasks
 * that take turns in a module would have one stack cleared at every turn.
 */
__visible notrace void adelie_claim_stack(struct adelie_stack_top **taken, unsigned long user)
{
	*taken = trade(*taken, user);
	if ((*taken)->user != user)
		hand_over(*taken, user);
}

static void retire(struct adelie_stack *stack)
{
	hand_over(top_of((void *)stack->window.address), 0);
	adelie_close_window(&stack->window);
	__llist_add(&stack->node, &retired);
}

void adelie_flush_stacks(void)
{
	struct adelie_stack *stack;

	llist_for_each_entry(stack, retired.first, node)
		adelie_flush_window(&stack->window);
}

void adelie_stacks_are_flushed(void)
{
	struct adelie_stack *stack, *next;

	llist_for_each_entry_safe(stack, next, __llist_del_all(&retired), node) {
		adelie_release_window(&stack->window);
		__llist_add(&stack->node, &spares);
		nr_spares++;
	}
}

/* Retires each stack on the list, and returns how many there were. */
static unsigned int retire_list(struct adelie_stack_top **list)
{
	unsigned int count = 0;

	for (; (long)*list < 0; count++) {
		struct adelie_stack *stack = (*list)->stack;

		*list = (*list)->next;
		retire(stack);
	}

	*list = NULL;
	return count;
}

static bool ran_out(int cpu)
{
	return READ_ONCE(per_cpu(adelie_pool, cpu).misses) != per_cpu(supplies, cpu).misses_seen;
}

bool adelie_stacks_ran_out(void)
{
	int cpu;

	for_each_online_cpu(cpu)
		if (ran_out(cpu))
			return true;

	return false;
}

static void offer(int cpu)
{
	struct supply *supply = &per_cpu(supplies, cpu);

	supply->size = clamp(supply->size << ran_out(cpu), MIN_POOL, MAX_POOL);
	supply->misses_seen = READ_ONCE(per_cpu(adelie_pool, cpu).misses);
	supply->offered = (struct adelie_stack_top *)epoch;

	for (unsigned int i = 0; i < supply->size; i++) {
		struct adelie_stack *stack = take_spare() ?: create();
		struct adelie_stack_top *top;

		if (!stack)
			return;

		adelie_open_window(&stack->window, stack->ptes);
		top = top_of((void *)stack->window.address);
		top->next = supply->offered;
		top->epoch = epoch;
		top->stack = stack;
		supply->offered = top;
	}
}

/* Prepares a new pool for each CPU. */
void adelie_offer_stacks(void)
{
	int cpu;

	epoch++;
	for_each_online_cpu(cpu)
		offer(cpu);

	while (nr_spares > MAX_SPARES)
		destroy(take_spare());
}

/* Installs the pool that was offered. It runs on each CPU, when that checks in. */
void adelie_swap_stacks(void)
{
	struct adelie_pool *pool = this_cpu_ptr(&adelie_pool);
	struct supply *supply = this_cpu_ptr(&supplies);

	if (pool->epoch == epoch)
		return;

	supply->unused = pool->free;
	supply->stale = pool->stale;
	pool->free = supply->offered ?: (struct adelie_stack_top *)epoch;
	pool->stale = NULL;
	pool->epoch = epoch;
	supply->offered = NULL;
}

/* No CPU may be lagging. */
void adelie_retire_stacks(void)
{
	struct adelie_stack *stack, *next;
	int cpu;

	for_each_possible_cpu(cpu) {
		struct supply *supply = &per_cpu(supplies, cpu);

		/* A pool shrinks slowly, since we cannot see how low it ran between rounds. */
		if (retire_list(&supply->unused) > supply->size / 2 && epoch % 256 == 0)
			supply->size -= supply->size / 4;
		retire_list(&supply->stale);
		retire_list(&supply->offered);
	}

	llist_for_each_entry_safe(stack, next, llist_del_all(&orphans), node)
		retire(stack);
}

void adelie_release_stack(struct task_struct *dead)
{
	void *stack = adelie_stack_of((void *)dead->thread.sp);

	if (stack)
		llist_add(&top_of(stack)->stack->node, &orphans);
}

void adelie_count_stacks(unsigned int *stacks, unsigned long *misses)
{
	int cpu;

	*stacks = nr_stacks;
	*misses = 0;
	for_each_possible_cpu(cpu)
		*misses += READ_ONCE(per_cpu(adelie_pool, cpu).misses);
}

void *adelie_stack_pointer_for(const void *object, void *sp)
{
	void *stack = adelie_stack_of(sp);

	return stack && stack != adelie_stack_of(object) ? top_of(stack)->caller_sp : sp;
}

bool adelie_stack_info(unsigned long *sp, struct stack_info *info)
{
	void *stack = adelie_stack_of(sp);

	if (!stack || !adelie_read_stack((unsigned long *)&top_of(stack)->caller_sp,
					 (unsigned long *)&info->next_sp))
		return false;

	info->type = STACK_TYPE_ADELIE;
	info->begin = stack;
	info->end = (unsigned long *)&top_of(stack)->next;
	return true;
}
