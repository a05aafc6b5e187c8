/* SPDX-License-Identifier: GPL-2.0-only */

#ifndef PROBE_H
#define PROBE_H

#include <linux/mm.h>
#include <linux/types.h>

#include <asm/xen/hypercall.h>
#include <xen/interface/hvm/khide.h>
#include <xen/interface/memory.h>

#define RESULT_SIZE 64
#define DEBUG_PORT 0xe9

/*
 * Returns how many bytes it has put in @result, or -errno. Readers take the
 * address of a page of code, and return what they got of its first bytes.
 */
typedef int probe_fn(unsigned long arg, u8 *result);

/* main.c */
extern unsigned int domid, peer;

/* readers.c */
probe_fn probe_load, probe_direct_map, probe_alias, probe_cross_into, probe_cross_out_of;
probe_fn probe_movs, probe_lods, probe_cmps, probe_sse, probe_avx, probe_gather, probe_self;
void *map_between(unsigned long code);
void unmap_between(void *code);

/* xen.c */
probe_fn probe_hypercall, probe_grant_copy, probe_grant, probe_map_grant, probe_mmio, probe_port;
probe_fn probe_spare_gfn, probe_store, probe_mem_access;
extern unsigned long foreign_gfn;

/* frames.c */
probe_fn probe_write, probe_walk, probe_repopulate, probe_exchange, probe_remap, probe_release;
probe_fn probe_rules, probe_gfn, probe_fill, probe_drain;
probe_fn probe_emulated_write, probe_refused_mapping, probe_most_sites;

/* kernel.c */
probe_fn probe_warn, probe_core_warn, probe_oops, probe_zeropad, probe_fixups;
probe_fn probe_jump_label, probe_static_call;

/* mappings.c */
probe_fn probe_peek, probe_touch, probe_jump, probe_stack, probe_nmis, probe_step;

/* tables.c */
probe_fn probe_storm, probe_backtrace, probe_ext4_backtrace;

/* integrity.c */
probe_fn probe_run, probe_write_by_entry, probe_write_by_alias, probe_write_by_hypercall;
probe_fn probe_write_by_grant, probe_flip_cr0, probe_flip_cr4, probe_flip_msr, probe_load_idt;
probe_fn probe_start_cpu;
extern char probe_variable[], probe_after_init[];
extern const char probe_constant[];

/* fuzz.c */
probe_fn probe_fuzz;

static inline unsigned long gfn_of(unsigned long addr)
{
	return PHYS_PFN(slow_virt_to_phys((void *)addr));
}

static inline int khide(unsigned int cmd, struct xen_khide_op *op)
{
	op->version = XEN_KHIDE_VERSION;
	op->cmd = cmd;
	op->domid = DOMID_SELF;
	return HYPERVISOR_hvm_op(HVMOP_khide, op);
}

/* Returns how many extents, 0 or 1, were done. */
static inline int reservation(unsigned int cmd, xen_pfn_t gfn, unsigned int order)
{
	struct xen_memory_reservation args = {
		.nr_extents = 1, .extent_order = order, .domid = DOMID_SELF,
	};

	set_xen_guest_handle(args.extent_start, &gfn);
	return HYPERVISOR_memory_op(cmd, &args);
}

int exchange_frame(xen_pfn_t gfn);
int move_frame(xen_pfn_t from, xen_pfn_t to);

static inline void copy_by_movs(void *to, const void *from, size_t size)
{
	asm volatile("rep movsb" : "+D" (to), "+S" (from), "+c" (size) : : "memory");
}

#endif
