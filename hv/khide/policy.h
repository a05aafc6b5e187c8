/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The rules for what a guest may declare and patch.  They use none of Xen's
 * state, so that the tests can compile them into an ordinary program.
 */

#ifndef __KHIDE_POLICY_H__
#define __KHIDE_POLICY_H__

#ifdef __XEN__
#include <xen/errno.h>
#include <xen/string.h>
#include <xen/types.h>
#else
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#endif

#include <public/hvm/khide.h>

#define KHIDE_PAGE_SIZE     4096U
#define KHIDE_MAX_SITE_SIZE 5

/*
 * A long list is split into chunks, so that it needs no contiguous memory.
 * The list is an array of pointers to its chunks, of which all but the last
 * are full.  A chunk fits in one page together with the allocator's headers.
 */
#define KHIDE_CHUNK_SIZE 3840U
#define KHIDE_PER_CHUNK(chunks) (KHIDE_CHUNK_SIZE / sizeof(**(chunks)))
#define khide_item(chunks, i) \
    (&(chunks)[(i) / KHIDE_PER_CHUNK(chunks)][(i) % KHIDE_PER_CHUNK(chunks)])

/*
 * Checks an extent's counts, position and flags.  Call this before allocating
 * anything whose size depends on the counts.
 */
int khide_check_extent(const struct xen_khide_extent *extent, bool sealed);

/*
 * Checks an extent's lists of sites and data.  Returns how many bytes of data
 * they declare, or -errno.
 */
int khide_check_contents(const struct xen_khide_extent *extent,
                         struct xen_khide_site *const sites[],
                         const struct xen_khide_data *data);

const struct xen_khide_site *khide_find_site(
    struct xen_khide_site *const sites[], unsigned int nr, uint32_t offset);

bool khide_is_data(const struct xen_khide_data *data, unsigned int nr,
                   uint32_t offset);

/*
 * Writes to @insn the instruction that @patch asks for.  Returns its length,
 * or -errno if @site does not allow that instruction.
 */
int khide_encode(const struct xen_khide_site *site,
                 const struct xen_khide_patch *patch,
                 uint8_t insn[KHIDE_MAX_SITE_SIZE]);

/*
 * Fills @shadow with NOPs, except for declared data, which is copied from
 * @code.  Both are one page, which starts @offset bytes into its extent.
 */
void khide_make_shadow(uint8_t *shadow, const uint8_t *code, uint32_t offset,
                       const struct xen_khide_data *data, unsigned int nr);

#endif /* __KHIDE_POLICY_H__ */
