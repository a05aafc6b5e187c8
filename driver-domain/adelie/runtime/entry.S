/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The kernel's half of the calls into and out of a moving module. The module's half
 * is in linker/stubs.S.
 */

#include <linux/export.h>
#include <linux/linkage.h>

#include <asm/asm-offsets.h>
#include <asm/nospec-branch.h>
#include <asm/page_types.h>
#include <asm/percpu.h>
#include <generated/adelie-offsets.h>

#include "private.h"

#define RUNNING		PER_CPU_VAR(adelie_running)
#define POOL(field)	PER_CPU_VAR(adelie_pool + POOL_##field)

/*
 * Calls the entry stub in the current generation. Its address is computed at the
 * last moment, so that nothing can save it on a stack.
 */
.macro CALL_GENERATION
	mov	RUNNING, %r15
	and	$1, %r15d
	add	ADELIE_KEYS_SHIFT(%r10, %r15, 8), %r11
	mov	ADELIE_KEYS_DELTA(%r10, %r15, 8), %r15
	CALL_NOSPEC r11
.endm

/* Calls a C function, and keeps each register that it could change. */
.macro CALL_SAVING function, load_arguments
	.irp	reg, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
	push	%\reg
	.endr
	\load_arguments
	call	\function
	.irp	reg, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
	pop	%\reg
	.endr
.endm

/* The first argument points to the saved %rax. */
.macro STACK_AND_USER
	lea	8 * 8(%rsp), %rdi
	mov	%r15, %rsi
.endm

.macro TOKEN_AND_FRAME
	lea	10 * 8(%rsp), %rdi
	mov	%rbp, %rsi
.endm

	.text

/*
 * A wrapper jumps here, with the module's keys in %r10 and the home address of the
 * function's entry stub in %r11. Above its return address, that stub finds a
 * pointer to this frame, from which it copies arguments. A trap in here is
 * ADELIE_PINNED, so this code is not preempted, and its generation and its pool
 * stay in place.
 */
SYM_FUNC_START(adelie_enter)
	push	%r15
.Lload:
	/* The token is read first, so that a new one is never seen with the old flag. */
	mov	ADELIE_KEYS_TOKEN(%r10), %r15
	mov	adelie_unused(%rip), %rax
	or	RUNNING, %rax
	jnz	.Lunusual
	mov	%r15, RUNNING
SYM_INNER_LABEL(adelie_entered, SYM_L_GLOBAL)
	/* Switch stacks only from the task's own, not from an interrupt's or a random one. */
	mov	PER_CPU_VAR(pcpu_hot + X86_top_of_stack), %rax
	sub	%rsp, %rax
	cmp	$THREAD_SIZE, %rax
	jae	.Lstay

	mov	POOL(FREE), %rax
	test	%rax, %rax
	jns	.Lmiss
	mov	STACK_TOP_NEXT(%rax), %r15
	mov	%r15, POOL(FREE)

	/*
	 * The user of a stack is identified by its task's address plus its start time,
	 * since a new task may get the address of a dead one.
	 */
	mov	PER_CPU_VAR(pcpu_hot + X86_current_task), %r15
	add	TASK_start_time(%r15), %r15
	cmp	STACK_TOP_USER(%rax), %r15
	jne	.Lnew_user
.Lswitch:
	/* The call starts as far below the top as the system call's random offset says. */
	mov	%rsp, (%rax)
	mov	%esp, %r15d
	and	$STACK_OFFSET_BITS, %r15d
	sub	%r15, %rax
	mov	%rsp, (%rax)
	mov	%rax, %rsp
	CALL_GENERATION
	mov	(%rsp), %r11d
	and	$STACK_OFFSET_BITS, %r11d
	add	%rsp, %r11

	/* Usually the pool is as this call left it, and the stack can go straight back. */
	mov	STACK_TOP_NEXT(%r11), %r10
	cmp	POOL(FREE), %r10
	jne	.Lchanged
.Lput_back:
	mov	%r11, POOL(FREE)
	pop	%rsp
.Lleave:
	movq	$0, RUNNING
	pop	%r15
	RET

.Lchanged:
	mov	POOL(FREE), %r10
	mov	%r10, STACK_TOP_NEXT(%r11)
	mov	POOL(EPOCH), %r10
	cmp	STACK_TOP_EPOCH(%r11), %r10
	je	.Lput_back
	mov	POOL(STALE), %r10
	mov	%r10, STACK_TOP_NEXT(%r11)
	mov	%r11, POOL(STALE)
	pop	%rsp
	jmp	.Lleave

.Lnew_user:
	CALL_SAVING adelie_claim_stack, STACK_AND_USER
	jmp	.Lswitch

.Lmiss:
	incq	POOL(MISSES)
.Lstay:
	push	%rsp
	CALL_GENERATION
	/*
	 * Erase the return address that the entry stub's call has left on this stack.
	 * On a random stack the next call overwrites it.
	 */
	movq	$0, -16(%rsp)
	pop	%r11
	jmp	.Lleave

.Lunusual:
	cmpq	$0, adelie_unused(%rip)
	je	.Lnested
	CALL_SAVING adelie_note_use
	jmp	.Lload

	/*
	 * A trap, or a brief call, has come here while the CPU depends on a generation.
	 * This call hides that generation's token, so it counts as a pin.
	 */
.Lnested:
	mov	RUNNING, %rax
	test	%rax, %rax
	jz	.Lload
	incl	PER_CPU_VAR(pcpu_hot + X86_preempt_count)
	incl	PER_CPU_VAR(adelie_pins)
	push	%rax
	mov	%r15, RUNNING
	lea	8(%rsp), %rax
	push	%rax
	CALL_GENERATION
	movq	$0, -16(%rsp)
	pop	%r11
	pop	RUNNING
	decl	PER_CPU_VAR(adelie_pins)
	decl	PER_CPU_VAR(pcpu_hot + X86_preempt_count)
	pop	%r15
	RET
SYM_INNER_LABEL(adelie_enter_end, SYM_L_GLOBAL)
SYM_FUNC_END(adelie_enter)
EXPORT_SYMBOL(adelie_enter)

/*
 * A stub calls this if its module has moved during a call out of the module. That
 * call's token lies above our return address. Some of the functions that modules
 * call preserve all registers, so this must too.
 */
SYM_FUNC_START(adelie_catch_up)
	CALL_SAVING adelie_rekey_call, TOKEN_AND_FRAME
	RET
SYM_FUNC_END(adelie_catch_up)
EXPORT_SYMBOL(adelie_catch_up)

/* A module's __builtin_return_address(). The stub that calls this has pushed the token. */
SYM_FUNC_START(adelie_caller)
	mov	8(%rsp), %rsi
	mov	(%rsp), %rdx
	jmp	adelie_decrypt
SYM_FUNC_END(adelie_caller)
EXPORT_SYMBOL(adelie_caller)
