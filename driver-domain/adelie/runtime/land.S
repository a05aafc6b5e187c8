/* SPDX-License-Identifier: GPL-2.0-only */
/* Where a brief call returns to if a move has detached it from its generation. See pins.c. */

#include <linux/linkage.h>

#include <asm/nospec-branch.h>
#include <asm/percpu.h>
#include <asm/unwind_hints.h>
#include <generated/adelie-offsets.h>

#include "private.h"

#define RUNNING		PER_CPU_VAR(adelie_running)

	.text

/* The call makes room for the return address, and keeps calls and returns paired. */
SYM_CODE_START(adelie_land)
	UNWIND_HINT_UNDEFINED
	call	return_to_module
	ud2
SYM_CODE_END(adelie_land)

/* This ends like a stub whose module has moved, and changes no register but %r15. */
SYM_FUNC_START_LOCAL(return_to_module)
	push	PER_CPU_VAR(adelie_detached + DETACHED_return_address)
	pop	(%rsp)
	movq	$0, PER_CPU_VAR(adelie_detached + DETACHED_return_address)

1:	push	RUNNING
	movq	$0, RUNNING
	call	adelie_catch_up
	pop	%r15
	mov	%r15, RUNNING

	push	%rax
	mov	%r15d, %eax
	and	$2 * MAX_MODULES - 2, %eax
	mov	adelie_modules(, %rax, 4), %rax
	mov	MODULE_keys(%rax), %rax
	cmp	ADELIE_KEYS_TOKEN(%rax), %r15
	je	2f
	pop	%rax
	jmp	1b

2:	and	$1, %r15d
	mov	ADELIE_KEYS_DELTA(%rax, %r15, 8), %r15
	pop	%rax
	sub	%r15, (%rsp)
	RET
SYM_FUNC_END(return_to_module)
