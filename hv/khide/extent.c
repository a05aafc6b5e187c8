/* SPDX-License-Identifier: GPL-2.0-only */
/* An extent's life: hidden, exported and released. */

#include <xen/guest_access.h>

#include "private.h"

/* How many of a list's @nr items are in the chunk that starts at item @i. */
#define chunk_items(chunks, nr, i) \
    min_t(unsigned int, (nr) - (i), KHIDE_PER_CHUNK(chunks))
#define chunk_size(chunks, nr, i) \
    (chunk_items(chunks, nr, i) * sizeof(**(chunks)))
#define chunk_at(chunks, i) ((chunks)[(i) / KHIDE_PER_CHUNK(chunks)])
#define for_each_chunk(chunks, nr, i) \
    for ( (i) = 0; (i) < (nr); (i) += KHIDE_PER_CHUNK(chunks) )

#define extent_size(nr_sites)     \
    offsetof(struct khide_extent, \
             sites[KHIDE_NR_CHUNKS(nr_sites, struct xen_khide_site)])

static void account(struct domain *d, const struct khide_extent *extent,
                    int64_t sign)
{
    struct xen_khide_status *status = &khide_of(d)->status;

    if ( khide_is_constant(extent) )
        khide_of(d)->integrity.constant_pages += sign * extent->desc.nr_pages;
    else
        status->hidden_pages += sign * extent->desc.nr_pages;
    status->sites += sign * extent->desc.nr_sites;
    status->data_bytes += sign * extent->data_bytes;
}

/* This also frees an extent whose allocation failed halfway. */
static void free_extent(struct domain *d, struct khide_extent *extent)
{
    const struct xen_khide_extent *desc = &extent->desc;
    unsigned int i;

    for ( i = 0; i < desc->nr_pages && chunk_at(extent->pages, i) &&
                 khide_page(extent, i)->code; i++ )
        khide_return_page(d, khide_page(extent, i)->code);

    for_each_chunk ( extent->pages, desc->nr_pages, i )
        khide_free(d, chunk_at(extent->pages, i));

    for_each_chunk ( extent->sites, desc->nr_sites, i )
        khide_free(d, chunk_at(extent->sites, i));

    khide_free(d, extent->data);
    khide_free(d, extent);
}

static int read_lists(struct domain *d, struct khide_extent *extent,
                      const struct xen_khide_hide *hide)
{
    const struct xen_khide_extent *desc = &extent->desc;
    const struct xen_khide_site *sites = _p(hide->sites);
    unsigned int i, size;

    for_each_chunk ( extent->sites, desc->nr_sites, i )
    {
        size = chunk_size(extent->sites, desc->nr_sites, i);
        if ( !(chunk_at(extent->sites, i) = khide_zalloc(d, size)) )
            return -ENOSPC;
        if ( raw_copy_from_guest(chunk_at(extent->sites, i), sites + i, size) )
            return -EFAULT;
    }

    if ( desc->nr_data )
    {
        size = desc->nr_data * sizeof(*extent->data);
        if ( !(extent->data = khide_zalloc(d, size)) )
            return -ENOSPC;
        if ( raw_copy_from_guest(extent->data, _p(hide->data), size) )
            return -EFAULT;
    }

    return khide_check_contents(desc, extent->sites, extent->data);
}

/*
 * Code in 4 KiB pages takes more iTLB entries, so permanent code goes into a
 * superpage if Xen lets this domain execute superpages.
 */
static bool wants_superpage(const struct domain *d,
                            const struct xen_khide_extent *desc)
{
    return desc->nr_pages == SUPERPAGE_PAGES &&
           IS_ALIGNED(desc->gfn, SUPERPAGE_PAGES) &&
           !(desc->flags & XEN_KHIDE_transient) &&
           hap_has_2mb && d->arch.hvm.vmx.exec_sp;
}

/*
 * Takes frames for the code from the reserve.  Returns the page order with
 * which the view can map them, or -errno.
 */
static int take_frames(struct domain *d, struct khide_extent *extent)
{
    const struct xen_khide_extent *desc = &extent->desc;
    struct page_info *superpage;
    unsigned int i;

    for_each_chunk ( extent->pages, desc->nr_pages, i )
    {
        unsigned int size = chunk_size(extent->pages, desc->nr_pages, i);

        if ( !(chunk_at(extent->pages, i) = khide_zalloc(d, size)) )
            return -ENOSPC;
    }

    superpage = wants_superpage(d, desc) ? khide_take_superpage(d) : NULL;
    for ( i = 0; i < desc->nr_pages; i++ )
    {
        struct page_info *pg = superpage ? superpage + i : khide_take_page(d);

        if ( !pg )
            return -ENOSPC;
        khide_page(extent, i)->code = pg;
    }

    return superpage ? PAGE_ORDER_2M : PAGE_ORDER_4K;
}

int khide_hide(struct domain *d, const struct xen_khide_hide *hide)
{
    const struct xen_khide_status *status = &khide_of(d)->status;
    const struct xen_khide_extent *desc = &hide->extent;
    struct khide_extent *extent;
    int rc = khide_check_extent(desc, status->state == XEN_KHIDE_STATE_sealed);

    BUILD_BUG_ON(extent_size(XEN_KHIDE_MAX_EXTENT_SITES) > KHIDE_CHUNK_SIZE);
    BUILD_BUG_ON(XEN_KHIDE_MAX_EXTENT_DATA * sizeof(*extent->data) >
                 KHIDE_CHUNK_SIZE);

    if ( rc )
        return rc;

    if ( (desc->flags & ~XEN_KHIDE_transient) && !integrity_enabled(d) )
        return -EINVAL;

    extent = khide_zalloc(d, extent_size(desc->nr_sites));
    if ( !extent )
        return -ENOSPC;

    extent->desc = *desc;

    rc = read_lists(d, extent, hide);
    if ( rc < 0 )
        goto fail;

    extent->data_bytes = rc;
    rc = -E2BIG;
    if ( status->data_bytes + extent->data_bytes > XEN_KHIDE_MAX_DATA_BYTES )
        goto fail;

    rc = take_frames(d, extent);
    if ( rc < 0 )
        goto fail;

    rc = khide_map(d, extent, rc);
    if ( rc )
        goto fail;

    account(d, extent, 1);
    if ( !(desc->flags & (XEN_KHIDE_transient | XEN_KHIDE_constant)) )
        khide_of(d)->has_permanent_code = true;

    return 0;

 fail:
    free_extent(d, extent);

    return rc;
}

void khide_discard(struct domain *d, struct khide_extent *extent)
{
    khide_unmap(d, extent);
    account(d, extent, -1);
    free_extent(d, extent);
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
    const struct xen_khide_extent *desc = &out->hide.extent;
    struct xen_khide_site *sites = _p(out->hide.sites);
    unsigned int i;

    if ( !extent )
        return -ENOENT;

    out->hide.extent = extent->desc;

    for_each_chunk ( extent->sites, desc->nr_sites, i )
        if ( raw_copy_to_guest(sites + i, chunk_at(extent->sites, i),
                               chunk_size(extent->sites, desc->nr_sites, i)) )
            return -EFAULT;

    if ( raw_copy_to_guest(_p(out->hide.data), extent->data,
                           desc->nr_data * sizeof(*extent->data)) )
        return -EFAULT;

    for ( i = 0; i < desc->nr_pages; i++ )
        if ( raw_copy_to_guest(_p(out->code + i * PAGE_SIZE),
                               page_to_virt(khide_page(extent, i)->code),
                               PAGE_SIZE) )
            return -EFAULT;

    return 0;
}
