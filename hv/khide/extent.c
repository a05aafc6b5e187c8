/* SPDX-License-Identifier: GPL-2.0-only */
/* An extent's life, and the memory that it is charged for. */

#include <xen/domain_page.h>
#include <xen/guest_access.h>

#include "private.h"

/* xmalloc() has a header for small blocks, and takes whole pages for others. */
static uint64_t heap_cost(uint64_t size)
{
    return size < PAGE_SIZE / 2 ? size + 32 : ROUNDUP(size, PAGE_SIZE);
}

static uint64_t cost(const struct xen_khide_extent *desc)
{
    return desc->nr_pages * PAGE_SIZE +
           heap_cost(offsetof(struct khide_extent, pages[desc->nr_pages])) +
           heap_cost(desc->nr_sites * sizeof(struct xen_khide_site)) +
           heap_cost(desc->nr_data * sizeof(struct xen_khide_data));
}

static void account(struct domain *d, const struct khide_extent *extent,
                    int64_t sign)
{
    struct xen_khide_status *status = &khide_of(d)->status;

    status->memory += sign * cost(&extent->desc);
    status->hidden_pages += sign * extent->desc.nr_pages;
    status->sites += sign * extent->desc.nr_sites;
    status->data_bytes += sign * extent->data_bytes;
}

static void free_extent(struct khide_extent *extent)
{
    unsigned int i;

    /* The allocator scrubs ownerless pages when they are freed. */
    for ( i = 0; i < extent->desc.nr_pages && extent->pages[i].code; i++ )
        free_domheap_page(extent->pages[i].code);

    xfree(extent->sites);
    xfree(extent->data);
    xfree(extent);
}

static int read_lists(struct khide_extent *extent,
                      const struct xen_khide_hide *hide)
{
    const struct xen_khide_extent *desc = &extent->desc;

    extent->sites = xmalloc_array(struct xen_khide_site, desc->nr_sites);
    extent->data = xmalloc_array(struct xen_khide_data, desc->nr_data);
    if ( !extent->sites || !extent->data )
        return -ENOMEM;

    if ( raw_copy_from_guest(extent->sites, _p(hide->sites),
                             desc->nr_sites * sizeof(*extent->sites)) ||
         raw_copy_from_guest(extent->data, _p(hide->data),
                             desc->nr_data * sizeof(*extent->data)) )
        return -EFAULT;

    return khide_check_contents(desc, extent->sites, extent->data);
}

/* 4 KiB entries cost iTLB reach, so use a superpage where one may execute. */
static struct page_info *alloc_superpage(struct domain *d,
                                         const struct xen_khide_extent *desc)
{
    if ( desc->nr_pages != SUPERPAGE_PAGES ||
         !IS_ALIGNED(desc->gfn, SUPERPAGE_PAGES) ||
         (desc->flags & XEN_KHIDE_transient) ||
         !hap_has_2mb || !d->arch.hvm.vmx.exec_sp )
        return NULL;

    return alloc_domheap_pages(d, PAGE_ORDER_2M, MEMF_no_owner);
}

int khide_hide(struct domain *d, const struct xen_khide_hide *hide)
{
    const struct xen_khide_status *status = &khide_of(d)->status;
    const struct xen_khide_extent *desc = &hide->extent;
    struct khide_extent *extent;
    struct page_info *superpage;
    unsigned int i;
    int rc = khide_check_extent(desc, status->state == XEN_KHIDE_STATE_sealed);

    if ( rc )
        return rc;

    if ( cost(desc) > status->allowance - status->memory )
        return -ENOSPC;

    extent = xzalloc_flex_struct(struct khide_extent, pages, desc->nr_pages);
    if ( !extent )
        return -ENOMEM;

    extent->desc = *desc;

    rc = read_lists(extent, hide);
    if ( rc < 0 )
        goto fail;

    extent->data_bytes = rc;
    rc = -E2BIG;
    if ( status->data_bytes + extent->data_bytes > XEN_KHIDE_MAX_DATA_BYTES )
        goto fail;

    rc = -ENOMEM;
    superpage = alloc_superpage(d, desc);
    for ( i = 0; i < desc->nr_pages; i++ )
    {
        extent->pages[i].code =
            superpage ? superpage + i : alloc_domheap_page(d, MEMF_no_owner);
        if ( !extent->pages[i].code )
            goto fail;
    }

    rc = khide_map(d, extent, superpage);
    if ( rc )
        goto fail;

    account(d, extent, 1);
    if ( !(desc->flags & XEN_KHIDE_transient) )
        khide_of(d)->has_permanent_code = true;

    return 0;

 fail:
    free_extent(extent);

    return rc;
}

void khide_discard(struct domain *d, struct khide_extent *extent)
{
    khide_unmap(d, extent);
    account(d, extent, -1);
    free_extent(extent);
}

int khide_release(struct domain *d, uint64_t gfn)
{
    struct khide_extent *extent = khide_find_extent(d, gfn);

    if ( !extent || extent->desc.gfn != gfn )
        return -ENOENT;

    if ( !(extent->desc.flags & XEN_KHIDE_transient) )
        return -EPERM;

    khide_discard(d, extent);

    return 0;
}

int khide_export(const struct domain *d, struct xen_khide_export *out)
{
    const struct khide_extent *extent =
        khide_next_extent(d, out->hide.extent.gfn);
    unsigned int i;
    bool failed;

    if ( !extent )
        return -ENOENT;

    out->hide.extent = extent->desc;

    failed = raw_copy_to_guest(_p(out->hide.sites), extent->sites,
                               extent->desc.nr_sites *
                               sizeof(*extent->sites)) ||
             raw_copy_to_guest(_p(out->hide.data), extent->data,
                               extent->desc.nr_data * sizeof(*extent->data));

    for ( i = 0; !failed && i < extent->desc.nr_pages; i++ )
    {
        const void *code = __map_domain_page(extent->pages[i].code);

        failed = raw_copy_to_guest(_p(out->code + i * PAGE_SIZE), code,
                                   PAGE_SIZE);
        unmap_domain_page(code);
    }

    return failed ? -EFAULT : 0;
}
