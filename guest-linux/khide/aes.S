/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * AES-128 in counter mode, with round keys that are immediates in hidden code.
 *
 * The kernel's own AES keeps its keys in memory, and cannot run in an NMI. This one
 * saves the few SSE registers that it needs, and never stores a key or a state.
 * The caller has interrupts off. Whatever else can interrupt it erases the key with
 * KHIDE_FORGET_KEY, after which the interrupted step is done again.
 */

#include <linux/init.h>
#include <linux/linkage.h>

#include <asm/asm.h>

#include "forget-key.S"

#define TO		%rdi
#define FROM		%rsi
#define END		%rdx
#define POSITION	%rcx
#define NONCE		%r8
#define HALF_KEY	%r10
#define FORGOTTEN	%r11d
#define STATE		%xmm11
#define INPUT		%xmm12

#define ALL_XMMS	KHIDE_SECRET_XMMS, 12
#define FRAME_SIZE	(13 * 16)

.macro LOAD_HALF_KEY
	movabsq	$0, HALF_KEY
.Lafter_half_key_\@:
	.pushsection .init.rodata, "a"
	.quad	.Lafter_half_key_\@ - 8
	.popsection
.endm

	.section .init.rodata, "a"
	.balign	8
SYM_DATA_START(khide_half_keys)

#ifdef CONFIG_XENVEIL_FGKASLR
	.section .text.khide_aes_ctr, "ax"
#else
	.text
#endif

/*
 * void khide_aes_ctr(void *to, const void *from, size_t size, u64 position, u64 nonce)
 *
 * @size is a multiple of 16, and not 0. The counter block is the position and the
 * nonce, and the position grows by 16 with each block.
 */
SYM_FUNC_START(khide_aes_ctr)
	/* A bad pointer must fault now, as an oops would leave the key in the task's FPU state. */
	movb	(FROM), %al
	movb	-1(FROM, END), %al

	subq	$FRAME_SIZE, %rsp
	.irp	n, ALL_XMMS
	movdqu	%xmm\n, \n * 16(%rsp)
	.endr
	movdqu	(FROM), INPUT
	subq	POSITION, TO
	subq	POSITION, FROM
	addq	POSITION, END

SYM_INNER_LABEL(khide_key_live, SYM_L_GLOBAL)
.Lload_key:
	xorl	FORGOTTEN, FORGOTTEN
	.irp	n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
	LOAD_HALF_KEY
	movq	HALF_KEY, %xmm\n
	LOAD_HALF_KEY
	.if	\n == 0
	xorq	NONCE, HALF_KEY		/* is the same as adding it to each counter block */
	.endif
	pinsrq	$1, HALF_KEY, %xmm\n
	.endr
	xorl	%r10d, %r10d
	/* A block that is encrypted with only the last round keys would give them away. */
	testl	FORGOTTEN, FORGOTTEN
	jnz	.Lload_key

.Lblock:
	movq	POSITION, STATE
	pxor	%xmm0, STATE
	.irp	n, 1, 2, 3, 4, 5, 6, 7, 8, 9
	aesenc	%xmm\n, STATE
	.endr
	aesenclast %xmm10, STATE
	pxor	INPUT, STATE
	movdqu	STATE, (TO, POSITION)
	testl	FORGOTTEN, FORGOTTEN
	jnz	.Lload_key

	addq	$16, POSITION
	cmpq	END, POSITION
	je	.Lrestore
	movdqu	(FROM, POSITION), INPUT
	jmp	.Lblock

.Lrestore:
	xorl	FORGOTTEN, FORGOTTEN
	.irp	n, ALL_XMMS
	movdqu	\n * 16(%rsp), %xmm\n
	.endr
SYM_INNER_LABEL(khide_key_gone, SYM_L_GLOBAL)
	testl	FORGOTTEN, FORGOTTEN
	jnz	.Lrestore

	addq	$FRAME_SIZE, %rsp
	RET
SYM_FUNC_END(khide_aes_ctr)

/* A hardware breakpoint in here would have its step done again for ever. */
_ASM_NOKPROBE(khide_key_live)

	.section .init.rodata, "a"
SYM_DATA_END_LABEL(khide_half_keys, SYM_L_GLOBAL, khide_half_keys_end)
