// SPDX-License-Identifier: GPL-2.0-only
/*
 * A round moves all modules, and replaces the pools of stacks.
 *
 * It publishes the new generations, unmaps the old ones, and then interrupts each CPU
 * once to flush them. Module code that was running is parked by that interrupt, or
 * by its fault on the old address, and resumes in the new generation. So calls need
 * no reference count. The old addresses stay reserved until no CPU is lagging.
 */

#include <linux/ratelimit.h>
#include <linux/set_memory.h>
#include <linux/smp.h>
#include <linux/xenveil.h>

#include "private.h"

#define TRIES	8

static LIST_HEAD(moving);
static bool unfinished;
static struct ratelimit_state late_reports = RATELIMIT_STATE_INIT_FLAGS(late_reports, 5 * HZ, 2,
									RATELIMIT_MSG_ON_RELEASE);

static bool a_cpu_lags(void)
{
	return cpumask_intersects(&adelie_lagging, cpu_online_mask);
}

static bool is_lagging(int cpu, void *unused)
{
	return cpumask_test_cpu(cpu, &adelie_lagging);
}

static void check_in(void *unused)
{
	adelie_check_in();
}

static void flush_module(void *m)
{
	adelie_flush_generations(m);
}

static void flush_dummies(struct adelie_module *m)
{
	if (!adelie_opens_ahead())
		return;

	on_each_cpu(flush_module, m, true);
	adelie_generations_are_flushed(m);
}

static void flush_and_check_in(void *unused)
{
	struct adelie_module *m;

	list_for_each_entry(m, &moving, moving)
		adelie_flush_generations(m);
	adelie_flush_stacks();
	adelie_check_in();
}

static bool finish_round(void)
{
	struct adelie_module *m;

	if (a_cpu_lags())
		return false;

	cpumask_clear(&adelie_lagging);
	list_for_each_entry(m, &moving, moving)
		adelie_retire(m);
	adelie_retire_stacks();
	unfinished = false;
	return true;
}

/* A CPU that was on its way out of a module does not fault, and so has to be asked again. */
static bool finish_last_round(void)
{
	for (int i = 0; i < TRIES && a_cpu_lags(); i++)
		on_each_cpu_cond(is_lagging, check_in, NULL, true);

	return finish_round();
}

/* Returns whether every module has moved, and sets @late if one of them was late. */
static bool move_all(ktime_t period, bool *late)
{
	struct adelie_module *m;
	bool all_moved = true;

	list_for_each_entry(m, &moving, moving) {
		if (adelie_move(m)) {
			pr_warn_ratelimited("no room to move %s\n", m->mod->name);
			all_moved = false;
		} else {
			*late |= adelie_count_move(m, period);
		}
	}

	return all_moved;
}

/*
 * With a @period of 0, only the stacks are replaced. Returns false if another round
 * has to follow even if no module code runs.
 */
bool adelie_run_round(ktime_t period)
{
	struct adelie_module *m;
	bool all_moved, late = false;

	lockdep_assert_held(&adelie_lock);
	if (list_empty(&moving))
		return true;
	if (unfinished && !finish_last_round())
		return false;

	/* The stacks come before the code, since allocating them may have to wait for memory. */
	adelie_offer_stacks();
	all_moved = !period || move_all(period, &late);

	/* A CPU must see the new tokens by the time that it finds itself in the list. */
	smp_mb();
	cpumask_copy(&adelie_lagging, cpu_online_mask);
	unfinished = true;
	on_each_cpu(flush_and_check_in, NULL, true);

	list_for_each_entry(m, &moving, moving)
		adelie_generations_are_flushed(m);
	adelie_stacks_are_flushed();

	/* The guest may come to rest now, so the news cannot wait for the next report. */
	if (late && __ratelimit(&late_reports))
		xenveil_report();

	return finish_round() && all_moved;
}

/* Does anything need a round while the modules are held still? */
bool adelie_round_is_due(void)
{
	return unfinished || adelie_stacks_ran_out();
}

void adelie_restart_beat(void)
{
	struct adelie_module *m;

	lockdep_assert_held(&adelie_lock);
	list_for_each_entry(m, &moving, moving) {
		m->period_ns = 0;
		m->on_beat = false;
	}
}

/* Moves a module away from its home for the first time. None of its code may have run yet. */
int adelie_start_moving(struct adelie_module *m)
{
	int err;

	guard(adelie)();
	err = adelie_create_arena() ?: adelie_prepare_generations(m);
	if (err)
		return err;

	flush_dummies(m);
	err = adelie_move(m) ?: set_memory_nx(m->home, m->size / PAGE_SIZE);
	if (err)
		return err;
	flush_dummies(m);

	/* No CPU has run the code at its home, so that generation can be retired at once. */
	adelie_retire(m);
	list_add_tail(&m->moving, &moving);
	if (list_is_singular(&moving))
		adelie_run_round(0);
	return 0;
}

void adelie_stop_moving(struct adelie_module *m)
{
	lockdep_assert_held(&adelie_lock);
	list_del_init(&m->moving);
	if (m->ptes)
		adelie_free_generations(m);
}
