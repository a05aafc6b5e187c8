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

/*
 * On entry to an entry stub, the stack holds its return address and then a pointer
 * to the frame of adelie_enter(). That frame has a saved register and a return
 * address, and above those are the caller's arguments.
 */
#define CALLER_FRAME	8
#define CALLER_ARGS	(2 * 8)

.macro begin name, section, suffix
	.section \section\suffix, "ax", @progbits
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

/*
 * The kernel calls a wrapper instead of the moving function. Each wrapper has a
 * section of its own, so that the wrappers are shuffled too.
 */
.macro wrapper n, words, traced
	begin	wrapper.\n, ADELIE_FIXED_TEXT, .\n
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

	/* The entry stub moves, so its call gives the function a return address in the module. */
	begin	entry.\n, ADELIE_STUBS_SECTION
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

/*
 * Moving code calls this instead of a function that does not move with it. Unless
 * it has a shortcut, the stub changes no register but the flags. The kernel's
 * gates.c reads the two instructions with which each way out ends.
 */
.macro call_out n, words, paravirt, thunk, shortcut
	begin	exit.\n, ADELIE_STUBS_SECTION
	\shortcut \n
	add	%r15, (%rsp)
	mov	$outside.\n, %r15
	/* The prefix makes room for an LFENCE. */
	.byte	0x2e
	jmp	__x86_indirect_thunk_r15
	.ifc \shortcut, brief
	end	usual.\n
	.else
	end	exit.\n
	.endif

	begin	outside.\n, ADELIE_FIXED_TEXT, .calls
	push	RUNNING
	movq	$0, RUNNING
	.rept	\words
	push	8 * \words + 8(%rsp)
	.endr
	.if \paravirt
	ALTERNATIVE "paravirt_call target.\n", "call BUG_func", ALT_CALL_ALWAYS
	.else
	.ifnb \thunk
	/* The thunk is called by its name, so that objtool lists it as a retpoline. */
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

	/* The module has moved. Catching up needs no generation, and may be preempted. */
2:	push	RUNNING
	movq	$0, RUNNING
	call	adelie_catch_up
	jmp	1b
	end	outside.\n

	/* The kernel reads this once, to make the module's indirect call a direct one. */
	.if \paravirt
	.section ADELIE_PARAVIRT_SECTION, "a", @progbits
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
