// SPDX-License-Identifier: GPL-2.0-only
/* Lists the instructions that the kernel may patch once they are hidden. */

#include <linux/slab.h>
#include <linux/unaligned.h>

#include <asm/text-patching.h>

#include "private.h"

#define TRAMPOLINE_ALIGN	4
#define TRAMPOLINE_SIZE		8
#define TRAMPOLINE_UD1		0xccb90f

struct site_list {
	const struct khide_text *text;
	struct xen_khide_site *sites;	/* NULL while only counting */
	size_t nr;
};

static bool within(const struct khide_text *text, const void *addr)
{
	return addr >= text->start && addr < text->end;
}

static void add(struct site_list *list, const void *addr, u32 kind, s32 distance)
{
	if (!within(list->text, addr))
		return;

	if (list->sites)
		list->sites[list->nr] = (struct xen_khide_site) {
			addr - list->text->start, kind, distance
		};
	list->nr++;
}

static void add_jump_labels(struct site_list *list)
{
#ifdef CONFIG_JUMP_LABEL
	for (size_t i = 0; i < list->text->nr_jumps; i++) {
		const struct jump_entry *entry = &list->text->jumps[i];
		const u8 *code = (u8 *)khide_jump_code(entry);
		bool is_short;

		/* Do not read a site outside this text, which may be hidden already. */
		if (!within(list->text, code))
			continue;

		is_short = *code == JMP8_INSN_OPCODE || *code == x86_nops[JMP8_INSN_SIZE][0];
		add(list, code, is_short ? XEN_KHIDE_SITE_jump2 : XEN_KHIDE_SITE_jump5,
		    (u8 *)khide_jump_target(entry) - code);
	}
#endif
}

static void add_static_calls(struct site_list *list)
{
	for (size_t i = 0; i < list->text->nr_static_calls; i++) {
		const struct static_call_site *site = &list->text->static_calls[i];
		bool tail = (unsigned long)offset_to_ptr(&site->key) & STATIC_CALL_SITE_TAIL;

		add(list, (void *)khide_target(site->addr),
		    tail ? XEN_KHIDE_SITE_tail : XEN_KHIDE_SITE_call, 0);
	}
}

/*
 * No table lists the trampolines of static calls. Like the kernel's own check, this
 * recognizes them by the UD1 that follows their jump.
 */
static void add_trampolines(struct site_list *list)
{
	const u8 *code = list->text->trampolines, *end = list->text->trampolines_end;

	for (; end - code >= TRAMPOLINE_SIZE; code += TRAMPOLINE_ALIGN)
		if (get_unaligned_le24(code + JMP32_INSN_SIZE) == TRAMPOLINE_UD1 &&
		    (*code == JMP32_INSN_OPCODE || *code == RET_INSN_OPCODE))
			add(list, code, XEN_KHIDE_SITE_tail, 0);
}

static void add_unsorted(struct site_list *list)
{
	add_jump_labels(list);
	add_static_calls(list);
	add_trampolines(list);

	for (size_t i = 0; i < list->text->nr_other_calls; i++)
		add(list, list->text->other_calls[i], XEN_KHIDE_SITE_call, 0);
}

/* This is a radix sort, because sort() would take a sixth of all that KHide adds to a boot. */
static void sort_by_offset(struct xen_khide_site *sites, struct xen_khide_site *spare, size_t nr)
{
	for (int shift = 0; shift < 32; shift += 8) {
		u32 starts[256] = {}, total = 0;

		for (size_t i = 0; i < nr; i++)
			starts[(u8)(sites[i].offset >> shift)]++;
		for (int digit = 0; digit < ARRAY_SIZE(starts); digit++) {
			total += starts[digit];
			starts[digit] = total - starts[digit];
		}
		for (size_t i = 0; i < nr; i++)
			spare[starts[(u8)(sites[i].offset >> shift)]++] = sites[i];
		swap(sites, spare);
	}
}

/*
 * Most sites are function entries, which are sorted already. The list starts with
 * room for those. The other sites are collected and sorted behind that room, and
 * then both kinds are merged into the list from its start.
 */
struct xen_khide_site *khide_collect_sites(const struct khide_text *text, size_t *nr)
{
	struct site_list others = { text }, all = { text };
	size_t next = 0;

	add_unsorted(&others);
	all.sites = kvmalloc_array(text->nr_fentries + 2 * others.nr, sizeof(*all.sites),
				   GFP_KERNEL);
	if (!all.sites)
		return NULL;

	others = (struct site_list) { text, all.sites + text->nr_fentries };
	add_unsorted(&others);
	sort_by_offset(others.sites, others.sites + others.nr, others.nr);

	DEFINE_KHIDE_WINDOW(window);

	for (size_t i = 0; i < text->nr_fentries; i++) {
		const void *fentry = (void *)khide_next_address(&window, text->fentries[i]);

		while (next < others.nr && text->start + others.sites[next].offset < fentry)
			all.sites[all.nr++] = others.sites[next++];
		add(&all, fentry, XEN_KHIDE_SITE_call, 0);
	}
	while (next < others.nr)
		all.sites[all.nr++] = others.sites[next++];

	*nr = all.nr;
	return all.sites;
}
