// SPDX-License-Identifier: GPL-2.0-only
/* What the kernel's own page tables let it do at an address, and traps in the entry stubs. */

#include <linux/delay.h>
#include <linux/kdebug.h>
#include <linux/sched/task_stack.h>
#include <linux/uaccess.h>
#include <linux/unaligned.h>

#include <asm/apic.h>
#include <asm/lazarus.h>
#include <asm/nmi.h>
#include <asm/trapnr.h>

#include "probe.h"

#define NMIS		20000
#define NMI_TARGET	1

int probe_peek(unsigned long address, u8 *result)
{
	return copy_from_kernel_nofault(result, (void *)address, 8) ?: 8;
}

/* Tests whether the address is writable, by writing back the byte that is there. */
int probe_touch(unsigned long address, u8 *result)
{
	if (probe_peek(address, result) < 0)
		return -ENXIO;

	__put_kernel_nofault((void *)address, result, u8, fault);
	return 0;
fault:
	return -EFAULT;
}

int probe_jump(unsigned long address, u8 *result)
{
	((void (*)(void))address)();
	return 0;
}

/* Whether the bytes below, at the start of, and above the caller's stack can be read. */
int probe_stack(unsigned long unused, u8 *result)
{
	char *stack = task_stack_page(current), byte;

	result[0] = !copy_from_kernel_nofault(&byte, stack - 1, 1);
	result[1] = !copy_from_kernel_nofault(&byte, stack, 1);
	result[2] = !copy_from_kernel_nofault(&byte, stack + THREAD_SIZE, 1);
	return 3;
}

static unsigned long watch_start, watch_size;
static u32 taken, in_stubs, watched;

static int count_nmi(unsigned int type, struct pt_regs *regs)
{
	in_stubs += regs->ip >= LAZARUS_BASE && regs->ip < LAZARUS_END;
	watched += regs->ip - watch_start < watch_size;
	/* probe_nmis() reads the other two counters only after it has seen this one change. */
	smp_store_release(&taken, taken + 1);
	return NMI_HANDLED;
}

/*
 * Must run on another CPU than NMI_TARGET. Counts the NMIs taken, those in a stub, and those
 * between two offsets into the stubs, which are the halves of @range.
 */
int probe_nmis(unsigned long range, u8 *result)
{
	int err = register_nmi_handler(NMI_LOCAL, count_nmi, 0, "probe");

	if (err)
		return err;

	watch_start = LAZARUS_BASE + upper_32_bits(range);
	watch_size = lower_32_bits(range) - upper_32_bits(range);
	for (u32 sent = 0; sent < NMIS && !watched; sent++) {
		__apic_send_IPI_mask(cpumask_of(NMI_TARGET), NMI_VECTOR);
		/* Pairs with count_nmi(). */
		while (smp_load_acquire(&taken) <= sent)
			cpu_relax();
		usleep_range(20, 100);
	}
	unregister_nmi_handler(NMI_LOCAL, "probe");

	put_unaligned(taken, (u32 *)result);
	put_unaligned(in_stubs, (u32 *)result + 1);
	put_unaligned(watched, (u32 *)result + 2);
	taken = 0;
	in_stubs = 0;
	watched = 0;
	return 12;
}

static unsigned long stepped_at;

static int note_step(struct notifier_block *block, unsigned long event, void *data)
{
	struct pt_regs *regs = ((struct die_args *)data)->regs;

	if (event != DIE_DEBUG || user_mode(regs))
		return NOTIFY_DONE;

	stepped_at = regs->ip;
	regs->flags &= ~X86_EFLAGS_TF;
	return NOTIFY_STOP;
}

/*
 * Enters the stub of a harmless trap with the trap flag set, which no CPU would do. Returns the
 * address of the first single step that the kernel notices.
 */
int probe_step(unsigned long unused, u8 *result)
{
	struct notifier_block block = { .notifier_call = note_step };
	unsigned long stub = LAZARUS_BASE + X86_TRAP_SPURIOUS * LAZARUS_STUB_SIZE;

	register_die_notifier(&block);
	local_irq_disable();
	/* The first frame is the trap's, and stays on the stack. The second leads to the stub. */
	asm volatile("lea -40(%%rsp), %%rax; lea 1f(%%rip), %%rdx\n"
		     "pushq %[ss]; pushq %%rax; pushfq; pushq %[cs]; pushq %%rdx\n"
		     "pushq %[ss]; pushq %%rax; pushq %[flags]; pushq %[cs]; pushq %[stub]\n"
		     "iretq\n"
		     "1: add $40, %%rsp"
		     : ASM_CALL_CONSTRAINT
		     : [ss] "i" (__KERNEL_DS), [cs] "i" (__KERNEL_CS), [stub] "r" (stub),
		       [flags] "i" (X86_EFLAGS_FIXED | X86_EFLAGS_TF)
		     : "rax", "rdx", "memory");
	local_irq_enable();
	unregister_die_notifier(&block);

	put_unaligned(stepped_at, (u64 *)result);
	return sizeof(u64);
}
