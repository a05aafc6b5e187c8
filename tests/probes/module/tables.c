// SPDX-License-Identifier: GPL-2.0-only
/* Lookups in the tables that locate code. */

#include <linux/delay.h>
#include <linux/file.h>
#include <linux/kallsyms.h>
#include <linux/kprobes.h>
#include <linux/stacktrace.h>
#include <linux/unaligned.h>
#include <linux/vmalloc.h>
#include <linux/workqueue.h>

#include <asm/apic.h>
#include <asm/fpu/api.h>
#include <asm/nmi.h>
#include <asm/tsc.h>

#include "probe.h"

#define DEPTH		32
#define TARGET_CPU	1
#define CAUGHT_NMIS	300
#define MAX_NMIS	20000
#define CIPHER_SIZE	0x400

#define EACH_XMM(instruction)	\
	".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15; " instruction "; .endr"

struct xmms {
	u8 bytes[16 * 16];
};

/* What a reader who watched the NMI stack all the time could have seen, and more. */
struct snapshot {
	struct pt_regs regs;
	struct xmms xmms;
};

static struct snapshot *snapshots;
static unsigned long cipher;
static u32 taken, caught, interrupts, lookups, wrong;
static bool storming;

static void save_xmms(struct xmms *to)
{
	asm volatile(EACH_XMM("movdqu %%xmm\\n, \\n * 16(%0)") : : "r" (to) : "memory");
}

static void load_xmms(const struct xmms *from)
{
	asm volatile(EACH_XMM("movdqu \\n * 16(%0), %%xmm\\n") : : "r" (from) : "memory");
}

static bool names_itself(void *function, const char *name)
{
	char found[KSYM_SYMBOL_LEN];

	sprint_symbol_no_offset(found, (unsigned long)function);
	return !strcmp(found, name);
}

/* The handlers look something up too, and so use the cipher that they have interrupted. */
static int on_nmi(unsigned int type, struct pt_regs *regs)
{
	if (regs->ip - cipher < CIPHER_SIZE && caught < CAUGHT_NMIS) {
		snapshots[caught].regs = *regs;
		save_xmms(&snapshots[caught++].xmms);
	}
	wrong += !names_itself(vfree, "vfree");

	/* probe_storm() reads the other counters only after it has seen this one change. */
	smp_store_release(&taken, taken + 1);
	return NMI_HANDLED;
}

static void on_interrupt(void *unused)
{
	interrupts++;
	wrong += !names_itself(vfree, "vfree");
}

static void look_up(struct work_struct *work)
{
	struct xmms before, after;

	for (int i = 0; i < sizeof(before.bytes); i++)
		before.bytes[i] = i;

	while (READ_ONCE(storming)) {
		kernel_fpu_begin();
		load_xmms(&before);
		wrong += !names_itself(kfree, "kfree");
		save_xmms(&after);
		kernel_fpu_end();

		wrong += !!memcmp(&before, &after, sizeof(before));
		lookups++;
		cond_resched();
	}
}

/*
 * Must run on another CPU than TARGET_CPU, which it has look up symbols under
 * interrupts and NMIs. The registers of the NMIs that hit the cipher, at @address,
 * stay in memory. Returns their number, and those of interrupts, lookups and
 * wrong results.
 */
int probe_storm(unsigned long address, u8 *result)
{
	static DECLARE_WORK(work, look_up);
	int err;

	snapshots = vcalloc(CAUGHT_NMIS, sizeof(*snapshots));
	if (!snapshots)
		return -ENOMEM;

	err = register_nmi_handler(NMI_LOCAL, on_nmi, 0, "storm");
	if (err)
		return err;

	cipher = address;
	storming = true;
	schedule_work_on(TARGET_CPU, &work);
	for (u32 sent = 0; sent < MAX_NMIS && caught < CAUGHT_NMIS; sent++) {
		smp_call_function_single(TARGET_CPU, on_interrupt, NULL, false);
		ndelay(get_random_u32_below(30000));
		__apic_send_IPI_mask(cpumask_of(TARGET_CPU), NMI_VECTOR);
		/* Pairs with on_nmi(). */
		while (smp_load_acquire(&taken) <= sent)
			cpu_relax();
		cond_resched();
	}
	WRITE_ONCE(storming, false);
	flush_work(&work);
	unregister_nmi_handler(NMI_LOCAL, "storm");

	put_unaligned(caught, (u32 *)result);
	put_unaligned(interrupts, (u32 *)result + 1);
	put_unaligned(lookups, (u32 *)result + 2);
	put_unaligned(wrong, (u32 *)result + 3);
	return 4 * sizeof(u32);
}

/* Returns the frames of a backtrace, and the fewest TSC ticks for it, with names if @named. */
int probe_backtrace(unsigned long named, u8 *result)
{
	unsigned long frames[DEPTH];
	char name[KSYM_SYMBOL_LEN];
	u64 fewest = U64_MAX, count;

	for (int round = 0; round < 20; round++) {
		u64 start = rdtsc_ordered();

		count = stack_trace_save(frames, DEPTH, 0);
		for (int i = 0; named && i < count; i++)
			snprintf(name, sizeof(name), "%pB", (void *)frames[i]);
		fewest = min(fewest, rdtsc_ordered() - start);
	}

	put_unaligned(count, (u64 *)result);
	put_unaligned(fewest, (u64 *)result + 1);
	return 2 * sizeof(u64);
}

static u8 deep_result[RESULT_SIZE];
static unsigned long deep_named;

static int trace_from_kprobe(struct kprobe *probe, struct pt_regs *regs)
{
	if (!deep_result[0])
		probe_backtrace(deep_named, deep_result);
	return 0;
}

/* The same from a function that ext4 calls, while it creates or truncates /mnt/traced. */
int probe_ext4_backtrace(unsigned long named, u8 *result)
{
	struct kprobe probe = { .symbol_name = "bdev_getblk", .pre_handler = trace_from_kprobe };
	struct file *file;
	int err;

	deep_result[0] = 0;
	deep_named = named;
	err = register_kprobe(&probe);
	if (err)
		return err;

	file = filp_open("/mnt/traced", O_WRONLY | O_CREAT | O_TRUNC, 0600);
	if (!IS_ERR(file))
		fput(file);
	unregister_kprobe(&probe);

	memcpy(result, deep_result, RESULT_SIZE);
	return PTR_ERR_OR_ZERO(file) ?: 2 * sizeof(u64);
}
