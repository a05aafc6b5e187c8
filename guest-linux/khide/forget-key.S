/* SPDX-License-Identifier: GPL-2.0-only */
/* The entry code includes this, to keep the tables' key off the stacks of NMIs, #DB and #MC. */

/* While the key is live, it and all that is derived from it are in %r10 and these registers. */
#define KHIDE_SECRET_XMMS	0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11

/*
 * If @rip is where the key is live, erases the key from the registers, and sets
 * %r11 to have khide_aes_ctr() load it again. Use this before saving registers.
 *
 * It misses a machine check in the few instructions between an NMI and this macro,
 * and the other way round. Nobody in the guest can cause a machine check.
 */
.macro KHIDE_FORGET_KEY rip:req
#ifdef CONFIG_XENVEIL_KHIDE
	cmpq	$khide_key_live, \rip
	jb	.Lkey_not_live_\@
	cmpq	$khide_key_gone, \rip
	jae	.Lkey_not_live_\@
	xorl	%r10d, %r10d
	.irp	n, KHIDE_SECRET_XMMS
	pxor	%xmm\n, %xmm\n
	.endr
	movl	$1, %r11d
.Lkey_not_live_\@:
#endif
.endm
