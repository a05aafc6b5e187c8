// SPDX-License-Identifier: GPL-2.0-only
/*
 * Notices when module code runs. Code that has not run since its last move has left
 * its address nowhere, so it need not move again.
 */

#include <linux/irq_work.h>
#include <linux/rcuwait.h>
#include <linux/syscore_ops.h>
#include <linux/timekeeping.h>

#include "private.h"

unsigned long adelie_unused;
ktime_t adelie_rest_ended;

static ktime_t first_use;
static struct rcuwait waiter = __RCUWAIT_INITIALIZER(waiter);

static void wake_waiter(struct irq_work *work)
{
	rcuwait_wake_up(&waiter);
}

static struct irq_work wake_work = IRQ_WORK_INIT_HARD(wake_waiter);

/* A module may be called under the scheduler's locks or in an NMI, so this cannot wake a task. */
__visible void adelie_note_use(void)
{
	if (!READ_ONCE(adelie_unused))
		return;

	/* Once the flag is clear, other tasks run module code unnoticed. */
	guard(preempt_notrace)();
	WRITE_ONCE(first_use, ktime_get_mono_fast_ns());
	if (xchg(&adelie_unused, false) && rcuwait_active(&waiter))
		irq_work_queue(&wake_work);
}

/* Returns whether module code has run since the last call. Call it before publishing. */
bool adelie_forget_use(void)
{
	return !xchg(&adelie_unused, true);
}

/* Sleeps without a timer until module code has run. */
void adelie_wait_for_use(void)
{
	rcuwait_wait_event(&waiter, !smp_load_acquire(&adelie_unused), TASK_IDLE); /* see xchg() */
	WRITE_ONCE(adelie_rest_ended, READ_ONCE(first_use));
}

/* The interrupt that wakes the waiter may be lost in a suspend, so it is raised again. */
static void raise_again(void *unused)
{
	arch_irq_work_raise();
}

static const struct syscore_ops resume_ops = { .resume = raise_again };
static struct syscore resumes = { .ops = &resume_ops };

/* This comes after the APIC's own registration, and so resumes after it. */
static int __init watch_resumes(void)
{
	if (adelie_available())
		register_syscore(&resumes);
	return 0;
}
late_initcall(watch_resumes);
