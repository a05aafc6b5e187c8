// SPDX-License-Identifier: GPL-2.0-only
/* Leads every way into and out of the kernel through the stubs. */

#define pr_fmt(fmt) "LAZARUS: " fmt

#include <linux/init.h>
#include <linux/kprobes.h>
#include <linux/smp.h>

#include <asm/desc.h>
#include <asm/proto.h>
#include <asm/text-patching.h>

#include "stubs.h"

static const u8 lfence[] __initconst = { 0x0f, 0xae, 0xe8 };

static void __init write_jump(u8 *from, const u8 *to)
{
	union text_poke_insn jump;

	__text_gen_insn(&jump, JMP32_INSN_OPCODE, (void *)runs_at(from), (void *)runs_at(to),
			JMP32_INSN_SIZE);
	text_poke_early(from, &jump, JMP32_INSN_SIZE);
}

void __init lazarus_redirect_idt(gate_desc *idt)
{
	for (int vector = 0; lazarus_enabled && vector < NR_VECTORS; vector++) {
		unsigned long stub = runs_at(lazarus_vectors[vector]);
		gate_desc gate = idt[vector];

		write_jump(lazarus_vector_gates[vector], (u8 *)gate_offset(&gate));
		gate.offset_low = stub;
		gate.offset_middle = stub >> 16;
		gate.offset_high = stub >> 32;
		write_idt_entry(idt, vector, &gate);
	}
}

unsigned long lazarus_stub_for(void *entry)
{
	if (!lazarus_enabled)
		return (unsigned long)entry;

	if (entry == entry_SYSCALL_64)
		return runs_at(lazarus_syscalls[smp_processor_id()]);
#ifdef CONFIG_IA32_EMULATION
	if (entry == entry_SYSENTER_compat)
		return runs_at(lazarus_sysenter);
	if (entry == entry_SYSCALL_compat)
		return runs_at(lazarus_syscall32);
#endif
	WARN_ON(entry != entry_SYSCALL32_ignore);
	return runs_at(lazarus_syscall32_ignore);
}

#ifdef CONFIG_IA32_EMULATION
/* The SYSENTER stub ends where the next stub begins, and its gate is a single jump. */
bool notrace lazarus_in_sysenter(unsigned long ip)
{
	return lazarus_enabled &&
	       ((ip >= runs_at(lazarus_sysenter) && ip < runs_at(lazarus_syscall32)) ||
		ip == runs_at(lazarus_sysenter_gate));
}
NOKPROBE_SYMBOL(lazarus_in_sysenter);
#endif

/* This runs after the alternatives are applied, and before a second CPU or a process starts. */
static int __init write_jumps(void)
{
	if (!lazarus_enabled)
		return 0;

	/* This is checked only now, because earlier there is no console for the message. */
	if (nr_cpu_ids > LAZARUS_MAX_CPUS)
		panic("LAZARUS: too many possible CPUs; boot with nr_cpus=%d or lazarus=off",
		      LAZARUS_MAX_CPUS);

	for (const struct lazarus_jump *jump = __lazarus_jumps; jump < __lazarus_jumps_end; jump++) {
		u8 *from = jump->from;

		/*
		 * A jump within the kernel's own entry code skips a write to CR3. That
		 * write also kept speculation from passing SWAPGS, so an LFENCE takes
		 * its place.
		 */
		if (!in_stubs(from) && !in_stubs(jump->to)) {
			text_poke_early(from, lfence, sizeof(lfence));
			from += sizeof(lfence);
		}
		write_jump(from, jump->to);
	}

	pr_info("the user page tables map nothing of the kernel\n");
	return 0;
}
early_initcall(write_jumps);
