/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef CALLS_H
#define CALLS_H

#define CALLS_IN_A_ROUND	8

struct calls {
	void (*brief)(unsigned long rounds);
	void (*sleeper)(unsigned long rounds);
	void (*nothing)(unsigned long rounds);
};

extern const struct calls calls;

void call_into_module(unsigned long rounds);
void set_up_kernel(void *stack_pointer);

#endif
