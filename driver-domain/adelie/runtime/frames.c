// SPDX-License-Identifier: GPL-2.0-only
/*
 * Carries calls that are in progress from one generation to the next.
 *
 * A module keeps its generation's delta in %r15 and adds it to each return address,
 * which leaves the offset in the module plus the key. So only %rip and %r15 tie a
 * running call to an address. A call out of the module that may sleep gives both up,
 * and so does a trap, which we call parking the module.
 */

#include <asm/insn.h>
#include <asm/unwind.h>

#include "private.h"

/*
 * Encrypts each return address with the current key, from the parked @regs up to
 * adelie_enter()'s frame. Returns the current token.
 */
static unsigned long rekey(const struct adelie_module *m, struct pt_regs *regs)
{
	unsigned long token = smp_load_acquire(&m->keys->token); /* see publish() */
	unsigned long old_key = key_of(m, regs->r15);
	struct unwind_state state;

	if (token == regs->r15)
		return token;

	adelie_note_use();
	for (__unwind_start(&state, current, regs, NULL); !unwind_done(&state);
	     unwind_next_frame(&state)) {
		unsigned long *slot = (unsigned long *)state.sp - 1;

		if (in_adelie_enter(*slot))
			return token;
		if (*slot - old_key >= m->size)
			break;
		*slot += key_of(m, token) - old_key;
	}

	panic("Adelie: a return address of %s is corrupt", m->mod->name);
}

static const struct adelie_module *module_or_panic(unsigned long token)
{
	return module_of(token) ?: (panic("Adelie: a saved token is corrupt"), NULL);
}

/* @token points into a stub's frame, where the return address lies just above the token. */
__visible void adelie_rekey_call(unsigned long *token, unsigned long bp)
{
	const struct adelie_module *m = module_or_panic(*token);
	unsigned long offset = token[1] - key_of(m, *token);
	struct pt_regs regs = {
		.ip = m->home + offset,
		.sp = (unsigned long)&token[2],
		.bp = bp,
		.r15 = *token,
		.cs = __KERNEL_CS,
	};

	if (offset >= m->size)
		panic("Adelie: a return address of %s is corrupt", m->mod->name);

	*token = rekey(m, &regs);
	token[1] = offset + key_of(m, *token);
}

/*
 * Is the return address at the top of the stack? If the function has a frame, the
 * top word is data, even if it looks like an address in the module.
 */
static bool has_no_frame(struct pt_regs *regs)
{
	struct unwind_state state;

	__unwind_start(&state, current, regs, NULL);
	return state.sp == regs->sp + sizeof(long);
}

enum adelie_trap __adelie_park(struct pt_regs *regs)
{
	unsigned long token = this_cpu_read(adelie_running);
	const struct adelie_module *m = module_of(token);
	unsigned long *top = (unsigned long *)regs->sp;
	enum adelie_trap trap = ADELIE_PARKED;

	if (!m || regs->ip - address_of(m, token) >= m->size ||
	    regs->r15 != m->keys->delta[token % 2]) {
		adelie_pin(regs);
		return ADELIE_PINNED;
	}

	regs->ip -= m->keys->shift[token % 2];
	regs->r15 = token;

	/*
	 * A return address is not encrypted just after its call and just before its
	 * return. Encrypt it here, so that rekey() can treat it like the others.
	 */
	if (*top - address_of(m, token) < m->size && has_no_frame(regs)) {
		*top += m->keys->delta[token % 2];
		trap = ADELIE_PARKED_AT_EDGE;
	}

	this_cpu_write(adelie_running, 0);
	return trap;
}

void __adelie_resume(struct pt_regs *regs, enum adelie_trap trap)
{
	const struct adelie_module *m;
	unsigned long token;

	if (trap == ADELIE_PINNED) {
		adelie_unpin();
		return;
	}

	m = module_or_panic(regs->r15);
	token = rekey(m, regs);
	regs->ip += m->keys->shift[token % 2];
	regs->r15 = m->keys->delta[token % 2];
	if (trap == ADELIE_PARKED_AT_EDGE)
		*(unsigned long *)regs->sp -= regs->r15;
	this_cpu_write(adelie_running, token);
}

bool __adelie_page_fault(struct pt_regs *regs, enum adelie_trap trap, unsigned long address)
{
	bool parked = trap != ADELIE_PINNED;
	unsigned long token = parked ? regs->r15 : this_cpu_read(adelie_running), ip, now;
	const struct adelie_module *m = module_of(token);

	if (!m || token != READ_ONCE(m->generations[token % 2].token))
		return false;

	now = smp_load_acquire(&m->keys->token); /* see publish() */
	ip = regs->ip + (parked ? m->keys->shift[token % 2] : 0);
	if (token == now || ip - address_of(m, token) >= generation_size(m) ||
	    address - ip >= MAX_INSN_SIZE)
		return false;

	if (parked) {
		adelie_check_in();
		return true;
	}

	/*
	 * Code that cannot be parked is in a gate, or at a stub's last jump. It is about
	 * to leave the generation, which it can do from the new one just as well.
	 */
	if (ip - address_of(m, token) < m->size &&
	    !within_module_mem_type(regs->r15, m->mod, MOD_TEXT))
		return false;

	regs->ip += address_of(m, now) - address_of(m, token);
	adelie_note_use();
	return true;
}

noinstr unsigned long adelie_shift_at(unsigned long ip)
{
	unsigned long token = this_cpu_read(adelie_running);
	const struct adelie_module *m = module_of(token);

	return m && ip - address_of(m, token) < m->size ? m->keys->shift[token % 2] : 0;
}
