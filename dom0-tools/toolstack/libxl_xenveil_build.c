/* SPDX-License-Identifier: LGPL-2.1-only */
/* Puts xenveil's settings in force while a domain is built. */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

#include <xenguest_xenveil.h>

static int refuse(libxl__gc *gc, uint32_t domid, const char *complaint)
{
    LOGD(ERROR, domid, "xenveil: %s", complaint);

    return ERROR_INVAL;
}

/* KHide's view needs up to a page table for each 2 MiB, and upper levels. */
static uint64_t view_memkb(const libxl_domain_build_info *info)
{
    return 4 * (info->max_memkb / 2048 + 32);
}

uint64_t libxl__xenveil_need_memkb(const libxl_domain_build_info *info)
{
    struct xenveil_settings settings = libxl__xenveil_settings_of(info);

    return settings.khide ? (settings.khide_mb << 10) + view_memkb(info) : 0;
}

static int enable_integrity(libxl__gc *gc, uint32_t domid)
{
    struct xen_khide_op op = {};

    if (!xc_khide_op(CTX->xch, domid, XEN_KHIDE_enable_integrity, &op))
        return 0;

    LOGED(ERROR, domid, "xenveil: Xen did not enable integrity (see xl dmesg)");

    return ERROR_FAIL;
}

int libxl__xenveil_enable(libxl__gc *gc, uint32_t domid,
                          const libxl_domain_build_info *info)
{
    struct xenveil_settings settings = libxl__xenveil_settings_of(info);
    struct xen_khide_op op = { .u.value = (uint64_t)settings.khide_mb << 20 };

    if (!settings.khide)
        return 0;

    if (xc_set_paging_mempool_size(CTX->xch, domid,
                                   (info->shadow_memkb + view_memkb(info))
                                   << 10))
        return refuse(gc, domid, "the host has no memory for KHide's page "
                                 "tables; free some");

    if (!xc_khide_op(CTX->xch, domid, XEN_KHIDE_enable, &op))
        return settings.integrity ? enable_integrity(gc, domid) : 0;

    if (errno == ENOMEM) {
        LOGD(ERROR, domid, "xenveil: the host cannot reserve %"PRIu32" MiB for "
             "hidden code; free some memory, or lower khide_memory",
             settings.khide_mb);
        return ERROR_NOMEM;
    }

    LOGED(ERROR, domid, "xenveil: Xen did not enable KHide (see xl dmesg)");

    return ERROR_FAIL;
}

int libxl__xenveil_parse_image(libxl__gc *gc, uint32_t domid,
                               const libxl_domain_build_info *info,
                               struct xc_dom_image *dom)
{
    struct xenveil_settings settings = libxl__xenveil_settings_of(info);
    const char *complaint;

    if (!settings.kaslr && !settings.khide)
        return xc_dom_parse_image(dom);

    /* An HVM guest's image is hvmloader, and its kernel is loaded later. */
    if (info->type == LIBXL_DOMAIN_TYPE_HVM) {
        if (settings.kaslr)
            xc_dom_kaslr_use_firmware(dom);
        return xc_dom_parse_image(dom);
    }

    /* With a boot loader, kernel= is a path on the guest's own disk. */
    complaint = xc_dom_xenveil_parse(dom,
                                     info->bootloader ? NULL : info->kernel,
                                     settings.kaslr, settings.shuffle,
                                     settings.khide, settings.integrity);

    return complaint ? refuse(gc, domid, complaint) : 0;
}

int libxl__xenveil_load_kernel(libxl__gc *gc, uint32_t domid,
                               const libxl_domain_build_info *info,
                               struct xc_dom_image *dom)
{
    struct xenveil_settings settings = libxl__xenveil_settings_of(info);
    const char *complaint, *record;

    if (!settings.kaslr)
        return 0;

    if (info->type == LIBXL_DOMAIN_TYPE_HVM)
        complaint = xc_dom_kaslr_load_hvm(dom, info->kernel, info->ramdisk,
                                          settings.shuffle, settings.khide,
                                          settings.integrity, &record);
    else
        complaint = xc_dom_kaslr_load(dom, &record);
    if (complaint)
        return refuse(gc, domid, complaint);

    return libxl__xenveil_store_layout(gc, domid, info, record, strlen(record));
}
