/* SPDX-License-Identifier: LGPL-2.1-only */
/* Has the domain builder take a bzImage's payload from an unpacked copy. */

#ifndef XG_DOM_UNPACKED_H
#define XG_DOM_UNPACKED_H

struct xc_dom_image;

/*
 * Stands in for xc_dom_parse_image() if the kernel is a bzImage.  @path is as
 * for unpacked_find().
 */
int __attribute__((visibility("hidden")))
xc_dom_parse_unpacked(struct xc_dom_image *dom, const char *path);

#endif /* XG_DOM_UNPACKED_H */
