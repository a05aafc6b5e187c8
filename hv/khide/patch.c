/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Changes to hidden code.  A site is a single instruction and the other vCPUs
 * are paused, so none of them can see half a patch.  Their next VM entry is
 * serialising, so they do not run stale instructions either.
 */

#include <xen/guest_access.h>

#include "private.h"

#define INT3 0xcc

static void write_code(struct page_info *page, unsigned int offset,
                       const uint8_t *bytes, unsigned int size)
{
    memcpy(page_to_virt(page) + offset, bytes, size);
}

static struct page_info *following_page(const struct domain *d,
                                        const struct khide_extent *extent,
                                        unsigned int index)
{
    const struct xen_khide_extent *desc = &extent->desc;
    const struct khide_extent *next;

    if ( index + 1 < desc->nr_pages )
        return khide_page(extent, index + 1)->code;

    next = khide_find_extent(d, desc->next_gfn);
    if ( !next || khide_is_constant(next) || next->desc.gfn != desc->next_gfn ||
         next->desc.prev_gfn != desc->gfn + index )
        return NULL;

    return khide_page(next, 0)->code;
}

static int apply(struct domain *d, const struct xen_khide_patch *patch)
{
    const struct khide_extent *extent =
        khide_find_extent(d, PFN_DOWN(patch->gpa));
    const struct xen_khide_site *site;
    uint8_t insn[KHIDE_MAX_SITE_SIZE];
    unsigned int index, offset = PAGE_OFFSET(patch->gpa), head;
    int size;

    if ( !extent )
        return -ENOENT;

    site = khide_find_site(extent->sites, extent->desc.nr_sites,
                           khide_offset(extent, patch->gpa));
    if ( !site )
        return -ENOENT;

    size = khide_encode(site, patch, insn);
    if ( size < 0 )
        return size;

    index = PFN_DOWN(site->offset);
    head = min_t(unsigned int, size, PAGE_SIZE - offset);
    if ( head < size )
    {
        struct page_info *next = following_page(d, extent, index);

        if ( !next )
            return -EPERM;
        write_code(next, 0, insn + head, size - head);
    }

    write_code(khide_page(extent, index)->code, offset, insn, head);
    khide_of(d)->status.patches++;

    return 0;
}

int khide_patch(struct domain *d, struct xen_khide_patches *patches)
{
    const struct xen_khide_patch *list = _p(patches->patches);

    patches->done = 0;
    if ( patches->nr > XEN_KHIDE_MAX_PATCHES )
        return -E2BIG;

    for ( ; patches->done < patches->nr; patches->done++ )
    {
        struct xen_khide_patch patch;
        int rc;

        if ( raw_copy_from_guest(&patch, list + patches->done, sizeof(patch)) )
            return -EFAULT;

        rc = apply(d, &patch);
        if ( rc )
            return rc;
    }

    return 0;
}

static void *generated_page(const struct domain *d, uint64_t gfn)
{
    const struct khide_extent *extent = khide_find_extent(d, gfn);

    if ( !extent || !(extent->desc.flags & XEN_KHIDE_generated) )
        return NULL;

    return page_to_virt(khide_page(extent, gfn - extent->desc.gfn)->code);
}

int khide_write(struct domain *d, const struct xen_khide_write *write)
{
    unsigned int offset = PAGE_OFFSET(write->gpa), head, tail;
    void *first, *second = NULL;

    if ( write->pad )
        return -EINVAL;

    if ( write->size > XEN_KHIDE_MAX_WRITE )
        return -E2BIG;

    head = min_t(unsigned int, write->size, PAGE_SIZE - offset);
    tail = write->size - head;
    first = generated_page(d, PFN_DOWN(write->gpa));
    if ( !first || (tail && !(second = generated_page(d, write->next_gfn))) )
        return -EPERM;

    if ( !write->bytes )
    {
        memset(first + offset, INT3, head);
        if ( tail )
            memset(second, INT3, tail);
    }
    else if ( raw_copy_from_guest(first + offset, _p(write->bytes), head) ||
              (tail &&
               raw_copy_from_guest(second, _p(write->bytes + head), tail)) )
        return -EFAULT;

    khide_of(d)->status.patches++;

    return 0;
}
