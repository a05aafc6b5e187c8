// SPDX-License-Identifier: GPL-2.0-only
/*
 * Keeps track of the CPUs that may still return into an old generation.
 *
 * A trap cannot park code that is in a brief call, or is passing between a module
 * and the kernel. It pins that code to the CPU instead. A move detaches a brief call
 * from its generation, by having it return to adelie_land(). In the other cases, and if
 * the call is being traced, the CPU lags. Each later trap tries again, until it finds a
 * call to detach, or the code has faulted on the old address or has left the module.
 */

#include <linux/trace_recursion.h>

#include <asm/unwind.h>

#include "private.h"

/* What the first pin has interrupted. It is NULL if that may be changing the pool of stacks. */
static DEFINE_PER_CPU(struct pt_regs *, pinned_regs);
static DEFINE_PER_CPU(unsigned long, pinned_token);

struct cpumask adelie_lagging;

void adelie_pin(struct pt_regs *regs)
{
	__preempt_count_add(1);
	if (this_cpu_inc_return(adelie_pins) == 1 && !in_adelie_enter(regs->ip)) {
		this_cpu_write(pinned_regs, regs);
		this_cpu_write(pinned_token, this_cpu_read(adelie_running));

		/* A lagging CPU cannot check in under a second pin, as in this trap's softirq. */
		adelie_check_in();
	}
}

void adelie_unpin(void)
{
	if (!this_cpu_dec_return(adelie_pins))
		this_cpu_write(pinned_regs, NULL);
	__preempt_count_sub(1);
}

void adelie_abandon_call(void)
{
	/* make_task_dead() puts the preemption count right. */
	guard(irqsave)();
	this_cpu_write(adelie_running, 0);
	this_cpu_write(adelie_pins, 0);
	this_cpu_write(pinned_regs, NULL);
	this_cpu_write(adelie_detached.return_address, 0);
}

/* A tracer that hooks a return reads the address, and replaces it only later. */
static bool in_tracer(void)
{
#ifdef CONFIG_TRACING
	/* Of the other bits, TRACE_IRQ_BIT can stay set long after a tracer has stopped. */
	return current->trace_recursion & TRACE_CONTEXT_MASK;
#else
	return false;
#endif
}

/* Looks for the plain return address of a brief call, and takes it off the stack. */
static bool detach(const struct adelie_module *m, unsigned long token, struct pt_regs *regs)
{
	struct unwind_state state;

	if (token != READ_ONCE(m->generations[token % 2].token) ||
	    !core_kernel_text(regs->ip) || in_tracer())
		return false;

	for (__unwind_start(&state, current, regs, NULL);
	     !unwind_done(&state) && !unwind_error(&state) && !state.regs;
	     unwind_next_frame(&state)) {
		unsigned long *slot = (unsigned long *)state.sp - 1;

		if (*slot - address_of(m, token) < m->size) {
			this_cpu_write(adelie_detached.token, token);
			this_cpu_write(adelie_detached.return_address,
				       *slot + m->keys->delta[token % 2]);
			*slot = (unsigned long)adelie_land;
			return true;
		}
		if (!core_kernel_text(*slot) || in_adelie_enter(*slot))
			break;
	}

	return false;
}

static bool leave_old_generation(void)
{
	struct pt_regs *regs = this_cpu_read(pinned_regs);
	unsigned long token = this_cpu_read(pinned_token);
	unsigned int pins = this_cpu_read(adelie_pins);
	const struct adelie_module *m = module_of(token);

	if (!pins)
		return true;
	if (pins > 1 || !regs || !m)
		return false;

	return token == READ_ONCE(m->keys->token) ||
	       this_cpu_read(adelie_detached.return_address) || detach(m, token, regs);
}

/* Takes this CPU off the lagging ones if it can. The caller is a trap, with interrupts off. */
void adelie_check_in(void)
{
	unsigned int cpu = smp_processor_id();

	if (in_nmi() || !cpumask_test_cpu(cpu, &adelie_lagging) || !leave_old_generation())
		return;

	adelie_swap_stacks();
	cpumask_clear_cpu(cpu, &adelie_lagging);
}
