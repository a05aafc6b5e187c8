/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Fast paths of a few small functions that modules call all the time, and for which
 * leaving the module would cost more than their work. Each macro either returns, or
 * falls through to the call of the real function. They have no frame and store no
 * address, so a trap can treat them like the first instruction of a function.
 */

#include <generated/adelie-offsets.h>

#include <asm/asm-offsets.h>

#if defined(CONFIG_PREEMPT_RCU) && !defined(CONFIG_PROVE_LOCKING) && \
	!defined(CONFIG_RCU_STRICT_GRACE_PERIOD)

.macro rcu_lock
	mov	%gs:pcpu_hot + X86_current_task, %rax
	incl	TASK_rcu_nesting(%rax)
	RET
	.set	.Lgoes_on, 0
.endm

.macro rcu_unlock
	mov	%gs:pcpu_hot + X86_current_task, %rax
	decl	TASK_rcu_nesting(%rax)
	jnz	8f
	cmpl	$0, TASK_rcu_special(%rax)
	jne	9f
8:	RET
9:	incl	TASK_rcu_nesting(%rax)
.endm

/* With this RCU, __cond_resched() does nothing unless should_resched(0). */
.macro resched
	cmpl	$0, %gs:pcpu_hot + X86_preempt_count
	je	9f
	xor	%eax, %eax
	RET
9:
.endm

#else

.irp name, rcu_lock, rcu_unlock, resched
.macro \name
.endm
.endr

#endif

/* The initial user namespace maps each id to itself. */
.macro same_id
	cmp	$init_user_ns, %rdi
	jne	9f
	mov	%esi, %eax
	RET
9:
.endm
