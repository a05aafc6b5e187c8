/* SPDX-License-Identifier: LGPL-2.1-only */
/* What xenveil adds to libxenguest.  Only libxl uses this header. */

#ifndef XENGUEST_XENVEIL_H
#define XENGUEST_XENVEIL_H

#include <xenctrl.h>
#include <xen/hvm/khide.h>

struct xc_dom_image;

/*
 * These two return NULL, or the cause of the failure and its remedy.
 *
 * xc_dom_xenveil_parse() stands in for xc_dom_parse_image().  With @kaslr,
 * xc_dom_build_image() then lays out all but the kernel, and
 * xc_dom_kaslr_load() must follow it.  The record lives as long as @dom.
 * @shuffle adds a new order of the functions to @kaslr.  @path is the kernel's
 * file, beside which its unpacked copy may lie, or NULL if a guest chose it.
 */
const char *xc_dom_xenveil_parse(struct xc_dom_image *dom, const char *path,
                                 bool kaslr, bool shuffle, bool khide,
                                 bool integrity);
const char *xc_dom_kaslr_load(struct xc_dom_image *dom, const char **record);

/*
 * An HVM guest's image is hvmloader.  xc_dom_kaslr_use_firmware() comes before
 * xc_dom_build_image(), and xc_dom_kaslr_load_hvm() after it.  That loads the
 * named files, of which @ramdisk may be NULL, and returns as the two above do.
 */
void xc_dom_kaslr_use_firmware(struct xc_dom_image *dom);
const char *xc_dom_kaslr_load_hvm(struct xc_dom_image *dom, const char *kernel,
                                  const char *ramdisk, bool shuffle, bool khide,
                                  bool integrity, const char **record);

/*
 * xc_dom_xenveil_parse() and xc_dom_kaslr_load_hvm() also refuse a layer in
 * xenveil.require= that the guest would lack.  This does so for a guest that
 * has no keys, and returns as they do.  Its kernel is the file @path, or else
 * the @size bytes at @data, and is read only if something is required.
 */
const char *xc_dom_xenveil_check_keyless(struct xc_dom_image *dom,
                                         const char *path, const void *data,
                                         size_t size, const char *cmdline,
                                         bool pv);

/* Did the guest whose state xc_khide_save() has written have integrity? */
bool xc_khide_saved_integrity(const void *state, size_t size);

/* The rest return 0, or -1 with errno set. */

/* Fills in the header of @op.  Buffers must be hypercall buffers. */
int xc_khide_op(xc_interface *xch, uint32_t domid, unsigned int cmd,
                struct xen_khide_op *op);

/* The domain must be suspended.  The caller frees *@state. */
int xc_khide_save(xc_interface *xch, uint32_t domid, void **state,
                  size_t *size);

/*
 * The domain must have KHide enabled, with integrity exactly if the state has
 * it, and its memory and vCPUs restored.
 */
int xc_khide_restore(xc_interface *xch, uint32_t domid, const void *state,
                     size_t size);

#endif /* XENGUEST_XENVEIL_H */
