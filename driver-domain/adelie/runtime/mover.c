// SPDX-License-Identifier: GPL-2.0-only
/* The thread that runs a round once in each period, for as long as module code keeps running. */

#include <linux/cpu.h>
#include <linux/hrtimer.h>
#include <linux/kthread.h>
#include <linux/moduleparam.h>
#include <linux/xenveil.h>

#include <uapi/linux/sched/types.h>

#include "private.h"

#define MAX_PERIOD_MS	(60 * 60 * MSEC_PER_SEC)

/* While modules are held still, how often to see whether the stacks suffice. */
#define STILL_MS	250

#define REPORT_MS	5000

unsigned int adelie_period_ms = 20;

static struct task_struct *mover;
static bool plans_changed;

/* The page tables of a PV guest are not its own to write. */
bool adelie_available(void)
{
	return !cpu_feature_enabled(X86_FEATURE_XENPV);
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
		schedule_hrtimeout_range(&earliest, slack, HRTIMER_MODE_ABS);
	__set_current_state(TASK_RUNNING);
}

/* Call this only ahead of a round, so that xenstore's answers wake no guest that is at rest. */
static void report_now_and_then(void)
{
	static ktime_t last;

	if (ktime_ms_delta(ktime_get(), last) >= REPORT_MS) {
		last = ktime_get();
		xenveil_report();
	}
}

/* Returns false if another round has to follow even if no module code runs. */
static bool run_round(void)
{
	bool done = true;

	/* A CPU that is coming up may call a module, and takes no interrupt yet. */
	if (!cpus_read_trylock())
		return false;

	scoped_guard(adelie)
		if (adelie_period_ms || adelie_round_is_due())
			done = adelie_run_round(ms_to_ktime(adelie_period_ms));

	cpus_read_unlock();
	return done;
}

/*
 * Ending a rest costs an interrupt, and a round that finds no use costs more. So the
 * mover keeps its beat only while module code runs in one period after another. A
 * lone call is followed by one round, and a run of calls by at most two.
 */
static int keep_moving(void *unused)
{
	ktime_t deadline = ktime_get(), step;
	bool busy = false;

	for (;;) {
		bool in_a_row, used;

		if (!busy)
			adelie_wait_for_use();

		step = ms_to_ktime(READ_ONCE(adelie_period_ms) ?: STILL_MS);
		in_a_row = adelie_rest_ended < deadline + step;
		if (READ_ONCE(adelie_period_ms))
			report_now_and_then();

		/* A round may come early, and a rest may then end before its deadline. */
		if (!busy)
			deadline = min(deadline, adelie_rest_ended);

		/* Even when the mover is late, it leaves other tasks half a period. */
		deadline = max(deadline + step, ktime_get() + step / 2);
		sleep_until(deadline, step);
		if (xchg(&plans_changed, false)) {
			deadline = ktime_get();
			busy = true;
			continue;
		}

		used = adelie_forget_use();
		busy = !run_round() || (used && in_a_row);
	}

	return 0;
}

/*
 * The interrupt that ends a rest would be lost on a CPU that is going down. So the
 * mover is woken beforehand, and does not rest until that is over.
 */
static int cpu_goes_down(unsigned int cpu)
{
	adelie_note_use();
	return 0;
}

/*
 * Only SCHED_DEADLINE outranks every real-time process. The mover reserves its
 * share of the CPU at boot, before a process can have taken it. The share is far
 * more than a round needs, because waiting for a preempted vCPU counts against it
 * too, and an overrun delays later rounds. With a deadline short of the period, the
 * scheduler frees the share as the mover sleeps after a short round, and sets no timer
 * to do so later.
 */
static int __init create_mover(void)
{
	static const struct sched_attr policy __initconst = {
		.sched_policy = SCHED_DEADLINE,
		.sched_flags = SCHED_FLAG_RECLAIM,
		.sched_runtime = 1250 * NSEC_PER_USEC,
		.sched_deadline = 4900 * NSEC_PER_USEC,
		.sched_period = 5 * NSEC_PER_MSEC,
	};
	struct task_struct *task;
	int err;

	if (!adelie_available())
		return 0;

	task = kthread_create(keep_moving, NULL, "adelie");
	err = PTR_ERR_OR_ZERO(task) ?: sched_setattr_nocheck(task, &policy) ?:
	      cpuhp_setup_state_nocalls(CPUHP_AP_ONLINE_DYN, "adelie:online", NULL, cpu_goes_down);
	if (err < 0)
		panic("Adelie: cannot start the thread that moves modules (%d)", err);

	adelie_forget_use();
	mover = task;
	wake_up_process(mover);
	return 0;
}
core_initcall(create_mover);

static int set_period(const char *text, const struct kernel_param *parameter)
{
	int err;

	/* The lock waits for a round in progress, so nothing moves after a write of 0 returns. */
	guard(adelie)();
	err = param_set_uint_minmax(text, parameter, 0, MAX_PERIOD_MS);
	if (err) {
		pr_err("period_ms takes a number from 0 to %ld, and stays %u\n", MAX_PERIOD_MS,
		       adelie_period_ms);
		return err;
	}

	adelie_restart_beat();
	if (mover) {
		WRITE_ONCE(plans_changed, true);
		adelie_note_use();
		wake_up_process(mover);
	}
	xenveil_report();
	return 0;
}

static const struct kernel_param_ops period_ops = { .set = set_period, .get = param_get_uint };
module_param_cb(period_ms, &period_ops, &adelie_period_ms, 0644);
MODULE_PARM_DESC(period_ms, "Milliseconds between moves; 0 holds modules still");
