// SPDX-License-Identifier: GPL-2.0-only
/*
 * The thread that moves all modules once in each period.
 *
 * It publishes the new generations and then interrupts each CPU. The interrupt
 * parks any module that it finds running, and resumes it in the new generation. So
 * calls need no reference count: an old generation can be unmapped as soon as each
 * CPU has taken an interrupt that was not ADELIE_PINNED.
 */

#include <linux/cpu.h>
#include <linux/hrtimer.h>
#include <linux/kthread.h>
#include <linux/moduleparam.h>
#include <linux/set_memory.h>
#include <linux/xenveil.h>

#include <uapi/linux/sched/types.h>

#include <asm/tlbflush.h>

#include "private.h"

#define MAX_PERIOD_MS	(60 * 60 * MSEC_PER_SEC)

/* While modules hold still, how often to see whether the stacks suffice. */
#define RESTING_MS	250

#define TRIES		8

unsigned int adelie_period_ms = 20;

static LIST_HEAD(moving);
static struct task_struct *mover;
static bool plans_changed;

/* The CPUs that may still depend on an old generation. */
static struct cpumask lagging;

/* The page tables of a PV guest are not its own to write. */
bool adelie_available(void)
{
	return !cpu_feature_enabled(X86_FEATURE_XENPV);
}

static void check_in(void *unused)
{
	if (this_cpu_read(adelie_pins))
		return;

	adelie_swap_stacks();
	cpumask_clear_cpu(smp_processor_id(), &lagging);
}

static bool is_lagging(int cpu, void *unused)
{
	return cpumask_test_cpu(cpu, &lagging);
}

/* Returns false if a CPU is still pinned, as it may be for the length of a softirq. */
static bool finish_round(void)
{
	struct adelie_module *m;

	for (int i = 0; i < TRIES && cpumask_intersects(&lagging, cpu_online_mask); i++)
		on_each_cpu_cond(is_lagging, check_in, NULL, true);
	if (cpumask_intersects(&lagging, cpu_online_mask))
		return false;

	cpumask_clear(&lagging);
	list_for_each_entry(m, &moving, moving)
		adelie_retire(m);
	adelie_retire_stacks();
	flush_tlb_all();
	return true;
}

static void run_round(bool move_code)
{
	struct adelie_module *m;

	lockdep_assert_held(&adelie_lock);
	if (!cpumask_empty(&lagging) && !finish_round())
		return;

	/* The stacks come before the code, since allocating them may have to wait for memory. */
	adelie_offer_stacks();

	list_for_each_entry(m, &moving, moving)
		if (move_code && adelie_move(m, adelie_period_ms))
			pr_warn_ratelimited("no room to move %s\n", m->mod->name);

	/* A CPU must see the new tokens by the time that it finds itself in the list. */
	smp_mb();
	cpumask_copy(&lagging, cpu_online_mask);
	finish_round();
}

/*
 * Sleeps until @deadline at the latest. A busy CPU's last tick before the deadline
 * may end the sleep, which saves the guest a timer interrupt.
 */
static void sleep_until(ktime_t deadline, ktime_t step)
{
	u64 slack = min_t(u64, TICK_NSEC, step / 4);
	ktime_t earliest = deadline - slack;

	set_current_state(TASK_IDLE);
	if (!READ_ONCE(plans_changed))
		schedule_hrtimeout_range(list_empty(&moving) ? NULL : &earliest, slack,
					 HRTIMER_MODE_ABS);
	__set_current_state(TASK_RUNNING);
}

static int keep_moving(void *unused)
{
	ktime_t deadline = ktime_get();

	for (;;) {
		unsigned int period = READ_ONCE(adelie_period_ms);
		ktime_t step = ms_to_ktime(period ?: RESTING_MS);

		/* Even when the mover is late, it leaves other tasks half a period. */
		deadline = max(deadline + step, ktime_get() + step / 2);
		sleep_until(deadline, step);
		if (xchg(&plans_changed, false)) {
			deadline = ktime_get();
			continue;
		}

		/* A CPU that is coming up may call a module, and takes no interrupt yet. */
		if (!cpus_read_trylock())
			continue;

		rt_mutex_lock(&adelie_lock);
		if (adelie_period_ms)
			run_round(true);
		else if (!cpumask_empty(&lagging) || adelie_stacks_ran_out())
			run_round(false);
		rt_mutex_unlock(&adelie_lock);
		cpus_read_unlock();
	}

	return 0;
}

static void wake_mover(void)
{
	WRITE_ONCE(plans_changed, true);
	if (mover)
		wake_up_process(mover);
}

/*
 * Only SCHED_DEADLINE outranks every real-time process. The mover reserves its
 * share of the CPU at boot, before a process can have taken it. The share is far
 * more than a round needs, because waiting for a preempted vCPU counts against it
 * too, and an overrun delays later rounds.
 */
static int __init create_mover(void)
{
	static const struct sched_attr policy __initconst = {
		.sched_policy = SCHED_DEADLINE,
		.sched_flags = SCHED_FLAG_RECLAIM,
		.sched_runtime = 1250 * NSEC_PER_USEC,
		.sched_deadline = 5 * NSEC_PER_MSEC,
		.sched_period = 5 * NSEC_PER_MSEC,
	};
	struct task_struct *task;
	int err;

	if (!adelie_available())
		return 0;

	task = kthread_create(keep_moving, NULL, "adelie");
	err = PTR_ERR_OR_ZERO(task) ?: sched_setattr_nocheck(task, &policy);
	if (err)
		panic("Adelie: cannot start the thread that moves modules (%d)", err);

	mover = task;
	wake_up_process(mover);
	return 0;
}
core_initcall(create_mover);

/* Moves a module away from its home for the first time. None of its code may have run yet. */
int adelie_start_moving(struct adelie_module *m)
{
	int err;

	guard(adelie)();
	err = adelie_create_arena() ?: adelie_prepare_generations(m) ?:
	      adelie_move(m, adelie_period_ms) ?: set_memory_nx(m->home, m->size / PAGE_SIZE);
	if (err)
		return err;

	/* No CPU has run the code at its home, so that generation can be retired at once. */
	adelie_retire(m);
	list_add_tail(&m->moving, &moving);
	if (list_is_singular(&moving)) {
		run_round(false);
		wake_mover();
	}
	return 0;
}

void adelie_stop_moving(struct adelie_module *m)
{
	lockdep_assert_held(&adelie_lock);
	list_del_init(&m->moving);
	if (m->ptes)
		adelie_free_generations(m);
}

static int set_period(const char *text, const struct kernel_param *parameter)
{
	struct adelie_module *m;
	int err;

	/* The lock waits for a round in progress, so nothing moves after a write of 0 returns. */
	guard(adelie)();
	err = param_set_uint_minmax(text, parameter, 0, MAX_PERIOD_MS);
	if (err) {
		pr_err("period_ms takes a number from 0 to %ld, and stays %u\n", MAX_PERIOD_MS,
		       adelie_period_ms);
		return err;
	}

	list_for_each_entry(m, &moving, moving) {
		m->period_ns = 0;
		m->on_beat = false;
	}
	wake_mover();
	xenveil_report();
	return 0;
}

static const struct kernel_param_ops period_ops = { .set = set_period, .get = param_get_uint };
module_param_cb(period_ms, &period_ops, &adelie_period_ms, 0644);
MODULE_PARM_DESC(period_ms, "Milliseconds between moves; 0 holds modules still");
