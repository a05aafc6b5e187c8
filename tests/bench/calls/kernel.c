// SPDX-License-Identifier: GPL-2.0-only
/*
 * What the module and the real entry.S need of the kernel. The callees are empty, so
 * that only the calls are timed. A process has a GS base of 0, with which per-CPU
 * variables are plain ones.
 */

#include <linux/delay.h>

#include "calls.h"
#include "private.h"

DEFINE_PER_CPU(unsigned long, adelie_running);
DEFINE_PER_CPU(unsigned int, adelie_pins);
DEFINE_PER_CPU(struct adelie_pool, adelie_pool);
DEFINE_PER_CPU_ALIGNED(struct pcpu_hot, pcpu_hot);
unsigned long adelie_unused;

noinline void __rcu_read_lock(void)
{
}

noinline void msleep(unsigned int milliseconds)
{
}

void call_into_module(unsigned long rounds)
{
	for (rounds *= CALLS_IN_A_ROUND; rounds--;)
		READ_ONCE(calls.nothing)(0);
}

void set_up_kernel(void *stack_pointer)
{
	static u8 stack[THREAD_SIZE] __aligned(PAGE_SIZE);
	static struct task_struct task;
	struct adelie_stack_top *top = (struct adelie_stack_top *)(stack + THREAD_SIZE) - 1;

	top->user = (unsigned long)&task;
	this_cpu_write(adelie_pool.free, top);
	this_cpu_write(pcpu_hot.current_task, &task);
	this_cpu_write(pcpu_hot.top_of_stack, (unsigned long)stack_pointer);
}
