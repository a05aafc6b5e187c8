// SPDX-License-Identifier: GPL-2.0-only
/* What drivers expect of the kernel and the compiler, and would miss at another address. */

#include <linux/jump_label.h>
#include <linux/module.h>
#include <linux/stacktrace.h>
#include <linux/static_call.h>
#include <linux/timer.h>
#include <linux/uaccess.h>

#include "mover.h"

#define NOWHERE		8UL

static DEFINE_STATIC_KEY_FALSE(label);
static DEFINE_PER_CPU(unsigned long, per_cpu_word);
static DECLARE_COMPLETION(expired);

static noinline int read_kernel_inline(const int *address)
{
	int value;

	__get_kernel_nofault(&value, address, int, fault);
	return value;
fault:
	return -EFAULT;
}

/* Faults in the module's own code, in a routine with its own convention, and in an alternative. */
void probe_fixups(struct seq_file *out, unsigned long unused)
{
	static const int readable = 7;
	char buffer[100];
	u64 msr;
	int word;

	seq_printf(out, "%d %d %ld %lu %d", read_kernel_inline(&readable),
		   read_kernel_inline((int *)-PAGE_SIZE), get_user(word, (int __user *)NOWHERE),
		   copy_from_user(buffer, (void __user *)NOWHERE, sizeof(buffer)),
		   !rdmsrl_safe(MSR_EFER, &msr));
}

static noinline __noclone void complain_inner(void)
{
	WARN_ON(1);
}

static noinline __noclone void complain_outer(void)
{
	complain_inner();
	barrier();
}

void probe_warn(struct seq_file *out, unsigned long unused)
{
	complain_outer();
	seq_puts(out, "survived");
}

static noinline __noclone void trace_inner(struct seq_file *out)
{
	unsigned long frames[32];
	unsigned int count = stack_trace_save(frames, ARRAY_SIZE(frames), 0);

	for (unsigned int i = 0; i < count; i++)
		seq_printf(out, "%ps\n", (void *)frames[i]);
	seq_printf(out, "caller %ps\n", (void *)_RET_IP_);
}

void probe_trace(struct seq_file *out, unsigned long unused)
{
	trace_inner(out);
	barrier();
}

/* An argument of 0 or 1 turns the jump label off or on. A larger one is how often to run it. */
void probe_label(struct seq_file *out, unsigned long argument)
{
	unsigned long taken = 0;

	if (argument == 1)
		static_branch_enable(&label);
	else if (!argument)
		static_branch_disable(&label);

	for (unsigned long i = 0; i < max(argument, 1UL); i++)
		if (static_branch_unlikely(&label))
			taken++;
	seq_printf(out, "%lx", taken);
}

static long weigh(long a, long b, long c, long d, long e, long f, long g, long h, long i)
{
	return ((((a * 10 + b) * 10 + c) * 10 + d) * 10 + e) * 10000 + f * 1000 + g * 100 + h * 10 + i;
}

static long add_up(int count, ...)
{
	va_list arguments;
	long sum = 0;

	va_start(arguments, count);
	while (count--)
		sum += va_arg(arguments, int);
	va_end(arguments);
	return sum;
}

static int first(void)
{
	return 1;
}

static int second(void)
{
	return 2;
}

DEFINE_STATIC_CALL(mover_choice, first);

static void expire(struct timer_list *timer)
{
	complete(&expired);
}

/* Calls through pointers leave the module, and come back through a wrapper. */
void probe_calls(struct seq_file *out, unsigned long unused)
{
	static typeof(weigh) *weighing = weigh;
	static typeof(add_up) *adding = add_up;
	static DEFINE_TIMER(timer, expire);
	int chosen;

	static_call_update(mover_choice, first);
	chosen = static_call(mover_choice)();
	static_call_update(mover_choice, second);
	chosen = 10 * chosen + static_call(mover_choice)();

	mod_timer(&timer, jiffies);
	wait_for_completion(&expired);

	guard(preempt)();
	this_cpu_write(per_cpu_word, 5);
	*this_cpu_ptr(&per_cpu_word) += 1;

	seq_printf(out, "%ld %ld %d %d %lu %s %s %s", READ_ONCE(weighing)(1, 2, 3, 4, 5, 6, 7, 8, 9),
		   READ_ONCE(adding)(10, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10), READ_ONCE(weighing) == weigh,
		   chosen, this_cpu_read(per_cpu_word), "on", "the", "stack");
}

/* Takes both the fast and the slow path of a brief call, and of the shortcut for rescheduling. */
void probe_shortcuts(struct seq_file *out, unsigned long unused)
{
	int depth, scheduled = 0;

	rcu_read_lock();
	rcu_read_lock();
	rcu_read_unlock();
	depth = rcu_preempt_depth();
	WRITE_ONCE(current->rcu_read_unlock_special.b.need_qs, true);
	rcu_read_unlock();
	seq_printf(out, "%d %d %d", depth, rcu_preempt_depth(),
		   READ_ONCE(current->rcu_read_unlock_special.b.need_qs));

	preempt_disable();
	scheduled += cond_resched();
	preempt_enable();
	set_tsk_need_resched(current);
	set_preempt_need_resched();
	scheduled += cond_resched();

	seq_printf(out, " %d", scheduled);
}
