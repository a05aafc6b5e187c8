/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MOVER_H
#define MOVER_H

#include <linux/seq_file.h>

typedef void probe_fn(struct seq_file *out, unsigned long argument);

/* places.c */
probe_fn probe_where, probe_mapping, probe_sample, probe_leak, probe_sleep, probe_scan, probe_wake;
probe_fn probe_die, probe_spin, probe_hold, probe_brief, probe_stay, probe_oops, probe_stain;
probe_fn probe_long, probe_stale;

/* features.c */
probe_fn probe_fixups, probe_warn, probe_trace, probe_label, probe_calls, probe_shortcuts;

/* This lea is spelt in bytes, since the build turns _THIS_IP_ into the address that never moves. */
#define REAL_IP_IN_RAX	".byte 0x48, 0x8d, 0x05, 0, 0, 0, 0;"

static __always_inline unsigned long real_ip(void)
{
	unsigned long ip;

	asm volatile(REAL_IP_IN_RAX : "=a" (ip));
	return ip;
}

#endif /* MOVER_H */
