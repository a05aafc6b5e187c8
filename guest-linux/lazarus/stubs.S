/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * All the code that runs on the user tables. It is linked into the entry text and
 * runs at LAZARUS_BASE, so its relative jumps and operands must stay within this
 * file.
 *
 * An entry stub switches to the kernel's tables and jumps to a gate, which
 * only those tables map: a gate's jump gives away where the kernel is. An exit
 * stub is the tail of a return path, from its write to CR3 on.
 *
 * An NMI or a #DB that interrupts a stub returns to it on the kernel's tables. That
 * does an entry stub no harm. An exit stub then enters user mode on the kernel's
 * tables, in which PTI has made all of user space NX. So the first fetch faults,
 * and the kernel returns to user mode once more.
 */

#include <linux/linkage.h>

#include <asm/alternative.h>
#include <asm/asm-offsets.h>
#include <asm/cpufeatures.h>
#include <asm/errno.h>
#include <asm/irq_vectors.h>
#include <asm/lazarus.h>
#include <asm/percpu.h>
#include <asm/processor-flags.h>
#include <asm/segment.h>
#include <asm/trapnr.h>

#define USER_TABLES_BIT		PAGE_SHIFT
#define USER_CR3_BITS		((1 << USER_TABLES_BIT) | (1 << X86_CR3_PTI_PCID_USER_BIT))

/* X86_PF_USER | X86_PF_INSTR */
#define USER_FETCH		0x14

#define ALIAS(label)		(LAZARUS_BASE + (label - lazarus_stubs))
#define GATE(vector)		(lazarus_vector_gates + (vector) * LAZARUS_GATE_SIZE)

.macro KEEP_TLB reg:req
	ALTERNATIVE "", __stringify(btsq $(X86_CR3_PCID_NOFLUSH_BIT), \reg), X86_FEATURE_PCID
.endm

.macro KERNEL_TABLES reg:req
	movq	%cr3, \reg
	KEEP_TLB \reg
	andq	$~USER_CR3_BITS, \reg
	movq	\reg, %cr3
.endm

.macro CLEAR_BUFFERS
	ALTERNATIVE "", __stringify(verw LAZARUS_DATA), X86_FEATURE_CLEAR_CPU_BUF
.endm

.macro TO_KERNEL target:req
	LAZARUS_JUMP \target
	.skip	5, 0xcc
.endm

/*
 * This tests CR3, because the saved CS does not tell which tables are in use: IRET
 * can fault in an exit stub.
 */
.macro VECTOR_STUB gate:req if_on_kernel_tables=1f
	pushq	%rax
	movq	%cr3, %rax
	btrq	$USER_TABLES_BIT, %rax
	jnc	\if_on_kernel_tables
	andb	$~(1 << (X86_CR3_PTI_PCID_USER_BIT - 8)), %ah
	KEEP_TLB %rax
	movq	%rax, %cr3
1:	popq	%rax
	jmp	\gate
.endm

/*
 * The kernel recognizes a faulting IRET by the address native_irq_return_iret. So
 * if the stubs' IRET has faulted, this gate writes that address into the frame. It
 * must not do so for a fault from user mode: a process could jump to the address of
 * our IRET, and read the kernel's from its signal frame.
 */
.macro IRET_FAULT_GATE vector:req
.Liret_fault_\vector:
	testb	$3, 16(%rsp)			/* CS is user mode's */
	jnz	GATE(\vector)
	cmpq	$ALIAS(.Liret), 8(%rsp)
	jne	GATE(\vector)
	movq	$native_irq_return_iret, 8(%rsp)
	jmp	GATE(\vector)
.endm

	.section .entry.text, "ax"
	.balign	PAGE_SIZE, 0xcc
SYM_CODE_START_NOALIGN(lazarus_stubs)

SYM_INNER_LABEL(lazarus_vectors, SYM_L_GLOBAL)
	vector = 0
	.rept	NR_VECTORS
	.if	vector == X86_TRAP_PF
	VECTOR_STUB .Liret_fault_14 .Lfault_on_kernel_tables
	.elseif	vector == X86_TRAP_DF
	VECTOR_STUB .Liret_fault_8
	.elseif	vector == X86_TRAP_NP
	VECTOR_STUB .Liret_fault_11
	.elseif	vector == X86_TRAP_SS
	VECTOR_STUB .Liret_fault_12
	.elseif	vector == X86_TRAP_GP
	VECTOR_STUB .Liret_fault_13
	.else
	VECTOR_STUB GATE(vector)
	.endif
	vector = vector + 1
	.org	lazarus_vectors + vector * LAZARUS_STUB_SIZE, 0xcc
	.endr

/*
 * Each CPU has its own SYSCALL stub, with the address of its scratch word built in.
 * No register is free, and GS points into the direct map, which the user tables
 * lack.
 */
SYM_INNER_LABEL(lazarus_syscalls, SYM_L_GLOBAL)
	cpu = 0
	.rept	LAZARUS_MAX_CPUS
	movq	%rsp, LAZARUS_SCRATCH(cpu)
	KERNEL_TABLES %rsp
	jmp	.Lsyscall_gates + cpu * LAZARUS_STUB_SIZE
	cpu = cpu + 1
	.org	lazarus_syscalls + cpu * LAZARUS_STUB_SIZE, 0xcc
	.endr

#ifdef CONFIG_IA32_EMULATION
SYM_INNER_LABEL(lazarus_sysenter, SYM_L_GLOBAL)
	VECTOR_STUB lazarus_sysenter_gate

/* R8 is free to use here, since entry_SYSCALL_compat overwrites it too. */
SYM_INNER_LABEL(lazarus_syscall32, SYM_L_GLOBAL)
	KERNEL_TABLES %r8
	jmp	.Lsyscall32_gate

SYM_INNER_LABEL(lazarus_exit_sysretl, SYM_L_GLOBAL)
	movq	%r8, %cr3
	xorl	%r8d, %r8d
	xorl	%r9d, %r9d
	xorl	%r10d, %r10d
	swapgs
	CLEAR_BUFFERS
	sysretl
	int3
#endif

SYM_INNER_LABEL(lazarus_syscall32_ignore, SYM_L_GLOBAL)
	movl	$-ENOSYS, %eax
	CLEAR_BUFFERS
	sysretl
	int3

SYM_INNER_LABEL(lazarus_exit_sysretq, SYM_L_GLOBAL)
	movq	%rdi, %cr3
	popq	%rax
	popq	%rdi
	popq	%rsp
	swapgs
	CLEAR_BUFFERS
	sysretq
	int3

SYM_INNER_LABEL(lazarus_exit_iret, SYM_L_GLOBAL)
	movq	%rdi, %cr3
	popq	%rax
	popq	%rdi
	swapgs
	CLEAR_BUFFERS
	testb	$3, 8(%rsp)			/* CS is user mode's */
	jz	.Lnot_to_user
#ifdef CONFIG_X86_ESPFIX64
	testb	$4, 4*8(%rsp)			/* SS is in the LDT */
	jnz	.Lespfix
#endif
.Liret:
	iretq
.Lnot_to_user:
	ud2

#ifdef CONFIG_X86_ESPFIX64
.Lespfix:
	VECTOR_STUB .Lespfix_gate

SYM_INNER_LABEL(lazarus_exit_espfix, SYM_L_GLOBAL)
	movq	%rdi, %cr3
	popq	%rax
	swapgs
	popq	%rdi
	movq	%rax, %rsp
	popq	%rax
	CLEAR_BUFFERS
	jmp	.Liret
#endif

	.balign	PAGE_SIZE, 0xcc
SYM_INNER_LABEL(lazarus_gates, SYM_L_GLOBAL)

.Lsyscall_gates:
	cpu = 0
	.rept	LAZARUS_MAX_CPUS
	swapgs
	movq	__percpu pcpu_hot + X86_top_of_stack, %rsp
	pushq	$__USER_DS
	pushq	LAZARUS_SCRATCH(cpu)
	pushq	%r11
	pushq	$__USER_CS
	pushq	%rcx
	TO_KERNEL entry_SYSCALL_64_after_hwframe
	cpu = cpu + 1
	.org	.Lsyscall_gates + cpu * LAZARUS_STUB_SIZE, 0xcc
	.endr

/* lazarus_redirect_idt() fills these with jumps to the handlers in the IDT. */
SYM_INNER_LABEL(lazarus_vector_gates, SYM_L_GLOBAL)
	.skip	NR_VECTORS * LAZARUS_GATE_SIZE, 0xcc

	.irp	number, 8, 11, 12, 13, 14
	IRET_FAULT_GATE \number
	.endr

/*
 * A fetch from user mode that faults on the kernel's tables is the case described
 * at the top of this file. It goes to the handler of X86_TRAP_SPURIOUS, which does
 * nothing but return on the right tables. If the fault was real, it comes again.
 */
.Lfault_on_kernel_tables:
	movl	8(%rsp), %eax
	notl	%eax
	testl	$USER_FETCH, %eax
	popq	%rax
	jnz	.Liret_fault_14
	addq	$8, %rsp
	jmp	GATE(X86_TRAP_SPURIOUS)

#ifdef CONFIG_IA32_EMULATION
SYM_INNER_LABEL(lazarus_sysenter_gate, SYM_L_GLOBAL)
	TO_KERNEL entry_SYSENTER_compat
.Lsyscall32_gate:
	TO_KERNEL entry_SYSCALL_compat
#endif
#ifdef CONFIG_X86_ESPFIX64
.Lespfix_gate:
	TO_KERNEL native_irq_return_ldt
#endif

	.balign	PAGE_SIZE, 0xcc
SYM_INNER_LABEL(lazarus_stubs_end, SYM_L_GLOBAL)
SYM_CODE_END(lazarus_stubs)
