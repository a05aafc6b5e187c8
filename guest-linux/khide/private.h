/* SPDX-License-Identifier: GPL-2.0-only */

#ifndef _KHIDE_PRIVATE_H
#define _KHIDE_PRIVATE_H

#undef pr_fmt
#define pr_fmt(fmt) "KHide: " fmt

#include <linux/jump_label.h>
#include <linux/khide.h>
#include <linux/printk.h>
#include <linux/static_call.h>

#include <xen/interface/hvm/khide.h>

extern u8 khide_canary[];
extern unsigned long __start_mcount_loc[], __stop_mcount_loc[];
extern struct static_call_site __start_static_call_sites[], __stop_static_call_sites[];
extern char __static_call_text_start[], __static_call_text_end[];
void ftrace_regs_call(void);
int ftrace_is_dead(void);

/* Whole pages of code, and the tables that say where it gets patched. */
struct khide_text {
	void *start, *end;
	bool transient;

	/* Entries outside the text are ignored. */
	struct jump_entry *jumps;
	size_t nr_jumps;
	struct static_call_site *static_calls;
	size_t nr_static_calls;
	const unsigned long *fentries;		/* ascending */
	size_t nr_fentries;
	void * const *other_calls;
	size_t nr_other_calls;
	void *trampolines, *trampolines_end;	/* is searched for static calls' trampolines */

	void *data;				/* stays readable */
	size_t data_size;
};

int khide_call(unsigned int cmd, struct xen_khide_op *op);
int khide_hide(const struct khide_text *text);

/*
 * Returns the patch sites in ascending order, with offsets from text->start, or
 * NULL without memory. The caller kvfree()s the list.
 */
struct xen_khide_site *khide_collect_sites(const struct khide_text *text,
					   size_t *nr);

#endif /* _KHIDE_PRIVATE_H */
