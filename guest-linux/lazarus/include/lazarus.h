/* SPDX-License-Identifier: GPL-2.0-only */
/* LAZARUS, user page tables that map nothing of the kernel: the hooks that the kernel calls. */

#ifndef _ASM_X86_LAZARUS_H
#define _ASM_X86_LAZARUS_H

#include <linux/const.h>

#include <asm/page_types.h>

/*
 * The stubs run in the hole above the vsyscall page, from where a direct jump
 * reaches all of the image.
 */
#define LAZARUS_BASE		_AC(0xffffffffff800000, UL)
#define LAZARUS_DATA		(LAZARUS_BASE + 16 * PAGE_SIZE)
#define LAZARUS_END		(LAZARUS_BASE + 32 * PAGE_SIZE)

#define LAZARUS_STUB_SIZE	32
#define LAZARUS_GATE_SIZE	8

/* The data is the operand of VERW and then a word for each CPU, all in cache lines of their own. */
#define LAZARUS_SCRATCH(cpu)	(LAZARUS_DATA + 64 * ((cpu) + 1))

#if CONFIG_NR_CPUS < 256
#define LAZARUS_MAX_CPUS	CONFIG_NR_CPUS
#else
#define LAZARUS_MAX_CPUS	256
#endif

#ifdef __ASSEMBLY__

/*
 * With LAZARUS on, a jump to @target is written over the next instructions at boot.
 * Otherwise this macro costs nothing.
 */
.macro LAZARUS_JUMP target
#ifdef CONFIG_XENVEIL_LAZARUS
	.set .Llazarus_\@, .
	.pushsection .lazarus_jumps, "a"
	.balign 8
	.quad .Llazarus_\@, \target
	.popsection
#endif
.endm

#else

#include <linux/types.h>

struct gate_struct;

#ifdef CONFIG_XENVEIL_LAZARUS

/* Set before the kernel has page tables of its own, and never changes. */
extern bool lazarus_enabled;

/* Returns whether LAZARUS is on, which its first call decides. If it is, PTI must be on too. */
bool lazarus_select(void);

/* Maps the stubs in the kernel's tables, and has @share() copy what user mode needs. */
void lazarus_map(void (*share)(unsigned long start, unsigned long end));

void lazarus_redirect_idt(struct gate_struct *idt);

/* Returns the address that this CPU's MSR must hold for system calls to arrive at @entry. */
unsigned long lazarus_stub_for(void *entry);

/*
 * Is @ip on the way from SYSENTER to the kernel's own entry? SYSENTER is the only
 * way into the kernel that leaves the trap flag set.
 */
bool lazarus_in_sysenter(unsigned long ip);

#else

#define lazarus_enabled false

static inline bool lazarus_select(void) { return false; }
static inline void lazarus_map(void (*share)(unsigned long start, unsigned long end)) {}
static inline void lazarus_redirect_idt(struct gate_struct *idt) {}
static inline unsigned long lazarus_stub_for(void *entry) { return (unsigned long)entry; }
static inline bool lazarus_in_sysenter(unsigned long ip) { return false; }

#endif

/* Does the range from @first to @last, inclusive, touch the stubs or their data? */
static __always_inline bool lazarus_overlaps(unsigned long first, unsigned long last)
{
	return lazarus_enabled && last >= LAZARUS_BASE && first < LAZARUS_END;
}

#endif /* __ASSEMBLY__ */

#endif /* _ASM_X86_LAZARUS_H */
