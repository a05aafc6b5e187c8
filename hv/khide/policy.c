/* SPDX-License-Identifier: GPL-2.0-only */

#include "policy.h"

/* Four levels of EPT can map this many frames. */
#define GFN_LIMIT (1ULL << 36)

static unsigned int site_size(const struct xen_khide_site *site)
{
    return site->kind == XEN_KHIDE_SITE_jump2 ? 2 : 5;
}

static bool reachable(const struct xen_khide_site *site, int32_t distance)
{
    int64_t disp = (int64_t)distance - site_size(site);

    return site_size(site) == 2 ? disp == (int8_t)disp : disp == (int32_t)disp;
}

static bool site_is_valid(const struct xen_khide_site *site)
{
    switch ( site->kind )
    {
    case XEN_KHIDE_SITE_jump2:
    case XEN_KHIDE_SITE_jump5:
        return reachable(site, site->distance);

    case XEN_KHIDE_SITE_call:
    case XEN_KHIDE_SITE_tail:
        return !site->distance;
    }

    return false;
}

static bool flags_are_valid(const struct xen_khide_extent *extent)
{
    switch ( extent->flags )
    {
    case 0:
    case XEN_KHIDE_transient:
        return true;

    case XEN_KHIDE_constant:
    case XEN_KHIDE_constant | XEN_KHIDE_transient:
    case XEN_KHIDE_generated | XEN_KHIDE_transient:
        return !extent->nr_sites && !extent->nr_data;
    }

    return false;
}

int khide_check_extent(const struct xen_khide_extent *extent, bool sealed)
{
    if ( extent->nr_pages > XEN_KHIDE_MAX_EXTENT_PAGES ||
         extent->nr_sites > XEN_KHIDE_MAX_EXTENT_SITES ||
         extent->nr_data > XEN_KHIDE_MAX_EXTENT_DATA )
        return -E2BIG;

    if ( !extent->nr_pages || extent->gfn > GFN_LIMIT - extent->nr_pages ||
         !flags_are_valid(extent) )
        return -EINVAL;

    return sealed && !(extent->flags & XEN_KHIDE_transient) ? -EPERM : 0;
}

int khide_check_contents(const struct xen_khide_extent *extent,
                         struct xen_khide_site *const sites[],
                         const struct xen_khide_data *data)
{
    uint32_t size = extent->nr_pages * KHIDE_PAGE_SIZE, end = 0, bytes = 0;
    unsigned int s = 0, d = 0;

    /*
     * Walking both lists together, by offset, finds entries that are out of
     * order or that overlap, within a list or between the two.  Data must not
     * overlap a site, or reads would show where sites are.
     */
    while ( s < extent->nr_sites || d < extent->nr_data )
    {
        const struct xen_khide_site *site =
            s < extent->nr_sites ? khide_item(sites, s) : NULL;
        bool is_site = site && (d == extent->nr_data ||
                                site->offset < data[d].offset);
        uint32_t offset = is_site ? site->offset : data[d].offset;

        if ( offset < end || offset >= size )
            return -EINVAL;

        if ( is_site )
        {
            if ( !site_is_valid(site) )
                return -EINVAL;
            end = offset + site_size(site);
            s++;
        }
        else
        {
            if ( !data[d].size || data[d].size > size - offset )
                return -EINVAL;
            bytes += data[d].size;
            end = offset + data[d++].size;
        }
    }

    if ( end > size && extent->next_gfn == XEN_KHIDE_NO_GFN )
        return -EINVAL;

    return bytes > XEN_KHIDE_MAX_DATA_BYTES ? -E2BIG : (int)bytes;
}

const struct xen_khide_site *khide_find_site(
    struct xen_khide_site *const sites[], unsigned int nr, uint32_t offset)
{
    unsigned int low = 0, high = nr;

    while ( low < high )
    {
        unsigned int middle = low + (high - low) / 2;
        const struct xen_khide_site *site = khide_item(sites, middle);

        if ( site->offset == offset )
            return site;

        if ( site->offset < offset )
            low = middle + 1;
        else
            high = middle;
    }

    return NULL;
}

bool khide_is_data(const struct xen_khide_data *data, unsigned int nr,
                   uint32_t offset)
{
    unsigned int i;

    for ( i = 0; i < nr; i++ )
        if ( offset - data[i].offset < data[i].size )
            return true;

    return false;
}

static int encode_branch(const struct xen_khide_site *site, int32_t distance,
                         uint8_t *insn)
{
    bool fixed = site->kind == XEN_KHIDE_SITE_jump2 ||
                 site->kind == XEN_KHIDE_SITE_jump5;
    unsigned int size = site_size(site);
    uint32_t disp = (uint32_t)distance - size;

    if ( (fixed && distance != site->distance) || !reachable(site, distance) )
        return -EPERM;

    insn[0] = size == 2 ? 0xeb : site->kind == XEN_KHIDE_SITE_call ? 0xe8
                                                                   : 0xe9;
    memcpy(insn + 1, &disp, size - 1);

    return size;
}

int khide_encode(const struct xen_khide_site *site,
                 const struct xen_khide_patch *patch,
                 uint8_t insn[KHIDE_MAX_SITE_SIZE])
{
    static const uint8_t nop2[] = { 0x66, 0x90 };
    static const uint8_t nop5[] = { 0x0f, 0x1f, 0x44, 0x00, 0x00 };
    static const uint8_t zero[] = { 0x2e, 0x2e, 0x2e, 0x31, 0xc0 };
    static const uint8_t ret[] = { 0xc3, 0xcc, 0xcc, 0xcc, 0xcc };
    unsigned int size = site_size(site);
    const uint8_t *bytes = NULL;

    switch ( patch->form )
    {
    case XEN_KHIDE_FORM_branch:
        return encode_branch(site, patch->distance, insn);

    case XEN_KHIDE_FORM_nop:
        if ( site->kind != XEN_KHIDE_SITE_tail )
            bytes = size == 2 ? nop2 : nop5;
        break;

    case XEN_KHIDE_FORM_zero:
        if ( site->kind == XEN_KHIDE_SITE_call )
            bytes = zero;
        break;

    case XEN_KHIDE_FORM_return:
        if ( site->kind == XEN_KHIDE_SITE_tail )
            bytes = ret;
        break;
    }

    if ( !bytes || patch->distance )
        return -EPERM;

    memcpy(insn, bytes, size);

    return size;
}

void khide_make_shadow(uint8_t *shadow, const uint8_t *code, uint32_t offset,
                       const struct xen_khide_data *data, unsigned int nr)
{
    uint32_t limit = offset + KHIDE_PAGE_SIZE;
    unsigned int i;

    memset(shadow, XEN_KHIDE_SHADOW_BYTE, KHIDE_PAGE_SIZE);

    for ( i = 0; i < nr; i++ )
    {
        uint32_t start = data[i].offset, end = start + data[i].size;

        if ( start < offset )
            start = offset;
        if ( end > limit )
            end = limit;
        if ( start < end )
            memcpy(shadow + (start - offset), code + (start - offset),
                   end - start);
    }
}
