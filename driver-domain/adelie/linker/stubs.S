/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The code between a moving module and the rest of the kernel. link_module.py appends a
 * line for each stub, in which "target.N" stands for a symbol of the module.
 */

#include <linux/linkage.h>

#include <asm/adelie-abi.h>
#include <asm/alternative.h>
#include <asm/nospec-branch.h>

#define RUNNING		%gs:adelie_running

/* Above an entry: its return address, then a pointer to two registers and the caller's. */
#define CALLER_FRAME	8
#define CALLER_ARGS	(3 * 8)

.macro begin name, section
	.section \section, "ax", @progbits
	.balign	16, 0x90
#ifdef CONFIG_CALL_PADDING
	.skip	CONFIG_FUNCTION_PADDING_BYTES, 0x90
#endif
	.type	\name, @function
\name:
.endm

.macro end name
	.size	\name, . - \name
.endm

/* What the kernel calls instead of a function. A section each, so that they are shuffled. */
.macro wrapper n, words, traced
	begin	wrapper.\n, .text..fixed.\n
	.if \traced
1:	call	__fentry__
	.pushsection __mcount_loc, "a", @progbits
	.quad	1b
	.popsection
	.endif
	mov	$keys, %r10
	mov	$entry.\n, %r11
	jmp	adelie_enter
	end	wrapper.\n

	/* Its call gives the function a return address within the module. */
	begin	entry.\n, .text..stubs
	.if \words
	mov	CALLER_FRAME(%rsp), %r10
	.set	.Lword, \words
	.rept	\words
	.set	.Lword, .Lword - 1
	push	CALLER_ARGS + 8 * .Lword(%r10)
	.endr
	.endif
	xor	%r11d, %r11d
	call	target.\n
	.if \words
	movq	%rsp, -8(%rsp)
	add	$8 * \words, %rsp
	.endif
	RET
	end	entry.\n
.endm

/* What the module calls instead of anything else. Without a shortcut it changes only the flags. */
.macro call_out n, words, paravirt, thunk, shortcut
	begin	exit.\n, .text..stubs
	.set	.Lgoes_on, 1
	\shortcut
	.if .Lgoes_on
	add	%r15, (%rsp)
	mov	$outside.\n, %r15
	/* The prefix makes room for an LFENCE. */
	.byte	0x2e
	jmp	__x86_indirect_thunk_r15
	.endif
	end	exit.\n

	begin	outside.\n, .text..fixed.calls
	push	RUNNING
	movq	$0, RUNNING
	.rept	\words
	push	8 * \words + 8(%rsp)
	.endr
	.if \paravirt
	ALTERNATIVE "paravirt_call target.\n", "call BUG_func", ALT_CALL_ALWAYS
	.else
	.ifnb \thunk
	/* By name, for objtool to list it among the retpolines. */
	.byte	0x2e
	call	\thunk
	.else
site.\n:
	call	target.\n
	.endif
	.endif
	.if \words
	add	$8 * \words, %rsp
	.endif

1:	pop	%r15
	mov	%r15, RUNNING
	cmp	keys + ADELIE_KEYS_TOKEN(%rip), %r15
	jne	2f
	and	$1, %r15d
	mov	keys + ADELIE_KEYS_DELTA(, %r15, 8), %r15
	sub	%r15, (%rsp)
	RET

	/* The unwinder may be preempted, and needs no generation. */
2:	push	RUNNING
	movq	$0, RUNNING
	call	adelie_catch_up
	jmp	1b
	end	outside.\n

	/* The kernel reads this once, to make the module's indirect call a direct one. */
	.if \paravirt
	.section .rodata..paravirt, "a", @progbits
	.balign	8
slot.\n:
	.quad	exit.\n
	.endif
.endm

.macro paravirt_call slot
	ANNOTATE_RETPOLINE_SAFE
	call	*\slot(%rip)
.endm

	.section ADELIE_KEYS_SECTION, "a", @progbits
	.balign	ADELIE_KEYS_SIZE
keys:
	.quad	ADELIE_VERSION
	.skip	ADELIE_KEYS_SIZE - 8
