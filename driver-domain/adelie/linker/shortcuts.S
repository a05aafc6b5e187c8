/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What a stub can do instead of giving up its generation. Each macro has no frame
 * and stores no address, so a trap can treat it like a function's first instruction.
 */

#include <generated/adelie-offsets.h>

.macro none n
.endm

/*
 * The callee cannot sleep, so it returns straight to the caller. The stub's usual
 * way out follows as a function of its own, which only the kernel can lead to.
 */
.macro brief n
	mov	$target.\n, %r11
	.byte	0x2e
	jmp	__x86_indirect_thunk_r11
	int3
	end	exit.\n
	.type	usual.\n, @function
usual.\n:
.endm

/* This call can sleep, but hardly ever does: only if should_resched(0). */
.macro resched n
#if defined(CONFIG_PREEMPT_RCU) && !defined(CONFIG_PROVE_LOCKING)
	cmpl	$0, %gs:pcpu_hot + X86_preempt_count
	je	9f
	xor	%eax, %eax
	RET
9:
#endif
.endm
