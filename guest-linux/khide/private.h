/* SPDX-License-Identifier: GPL-2.0-only */

#ifndef _KHIDE_PRIVATE_H
#define _KHIDE_PRIVATE_H

#undef pr_fmt
#define pr_fmt(fmt) "KHide: " fmt

#include <linux/bug.h>
#include <linux/extable.h>
#include <linux/jump_label.h>
#include <linux/khide.h>
#include <linux/khide-integrity.h>
#include <linux/khide-tables.h>
#include <linux/printk.h>
#include <linux/static_call.h>

#include <asm/extable.h>
#include <asm/orc_types.h>
#include <xen/interface/hvm/khide.h>

extern u8 khide_canary[];
extern unsigned long __start_mcount_loc[], __stop_mcount_loc[];
extern struct static_call_site __start_static_call_sites[], __stop_static_call_sites[];
extern char __static_call_text_start[], __static_call_text_end[];
extern struct bug_entry __start___bug_table[], __stop___bug_table[];
extern struct exception_table_entry __start___ex_table[], __stop___ex_table[];
extern int __start_orc_unwind_ip[], __stop_orc_unwind_ip[];
extern struct orc_entry __start_orc_unwind[], __stop_orc_unwind[];
extern unsigned int orc_lookup[], orc_lookup_end[];
void ftrace_regs_call(void);
int ftrace_is_dead(void);

/* Whole pages of code, and the tables that say where it gets patched. */
struct khide_text {
	void *start, *end;
	u32 flags;				/* of its extents */

	/* Entries outside the text are ignored. */
	struct jump_entry *jumps;
	size_t nr_jumps;
	struct static_call_site *static_calls;
	size_t nr_static_calls;
	const unsigned long *fentries;		/* ascending, and perhaps hidden */
	size_t nr_fentries;
	void * const *other_calls;
	size_t nr_other_calls;
	void *trampolines, *trampolines_end;	/* is searched for static calls' trampolines */

	void *data;				/* stays readable */
	size_t data_size;
};

int khide_call(unsigned int cmd, struct xen_khide_op *op);
int khide_hide(const struct khide_text *text);

/* Hands Xen whole pages that have no patch sites. */
int khide_hide_pages(void *start, size_t size, u32 flags);

/* The same, unless that would leave too little of khide_memory for modules. */
int khide_hide_sparingly(void *start, size_t size, u32 flags);
long khide_room_for_jit(void);
void khide_limit_jit(void);

/* Returns the flags of the transient extent at @addr, or 0 if there is none. */
u32 khide_flags_at(const void *addr);

/*
 * Keeps room in khide_memory for @size bytes, which nothing else may then take.
 * The promise ends when it is taken back, or used by khide_hide_promised().
 */
int khide_promise(size_t size);
void khide_take_back(size_t size);
int khide_hide_promised(void *start, size_t size, u32 flags);

/* Logs why the guest cannot be protected, and powers it off. It does not return. */
__printf(1, 2) void khide_give_up(const char *format, ...);

/*
 * Returns the patch sites in ascending order, with offsets from text->start, or
 * NULL without memory. The caller kvfree()s the list.
 */
struct xen_khide_site *khide_collect_sites(const struct khide_text *text,
					   size_t *nr);

/* aes.S */
extern void *const khide_half_keys[], *const khide_half_keys_end[];
void khide_aes_ctr(void *to, const void *from, size_t size, u64 position, u64 nonce);

/* Each load of a module draws a nonce above these. */
enum { PLAIN, TICKETS_NONCE, KERNEL_NONCE };

void khide_draw_key(void);
bool khide_has_key(void);

u64 khide_draw_nonce(struct module *mod);

/* These encrypt in place, or decrypt: a whole table, or the first @size bytes of each row. */
void khide_crypt_table(void *start, void *end, u64 nonce);
void khide_crypt_rows(void *rows, size_t count, size_t stride, size_t size, u64 nonce);

u8 *khide_sort_names(void);
void khide_hide_kallsyms(const u8 *sorted);

void khide_hide_kernel_tables(void);
void khide_hide_module_symbols(struct module *mod);

#endif /* _KHIDE_PRIVATE_H */
