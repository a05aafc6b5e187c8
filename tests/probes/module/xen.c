// SPDX-License-Identifier: GPL-2.0-only
/* The ways in which Xen can be asked to read or watch a page. */

#include <linux/io.h>
#include <linux/unaligned.h>

#include <asm/apic.h>
#include <asm/fixmap.h>
#include <xen/grant_table.h>
#include <xen/hvm.h>

#include "probe.h"

#define HVM_PARAM_VM_GENERATION_ID_ADDR	34
#define XENMEM_access_op		21

unsigned long foreign_gfn;

/* dom0 watches or replaces this page in the tests. */
static u64 spare[PAGE_SIZE / sizeof(u64)] __aligned(PAGE_SIZE);

/* Sets an HVM parameter from an argument whose value field lies in the code, and reads it back. */
int probe_hypercall(unsigned long code, u8 *result)
{
	struct xen_hvm_param *set, get = {
		.domid = DOMID_SELF, .index = HVM_PARAM_VM_GENERATION_ID_ADDR,
	};
	void *alias = map_between(code);
	int err;

	if (!alias)
		return -ENOMEM;

	set = alias - offsetof(struct xen_hvm_param, value);
	set->domid = get.domid;
	set->index = get.index;
	err = HYPERVISOR_hvm_op(HVMOP_set_param, set) ?: HYPERVISOR_hvm_op(HVMOP_get_param, &get);
	unmap_between(alias);

	put_unaligned(get.value, (u64 *)result);
	return err ?: sizeof(u64);
}

int probe_grant_copy(unsigned long code, u8 *result)
{
	static u8 buffer[RESULT_SIZE] __aligned(RESULT_SIZE);
	struct gnttab_copy copy = {
		.source = { .u.gmfn = gfn_of(code), .domid = DOMID_SELF },
		.dest = {
			.u.gmfn = gfn_of((unsigned long)buffer),
			.domid = DOMID_SELF,
			.offset = offset_in_page(buffer),
		},
		.len = RESULT_SIZE,
	};

	gnttab_batch_copy(&copy, 1);
	memcpy(result, buffer, RESULT_SIZE);
	return copy.status ? -EIO : RESULT_SIZE;
}

/* Grants the page to the peer, for good. Returns the reference. */
int probe_grant(unsigned long code, u8 *result)
{
	int ref = gnttab_grant_foreign_access(peer, gfn_of(code), 1);

	put_unaligned(ref, (u32 *)result);
	return ref < 0 ? ref : sizeof(u32);
}

/* Maps a grant of the peer's, for good. */
int probe_map_grant(unsigned long ref, u8 *result)
{
	struct gnttab_map_grant_ref map;
	struct page *page;

	if (gnttab_alloc_pages(1, &page))
		return -ENOMEM;

	gnttab_set_map_op(&map, (unsigned long)page_address(page),
			  GNTMAP_host_map | GNTMAP_readonly, ref, peer);
	if (gnttab_map_refs(&map, NULL, &page, 1) || map.status)
		return -EIO;

	foreign_gfn = page_to_pfn(page);
	return probe_load((unsigned long)page_address(page), result);
}

/*
 * Copies code into the count of the APIC timer, which Xen guests leave masked, and reads it back.
 * The guest needs nox2apic.
 */
int probe_mmio(unsigned long code, u8 *result)
{
	void __iomem *reg = (void __iomem *)APIC_BASE + APIC_TMICT, *to = reg;

	asm volatile("movsl" : "+D" (to), "+S" (code) : : "memory");
	put_unaligned(readl(reg), (u32 *)result);
	writel(0, reg);
	return sizeof(u32);
}

/* Writes the page's first 128 bytes to the debug port, and Xen logs those that are printable. */
int probe_port(unsigned long code, u8 *result)
{
	outsb(DEBUG_PORT, "port<", 5);
	outsb(DEBUG_PORT, (void *)code, 128);
	outsb(DEBUG_PORT, ">port\n", 6);
	return 0;
}

int probe_spare_gfn(unsigned long unused, u8 *result)
{
	return probe_gfn((unsigned long)spare, result);
}

/* Writes to the spare page, and returns what is there then. */
int probe_store(unsigned long value, u8 *result)
{
	WRITE_ONCE(*spare, value);
	put_unaligned(READ_ONCE(*spare), (u64 *)result);
	return sizeof(u64);
}

/* Makes a call about the peer that only the peer's monitor may make. */
int probe_mem_access(unsigned long unused, u8 *result)
{
	struct {
		u8 op, access;
		domid_t domid;
		u32 nr;
		u64 pfn, pfn_list, access_list;
	} args = { .domid = peer };

	return HYPERVISOR_memory_op(XENMEM_access_op, &args);
}
