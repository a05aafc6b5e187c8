// SPDX-License-Identifier: GPL-2.0-only
/* Hands text to Xen and takes it back, and knows what is hidden. */

#include <linux/memory.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/xarray.h>

#include <asm/sections.h>
#include <asm/xen/hypercall.h>

#include "private.h"

#define SPARED_FRACTION	8

static bool core_hidden __ro_after_init;

/* The flags of each page that can be released, such as a module's, by virtual page number. */
static DEFINE_XARRAY(transient_pages);

/* How many bytes of khide_memory are promised. The lock also covers whatever takes some. */
static size_t promised;
static DEFINE_MUTEX(room_lock);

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

u32 khide_flags_at(const void *addr)
{
	return xa_to_value(xa_load(&transient_pages, page_number(addr)));
}

bool khide_hides(const void *addr)
{
	if (!khide_enabled)
		return false;

	if (addr >= (void *)_text && addr < (void *)PFN_ALIGN(_etext))
		return core_hidden;

	return khide_flags_at(addr) && !(khide_flags_at(addr) & XEN_KHIDE_constant);
}

static bool is_transient(const struct khide_text *text)
{
	return text->flags & XEN_KHIDE_transient;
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
		.flags = text->flags,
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

	for (page = start; is_transient(text) && !err && page < end; page += PAGE_SIZE)
		err = xa_insert(&transient_pages, page_number(page), xa_mk_value(text->flags),
				GFP_KERNEL);

	err = err ?: khide_call(XEN_KHIDE_hide, op);

	for (page = start; err && page < end; page += PAGE_SIZE)
		xa_erase(&transient_pages, page_number(page));

	return err;
}

/* At worst, each page is an extent of its own, and Xen's heap needs more pages for those. */
static size_t room_for(size_t size)
{
	return size ? size + size / 8 + 4 * PAGE_SIZE : 0;
}

static long free_room(bool sparingly)
{
	struct xen_khide_op op = {};

	if (khide_call(XEN_KHIDE_status, &op))
		return 0;

	return op.u.status.allowance - op.u.status.memory - promised -
	       (sparingly ? op.u.status.allowance / SPARED_FRACTION : 0);
}

static int check_room(size_t size, bool sparingly)
{
	return (long)room_for(size) > free_room(sparingly) ? -ENOSPC : 0;
}

long khide_room_for_jit(void)
{
	guard(mutex)(&room_lock);
	return max(free_room(true), 0L);
}

int khide_promise(size_t size)
{
	int err;

	guard(mutex)(&room_lock);
	err = size ? check_room(size, false) : 0;
	if (!err)
		promised += room_for(size);

	return err;
}

void khide_take_back(size_t size)
{
	guard(mutex)(&room_lock);
	promised -= room_for(size);
}

/* The caller holds room_lock. */
static int hide_extents(const struct khide_text *text,
			struct xen_khide_site *sites, size_t nr_sites)
{
	struct xen_khide_site *sites_end = sites + nr_sites;
	void *start = text->start;
	int err = promised ? check_room(text->end - start + nr_sites * sizeof(*sites), false) : 0;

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
	if (sites) {
		guard(mutex)(&room_lock);
		err = hide_extents(text, sites, nr_sites);
	}
	if (!err && !is_transient(text))
		core_hidden = true;

	mutex_unlock(&text_mutex);
	jump_label_unlock();

	kvfree(sites);
	khide_execmem_changed();

	return err;
}

int khide_hide_pages(void *start, size_t size, u32 flags)
{
	struct khide_text text = { start, start + size, flags };

	guard(mutex)(&room_lock);
	return hide_extents(&text, NULL, 0);
}

int khide_hide_sparingly(void *start, size_t size, u32 flags)
{
	struct khide_text text = { start, start + size, flags };

	guard(mutex)(&room_lock);
	return check_room(size, true) ?: hide_extents(&text, NULL, 0);
}

int khide_hide_promised(void *start, size_t size, u32 flags)
{
	struct khide_text text = { start, start + size, flags };

	guard(mutex)(&room_lock);
	promised -= room_for(size);
	return hide_extents(&text, NULL, 0);
}

/* Releases the hidden pages of an allocation. Xen destroys the code, and returns them zeroed. */
void khide_execmem_free(void *ptr)
{
	/* Xen does not keep the first page of a module's constants. */
	if (khide_integrity && !khide_flags_at(ptr))
		ptr += PAGE_SIZE;

	/* The loop ends at the guard page after the allocation, at the latest. */
	for (; khide_flags_at(ptr); ptr += PAGE_SIZE) {
		struct xen_khide_op op = { .u.value = PHYS_PFN(slow_virt_to_phys(ptr)) };
		int err = khide_call(XEN_KHIDE_release, &op);

		/* Releasing an extent's first page releases all, so the others give -ENOENT. */
		if (err && err != -ENOENT)
			panic("KHide: Xen did not release freed code (%d)", err);

		xa_erase(&transient_pages, page_number(ptr));
	}

	khide_execmem_changed();
}
