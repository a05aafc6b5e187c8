/* SPDX-License-Identifier: GPL-2.0-only */

#include <linux/export.h>
#include <linux/linkage.h>
#include <asm/page_types.h>
#include <asm/segment.h>

/*
 * Upstream keeps the operand of VERW among the entry code, where every return
 * to user mode would trap. PTI maps this page for user mode instead, so
 * nothing else may share it.
 */
	.section .rodata, "a"
	.balign PAGE_SIZE
SYM_DATA(x86_verw_sel, .word __KERNEL_DS)
	.balign PAGE_SIZE
EXPORT_SYMBOL_GPL(x86_verw_sel)

/*
 * Never called. Its immediate is the kernel's only declared data: a read that
 * runs over its end shows that data stays readable and code does not.
 */
	.text
SYM_FUNC_START(khide_canary)
	movabs	$0x216c6965766e6578, %rax	/* "xenveil!" */
	RET
SYM_FUNC_END(khide_canary)
