// SPDX-License-Identifier: GPL-2.0-only
/*
 * Translates moved and encrypted addresses, since ORC, kallsyms and the exception
 * tables know only home addresses.
 */

#include <linux/uaccess.h>

#include <asm/unwind.h>

#include "private.h"

/*
 * If *@address is in a live generation, replaces it with its home address and
 * returns the generation's token. Otherwise returns 0. Gates have no home, so if
 * they count, they become the addresses that follow the module's moving code.
 */
static unsigned long bring_home(unsigned long *address, bool with_gates)
{
	const struct adelie_module *m;

	if (!is_vmalloc_or_module_addr((void *)*address))
		return 0;

	for_each_adelie_module(m) {
		unsigned long size = with_gates ? generation_size(m) : m->size;

		for (int i = 0; i < ARRAY_SIZE(m->generations); i++) {
			unsigned long token = READ_ONCE(m->generations[i].token);

			if (token && *address - address_of(m, token) < size) {
				*address += m->home - address_of(m, token);
				return token;
			}
		}
	}

	return 0;
}

unsigned long adelie_home_of(unsigned long address)
{
	guard(preempt_notrace)();
	bring_home(&address, true);
	return address;
}

bool adelie_moves(unsigned long home)
{
	const struct adelie_module *m;

	guard(preempt_notrace)();
	for_each_adelie_module(m)
		if (m->keys && home - m->home < m->size)
			return true;

	return false;
}

__visible unsigned long adelie_decrypt(unsigned long value, unsigned long token,
				       unsigned long fallback)
{
	const struct adelie_module *m = module_of(token);

	if ((long)value < 0)
		return value;

	return m && value - key_of(m, token) < m->size ? value - key_of(m, token) + m->home :
							 fallback;
}

bool adelie_read_stack(const unsigned long *word, unsigned long *value)
{
	__get_kernel_nofault(value, word, unsigned long, gone);
	return true;
gone:
	return false;
}

void adelie_unwind(struct unwind_state *state)
{
	unsigned long token = 0, home;

	if (state->regs) {
		/* A process can jump to any address, and must not learn if a module is there. */
		if (!adelie_stack_of(state->regs) && user_mode(state->regs))
			return;

		token = bring_home(&state->ip, false);
		if (!token && state->full_regs)
			adelie_read_stack(&state->regs->r15, &token);
		state->adelie_token = token;
	} else if ((long)state->ip >= 0) {
		home = adelie_decrypt(state->ip, state->adelie_token, 0);

		/*
		 * If the last token does not fit, this may be the return address of a
		 * call out of a module, whose token lies just below it.
		 */
		if (!home && adelie_read_stack((unsigned long *)state->sp - 2, &token))
			home = adelie_decrypt(state->ip, state->adelie_token = token, 0);
		state->ip = home ?: state->ip;
	} else if (state->ip == (unsigned long)adelie_land && state->task == current) {
		state->adelie_token = this_cpu_read(adelie_detached.token);
		state->ip = adelie_decrypt(this_cpu_read(adelie_detached.return_address),
					   state->adelie_token, state->ip);
	} else if (state->ip < __START_KERNEL_map || this_cpu_read(adelie_running) ||
		   this_cpu_read(adelie_pins)) {
		/*
		 * The return address of a brief call is not encrypted, and a trap that
		 * parks nothing, such as an NMI, may find one that is not encrypted yet.
		 */
		state->adelie_token = bring_home(&state->ip, false) ?: state->adelie_token;
	}
}
