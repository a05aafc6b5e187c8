// SPDX-License-Identifier: GPL-2.0-only
/* Hands text to Xen and takes it back, and knows what is hidden. */

#include <linux/memory.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/xarray.h>

#include <asm/sections.h>
#include <asm/xen/hypercall.h>

#include "private.h"

static bool core_hidden __ro_after_init;

/* The hidden pages of modules, by virtual page number. */
static DEFINE_XARRAY(transient_pages);

int khide_call(unsigned int cmd, struct xen_khide_op *op)
{
	op->version = XEN_KHIDE_VERSION;
	op->cmd = cmd;
	op->domid = DOMID_SELF;

	return HYPERVISOR_hvm_op(HVMOP_khide, op);
}

static unsigned long page_number(const void *addr)
{
	return PFN_DOWN((unsigned long)addr);
}

bool khide_hides(const void *addr)
{
	if (!khide_enabled)
		return false;

	if (addr >= (void *)_text && addr < (void *)PFN_ALIGN(_etext))
		return core_hidden;

	return xa_load(&transient_pages, page_number(addr));
}

static u64 gfn_at(const struct khide_text *text, void *addr)
{
	if (addr < text->start || addr >= text->end)
		return XEN_KHIDE_NO_GFN;

	return PHYS_PFN(slow_virt_to_phys(addr));
}

/* Extents end at 2 MiB boundaries, so that Xen can map them as superpages. */
static struct xen_khide_extent extent_at(const struct khide_text *text, void *start)
{
	struct xen_khide_extent extent = {
		.gfn = gfn_at(text, start),
		.prev_gfn = gfn_at(text, start - PAGE_SIZE),
		.flags = text->transient ? XEN_KHIDE_transient : 0,
	};

	do {
		extent.nr_pages++;
		extent.next_gfn = gfn_at(text, start + extent.nr_pages * PAGE_SIZE);
	} while (extent.next_gfn == extent.gfn + extent.nr_pages &&
		 extent.next_gfn % XEN_KHIDE_MAX_EXTENT_PAGES);

	return extent;
}

static int hide_extent(const struct khide_text *text, void *start,
		       struct xen_khide_op *op)
{
	void *end = start + op->u.hide.extent.nr_pages * PAGE_SIZE;
	void *data_start = max(start, text->data);
	void *data_end = min(end, text->data + text->data_size);
	struct xen_khide_data data = { data_start - start, data_end - data_start };
	void *page;
	int err = 0;

	op->u.hide.extent.nr_data = data_start < data_end;
	op->u.hide.data = (unsigned long)&data;

	for (page = start; text->transient && !err && page < end; page += PAGE_SIZE)
		err = xa_insert(&transient_pages, page_number(page), xa_mk_value(0), GFP_KERNEL);

	err = err ?: khide_call(XEN_KHIDE_hide, op);

	for (page = start; err && page < end; page += PAGE_SIZE)
		xa_erase(&transient_pages, page_number(page));

	return err;
}

static int hide_extents(const struct khide_text *text,
			struct xen_khide_site *sites, size_t nr_sites)
{
	struct xen_khide_site *sites_end = sites + nr_sites;
	void *start = text->start;
	int err = 0;

	while (!err && start < text->end) {
		struct xen_khide_op op = {
			.u.hide.extent = extent_at(text, start),
			.u.hide.sites = (unsigned long)sites,
		};
		u32 offset = start - text->start;
		u32 size = op.u.hide.extent.nr_pages * PAGE_SIZE;

		for (; sites < sites_end && sites->offset < offset + size; sites++) {
			sites->offset -= offset;
			op.u.hide.extent.nr_sites++;
		}

		err = hide_extent(text, start, &op);
		start += size;
	}

	return err;
}

/*
 * After a failure a part of the text may be hidden. It stays so until it is
 * freed, because releasing it would destroy code that others may yet patch.
 */
int khide_hide(const struct khide_text *text)
{
	struct xen_khide_site *sites;
	size_t nr_sites;
	int err = -ENOMEM;

	/* Jump labels leave patches queued while they drop text_mutex, so take their lock too. */
	jump_label_lock();
	mutex_lock(&text_mutex);

	sites = khide_collect_sites(text, &nr_sites);
	if (sites)
		err = hide_extents(text, sites, nr_sites);
	if (!err && !text->transient)
		core_hidden = true;

	mutex_unlock(&text_mutex);
	jump_label_unlock();

	kvfree(sites);
	khide_execmem_changed();

	return err;
}

/* Releases the hidden pages of an allocation. Xen destroys the code, and returns them zeroed. */
void khide_execmem_free(void *ptr)
{
	/* The loop ends at the guard page after the allocation, at the latest. */
	for (; khide_hides(ptr); ptr += PAGE_SIZE) {
		struct xen_khide_op op = { .u.value = PHYS_PFN(slow_virt_to_phys(ptr)) };
		int err = khide_call(XEN_KHIDE_release, &op);

		/* Releasing an extent's first page releases all, so the others give -ENOENT. */
		if (err && err != -ENOENT)
			panic("KHide: Xen did not release freed code (%d)", err);

		xa_erase(&transient_pages, page_number(ptr));
	}

	khide_execmem_changed();
}
