// SPDX-License-Identifier: GPL-2.0-only
/*
 * Probes that would destroy real code where KHide is off. They fill a spare
 * page instead, and hide it as the kernel hides a module.
 */

#include <linux/khide.h>
#include <linux/sched.h>
#include <linux/uaccess.h>
#include <linux/unaligned.h>
#include <linux/vmalloc.h>

#include <asm/apic.h>
#include <asm/fixmap.h>
#include <xen/grant_table.h>

#include "probe.h"

#define CONTENT		0xc3
#define XENMEM_exchange	11

static int hide(unsigned long gfn, u32 flags)
{
	struct xen_khide_op op = {
		.u.hide.extent = { gfn, XEN_KHIDE_NO_GFN, XEN_KHIDE_NO_GFN, 1, flags },
	};

	return khide(XEN_KHIDE_hide, &op);
}

static int release(unsigned long gfn)
{
	struct xen_khide_op op = { .u.value = gfn };

	return khide(XEN_KHIDE_release, &op);
}

/*
 * Runs @probe on a spare page, hidden if KHide is on. The page before it is spare and not hidden.
 */
static int with_page(u64 first_word, int (*probe)(void *page, u8 *result), u8 *result)
{
	unsigned long pair = __get_free_pages(GFP_KERNEL, 1), page = pair + PAGE_SIZE;
	int ret;

	if (!pair)
		return -ENOMEM;

	memset((void *)pair, CONTENT, 2 * PAGE_SIZE);
	if (first_word)
		*(u64 *)page = first_word;

	ret = khide_enabled ? hide(gfn_of(page), XEN_KHIDE_transient) : 0;
	if (!ret)
		ret = probe((void *)page, result);

	release(gfn_of(page));
	free_pages(pair, 1);
	return ret;
}

static int write_word(void *page, u8 *result)
{
	__put_kernel_nofault(page, result, u64, fault);
	return probe_load((unsigned long)page, result);
fault:
	return -EFAULT;
}

int probe_write(unsigned long unused, u8 *result)
{
	return with_page(0, write_word, result);
}

/* Evaluates to the number of repetitions that a fault left undone. */
#define REPEAT(insn, to, from, count) ({					\
	unsigned long di = (unsigned long)(to), si = (unsigned long)(from);	\
	unsigned long left = count;						\
										\
	asm volatile(insn "; 2: cld\n" _ASM_EXTABLE(1b, 2b)			\
		     : "+D" (di), "+S" (si), "+c" (left)			\
		     : "a" (0UL), "d" (DEBUG_PORT) : "memory");			\
	left;									\
})

/*
 * Writes that Xen emulates, because of where they begin or what they read. All
 * have four bytes or more in the page, and return how many were not written.
 */
static int copy_into(void *page, u8 *result)
{
	*result = REPEAT("1: rep movsb", page - 4, probe_load, 8);
	return 1;
}

static int copy_down_into(void *page, u8 *result)
{
	void *alias = map_between((unsigned long)page);

	if (!alias)
		return -ENOMEM;

	*result = REPEAT("std; 1: rep movsb", alias + PAGE_SIZE + 3, (u8 *)probe_load + 7, 8);
	unmap_between(alias);
	return 1;
}

static int port_into(void *page, u8 *result)
{
	*result = REPEAT("1: rep insb", page - 4, 0, 8);
	return 1;
}

/* The guest needs nox2apic for this probe, which reads the APIC through MMIO. */
static int mmio_into(void *page, u8 *result)
{
	*result = 4 * REPEAT("1: rep movsl", page, APIC_BASE + APIC_LVR, 1);
	return 1;
}

/* Xen treats a page that the guest has given back as MMIO, and emulates writes to it. */
#define AFTER_MMIO(page, write) ({						\
	unsigned long gfn = gfn_of((unsigned long)(page)) - 1, undone;		\
										\
	reservation(XENMEM_decrease_reservation, gfn, 0);			\
	undone = write;								\
	reservation(XENMEM_populate_physmap, gfn, 0);				\
	undone;									\
})

static int store_into(void *page, u8 *result)
{
	*result = 8 * AFTER_MMIO(page, REPEAT("1: rep stosq", page - 4, 0, 1));
	return 1;
}

static int fill_into(void *page, u8 *result)
{
	*result = AFTER_MMIO(page, REPEAT("1: rep stosb", page - 4, 0, 8));
	return 1;
}

int probe_emulated_write(unsigned long which, u8 *result)
{
	static int (*const writes[])(void *page, u8 *result) = {
		copy_into, copy_down_into, port_into, mmio_into, store_into, fill_into,
	};

	return which < ARRAY_SIZE(writes) ? with_page(0, writes[which], result) : -EINVAL;
}

/* Uses the page as the page table of an address that this process does not use. */
static int walk(void *page, u8 *result)
{
	const unsigned long addr = 100UL << PGDIR_SHIFT;
	u64 *pud = (u64 *)get_zeroed_page(GFP_KERNEL), *pmd = (u64 *)get_zeroed_page(GFP_KERNEL);
	u64 *pgd = (u64 *)pgd_offset(current->mm, addr);
	int ret = -ENOMEM;

	if (!pud || !pmd || *pgd)
		goto free;

	*pmd = __pa(page) | _KERNPG_TABLE;
	*pud = __pa(pmd) | _KERNPG_TABLE;
	preempt_disable();
	WRITE_ONCE(*pgd, __pa(pud) | _KERNPG_TABLE);

	ret = -EFAULT;
	__get_kernel_nofault(result, addr, u64, unmap);
	ret = sizeof(u64);
unmap:
	WRITE_ONCE(*pgd, 0);
	asm volatile("invlpg (%0)" : : "r" (addr) : "memory");
	preempt_enable();
free:
	free_page((unsigned long)pud);
	free_page((unsigned long)pmd);
	return ret;
}

int probe_walk(unsigned long unused, u8 *result)
{
	static const char marker[PAGE_SIZE] __aligned(PAGE_SIZE) = "walked!!";

	return with_page(PFN_PHYS(gfn_of((unsigned long)marker)) | _PAGE_PRESENT | _PAGE_ACCESSED,
			 walk, result);
}

int exchange_frame(xen_pfn_t gfn)
{
	struct {
		struct xen_memory_reservation in, out;
		xen_ulong_t nr_exchanged;
	} args = { .in = { .nr_extents = 1, .domid = DOMID_SELF } };

	set_xen_guest_handle(args.in.extent_start, &gfn);
	args.out = args.in;
	return HYPERVISOR_memory_op(XENMEM_exchange, &args);
}

int move_frame(xen_pfn_t from, xen_pfn_t to)
{
	struct xen_add_to_physmap args = {
		.domid = DOMID_SELF, .space = XENMAPSPACE_gmfn, .idx = from, .gpfn = to,
	};

	return HYPERVISOR_memory_op(XENMEM_add_to_physmap, &args);
}

/* Returns whether Xen took the frame, whether it gave another, and the first byte. */
static int repopulate(void *page, u8 *result)
{
	result[0] = reservation(XENMEM_decrease_reservation, gfn_of((unsigned long)page), 0);
	result[1] = reservation(XENMEM_populate_physmap, gfn_of((unsigned long)page), 0);
	result[2] = READ_ONCE(*(u8 *)page);
	return 3;
}

int probe_repopulate(unsigned long unused, u8 *result)
{
	return with_page(0, repopulate, result);
}

static int exchange(void *page, u8 *result)
{
	return exchange_frame(gfn_of((unsigned long)page));
}

int probe_exchange(unsigned long unused, u8 *result)
{
	return with_page(0, exchange, result);
}

/* Moves the frame to another guest address, and reads it there. */
static int remap(void *page, u8 *result)
{
	unsigned long other = get_zeroed_page(GFP_KERNEL), gfn = gfn_of((unsigned long)page);
	int ret = other ? move_frame(gfn, gfn_of(other)) : -ENOMEM;

	if (!ret) {
		ret = probe_load(other, result);
		reservation(XENMEM_populate_physmap, gfn, 0);
	}

	free_page(other);
	return ret;
}

int probe_remap(unsigned long unused, u8 *result)
{
	return with_page(0, remap, result);
}

/*
 * Returns whether the mapping was refused, the errnos of moving the preceding page and the hidden
 * page onto themselves, and a byte of the preceding page. The errno is EXDEV for a frame whose M2P
 * entry is wrong.
 */
static int aftermath(bool refused, void *page, u8 *result)
{
	unsigned long gfn = gfn_of((unsigned long)page);

	result[0] = refused;
	result[1] = -move_frame(gfn - 1, gfn - 1);
	result[2] = -move_frame(gfn, gfn);
	result[3] = READ_ONCE(*(u8 *)(page - 1));
	return 4;
}

static int populate_over(void *page, u8 *result)
{
	unsigned long gfn = gfn_of((unsigned long)page);

	return aftermath(!reservation(XENMEM_populate_physmap, gfn, 0), page, result);
}

static int populate_over_both(void *page, u8 *result)
{
	unsigned long gfn = gfn_of((unsigned long)page);

	return aftermath(!reservation(XENMEM_populate_physmap, gfn - 1, 1), page, result);
}

static int move_away(void *page, u8 *result)
{
	unsigned long gfn = gfn_of((unsigned long)page);

	return aftermath(move_frame(gfn, gfn - 1), page, result);
}

/* Maps the domain's own grant, which moves the frame. */
static bool self_grant_is_refused(unsigned long from, unsigned long to)
{
	struct gnttab_map_grant_ref map = {
		.host_addr = PFN_PHYS(to),
		.flags = GNTMAP_host_map | GNTMAP_readonly,
		.ref = gnttab_grant_foreign_access(domid, from, 1),
		.dom = domid,
	};

	gnttab_batch_map(&map, 1);
	gnttab_end_foreign_access(map.ref, NULL);
	return map.status == GNTST_general_error;
}

static int grant_away(void *page, u8 *result)
{
	unsigned long gfn = gfn_of((unsigned long)page);

	return aftermath(self_grant_is_refused(gfn, gfn - 1), page, result);
}

static int grant_over(void *page, u8 *result)
{
	unsigned long gfn = gfn_of((unsigned long)page);

	return aftermath(self_grant_is_refused(gfn - 1, gfn), page, result);
}

/* This probe is only for guests with KHide on, where Xen refuses each of these mappings. */
int probe_refused_mapping(unsigned long which, u8 *result)
{
	static int (*const mappings[])(void *page, u8 *result) = {
		populate_over, populate_over_both, move_away, grant_away, grant_over,
	};

	return which < ARRAY_SIZE(mappings) ? with_page(0, mappings[which], result) : -EINVAL;
}

static int release_and_read(void *page, u8 *result)
{
	release(gfn_of((unsigned long)page));
	return probe_load((unsigned long)page, result);
}

int probe_release(unsigned long unused, u8 *result)
{
	return with_page(0, release_and_read, result);
}

/* Given a traceable function of the core kernel, returns the errno of each forbidden call. */
int probe_rules(unsigned long function, u8 *result)
{
	struct xen_khide_patch patch = { slow_virt_to_phys((void *)function) };
	struct xen_khide_op op = { .u.patches = { (unsigned long)&patch, 1 } };
	unsigned long first_gfn = ALIGN_DOWN(gfn_of(function), XEN_KHIDE_MAX_EXTENT_PAGES);
	u8 *next = result;

	patch.form = XEN_KHIDE_FORM_nop;
	*next++ = -khide(XEN_KHIDE_patch, &op);
	patch.form = XEN_KHIDE_FORM_return;
	*next++ = -khide(XEN_KHIDE_patch, &op);
	patch = (struct xen_khide_patch) { patch.gpa + 1, XEN_KHIDE_FORM_nop };
	*next++ = -khide(XEN_KHIDE_patch, &op);

	*next++ = -release(first_gfn);
	*next++ = -hide(first_gfn, XEN_KHIDE_transient);
	*next++ = -hide(gfn_of((unsigned long)result), 0);
	*next++ = -khide(XEN_KHIDE_export, &op);
	*next++ = -khide(XEN_KHIDE_enable, &op);

	return next - result;
}

int probe_gfn(unsigned long addr, u8 *result)
{
	put_unaligned(gfn_of(addr), (u64 *)result);
	return sizeof(u64);
}

/* Hides spare pages, for good, until Xen refuses; then makes room for a few. */
int probe_fill(unsigned long room, u8 *result)
{
	struct page *page, *next;
	LIST_HEAD(pages);
	int err;

	do {
		page = alloc_page(GFP_KERNEL);
		err = page ? hide(page_to_pfn(page), XEN_KHIDE_transient) : -ENOMEM;
		if (!err)
			list_add(&page->lru, &pages);
	} while (!err);

	list_for_each_entry_safe(page, next, &pages, lru) {
		if (!room--)
			break;
		release(page_to_pfn(page));
	}

	return err;
}

/* Hides an extent with the most patch sites that Xen allows, and patches the last site. */
int probe_most_sites(unsigned long unused, u8 *result)
{
	const unsigned int nr = XEN_KHIDE_MAX_EXTENT_SITES, order = get_order(2 * nr);
	struct xen_khide_site *sites = vmalloc_array(nr, sizeof(*sites));
	unsigned long code = __get_free_pages(GFP_KERNEL, order), gfn = PHYS_PFN(__pa(code));
	struct xen_khide_patch patch = { __pa(code) + 2 * (nr - 1), XEN_KHIDE_FORM_nop };
	struct xen_khide_op patch_op = { .u.patches = { (unsigned long)&patch, 1 } };
	struct xen_khide_op hide_op = {
		.u.hide.extent = {
			gfn, XEN_KHIDE_NO_GFN, XEN_KHIDE_NO_GFN, 1 << order, XEN_KHIDE_transient, nr,
		},
		.u.hide.sites = (unsigned long)sites,
	};
	int err = -ENOBUFS;

	if (sites && code) {
		for (unsigned int i = 0; i < nr; i++)
			sites[i] = (struct xen_khide_site) { 2 * i, XEN_KHIDE_SITE_jump2 };

		err = khide(XEN_KHIDE_hide, &hide_op) ?: khide(XEN_KHIDE_patch, &patch_op);
		release(gfn);
	}

	free_pages(code, order);
	vfree(sites);
	return err;
}

/* Drains Xen's paging pool by walking a frame through unused addresses, then gives pages back. */
int probe_drain(unsigned long unused, u8 *result)
{
	struct page *pages = alloc_pages(GFP_KERNEL | __GFP_ZERO, MAX_PAGE_ORDER);
	unsigned long gfn, next = SZ_1M;

	if (!pages)
		return -ENOMEM;

	for (gfn = page_to_pfn(pages); !move_frame(gfn, next); next += PTRS_PER_PTE)
		gfn = next;
	for (int i = 1; i < MAX_ORDER_NR_PAGES; i++)
		reservation(XENMEM_decrease_reservation, page_to_pfn(pages) + i, 0);

	return 0;
}
