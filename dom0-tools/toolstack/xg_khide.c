/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * KHide's hypercall, and its state as it is saved: a struct saved_khide, then
 * for each extent its struct xen_khide_extent, sites, data ranges and code.
 */

#include "xg_private.h"
#include "xenguest_xenveil.h"

struct saved_khide {
    uint32_t version;           /* XEN_KHIDE_VERSION of the structures */
#define SAVED_SEALED    (1U << 0)
#define SAVED_INTEGRITY (1U << 1)
    uint32_t flags;
    uint64_t readable_pages;
};

/* One hypercall buffer that can hold the largest extent. */
struct scratch {
    struct xen_khide_site sites[XEN_KHIDE_MAX_EXTENT_SITES];
    struct xen_khide_data data[XEN_KHIDE_MAX_EXTENT_DATA];
    uint8_t code[XEN_KHIDE_MAX_EXTENT_PAGES * XC_PAGE_SIZE];
};

int xc_khide_op(xc_interface *xch, uint32_t domid, unsigned int cmd,
                struct xen_khide_op *op)
{
    struct xen_khide_op *arg = xencall_alloc_buffer(xch->xcall, sizeof(*arg));
    int rc;

    if ( !arg )
        return -1;

    *arg = (struct xen_khide_op){
        .version = XEN_KHIDE_VERSION, .cmd = cmd, .domid = domid, .u = op->u,
    };
    rc = xencall2(xch->xcall, __HYPERVISOR_hvm_op, HVMOP_khide, (uintptr_t)arg);
    *op = *arg;
    xencall_free_buffer(xch->xcall, arg);

    return rc;
}

static int write_extents(xc_interface *xch, uint32_t domid,
                         struct scratch *scratch, FILE *out)
{
    struct xen_khide_op op = {
        .u.exported = {
            .hide.sites = (uintptr_t)scratch->sites,
            .hide.data = (uintptr_t)scratch->data,
            .code = (uintptr_t)scratch->code,
        },
    };
    struct xen_khide_extent *extent = &op.u.exported.hide.extent;

    while ( !xc_khide_op(xch, domid, XEN_KHIDE_export, &op) )
    {
        fwrite(extent, sizeof(*extent), 1, out);
        fwrite(scratch->sites, sizeof(*scratch->sites), extent->nr_sites, out);
        fwrite(scratch->data, sizeof(*scratch->data), extent->nr_data, out);
        fwrite(scratch->code, XC_PAGE_SIZE, extent->nr_pages, out);
        extent->gfn += extent->nr_pages;
    }

    return errno == ENOENT && !ferror(out) ? 0 : -1;
}

int xc_khide_save(xc_interface *xch, uint32_t domid, void **state, size_t *size)
{
    struct xen_khide_op op = {};
    struct saved_khide header = { .version = XEN_KHIDE_VERSION };
    struct scratch *scratch;
    char *buffer = NULL;
    FILE *out;
    int rc = -1;

    if ( xc_khide_op(xch, domid, XEN_KHIDE_status, &op) )
        return -1;

    if ( op.u.status.state == XEN_KHIDE_STATE_sealed )
        header.flags |= SAVED_SEALED;
    header.readable_pages = op.u.status.readable_pages;

    op = (struct xen_khide_op){};

    /* Until the host reboots after an upgrade, its Xen may lack this call. */
    if ( xc_khide_op(xch, domid, XEN_KHIDE_integrity, &op) )
    {
        if ( errno != ENODEV && errno != EOPNOTSUPP )
            return -1;
    }
    else if ( op.u.integrity.state != XEN_KHIDE_STATE_off )
        header.flags |= SAVED_INTEGRITY;

    scratch = xencall_alloc_buffer(xch->xcall, sizeof(*scratch));
    out = scratch ? open_memstream(&buffer, size) : NULL;
    if ( out )
    {
        fwrite(&header, sizeof(header), 1, out);
        rc = write_extents(xch, domid, scratch, out);
        if ( fclose(out) )
            rc = -1;
    }

    xencall_free_buffer(xch->xcall, scratch);
    if ( rc )
        free(buffer);
    else
        *state = buffer;

    return rc;
}

struct reader {
    const uint8_t *at;
    size_t left;
};

static bool take(struct reader *in, void *dest, size_t size, size_t count,
                 size_t limit)
{
    if ( count > limit || size * count > in->left )
    {
        errno = EILSEQ;
        return false;
    }

    memcpy(dest, in->at, size * count);
    in->at += size * count;
    in->left -= size * count;

    return true;
}

/* Puts the code back in the guest's frames, and hides it as the guest did. */
static int restore_extent(xc_interface *xch, uint32_t domid,
                          struct scratch *scratch, struct reader *in)
{
    struct xen_khide_op op = {
        .u.hide.sites = (uintptr_t)scratch->sites,
        .u.hide.data = (uintptr_t)scratch->data,
    };
    struct xen_khide_extent *extent = &op.u.hide.extent;
    size_t size;
    void *frames;

    if ( !take(in, extent, sizeof(*extent), 1, 1) ||
         !take(in, scratch->sites, sizeof(*scratch->sites), extent->nr_sites,
               ARRAY_SIZE(scratch->sites)) ||
         !take(in, scratch->data, sizeof(*scratch->data), extent->nr_data,
               ARRAY_SIZE(scratch->data)) ||
         !take(in, scratch->code, XC_PAGE_SIZE, extent->nr_pages,
               XEN_KHIDE_MAX_EXTENT_PAGES) )
        return -1;

    size = extent->nr_pages * XC_PAGE_SIZE;
    frames = xc_map_foreign_range(xch, domid, size, PROT_READ | PROT_WRITE,
                                  extent->gfn);
    if ( !frames )
        return -1;

    memcpy(frames, scratch->code, size);
    munmap(frames, size);

    return xc_khide_op(xch, domid, XEN_KHIDE_hide, &op);
}

bool xc_khide_saved_integrity(const void *state, size_t size)
{
    struct reader in = { state, size };
    struct saved_khide header;

    return take(&in, &header, sizeof(header), 1, 1) &&
           (header.flags & SAVED_INTEGRITY);
}

int xc_khide_restore(xc_interface *xch, uint32_t domid, const void *state,
                     size_t size)
{
    struct reader in = { state, size };
    struct xen_khide_op op = {};
    struct saved_khide header;
    struct scratch *scratch;
    int rc = 0;

    if ( !take(&in, &header, sizeof(header), 1, 1) )
        return -1;

    if ( header.version != XEN_KHIDE_VERSION ||
         (header.flags & ~(SAVED_SEALED | SAVED_INTEGRITY)) )
    {
        errno = EILSEQ;
        return -1;
    }

    scratch = xencall_alloc_buffer(xch->xcall, sizeof(*scratch));
    if ( !scratch )
        return -1;

    while ( !rc && in.left )
        rc = restore_extent(xch, domid, scratch, &in);

    xencall_free_buffer(xch->xcall, scratch);

    op.u.value = header.readable_pages;
    if ( !rc )
        rc = xc_khide_op(xch, domid, XEN_KHIDE_report, &op);
    if ( !rc && (header.flags & SAVED_SEALED) )
        rc = xc_khide_op(xch, domid, XEN_KHIDE_seal, &op);

    return rc;
}
