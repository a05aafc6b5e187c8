/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Uncorrectable memory errors.  Xen recovers from one by unmapping the frame
 * from its owner, and resets the host if it cannot.  That recovery fails for
 * hidden pages: the code's frame has no owner, and the shadow's frame cannot
 * be unmapped.  So KHide crashes the guest instead, and the host runs on.
 */

#include <xen/sched.h>

#include "private.h"
#include "../mm-locks.h"

static bool breaks_extent(struct domain *d, const struct khide_extent *extent,
                          const struct page_info *pg)
{
    unsigned int i;

    for ( i = 0; i < extent->desc.nr_pages; i++ )
    {
        const struct khide_page *page = khide_page(extent, i);

        if ( pg != page->code && pg != page->shadow )
            continue;

        printk(XENLOG_ERR "%pd: KHide: memory error in hidden gfn %"PRIx64"\n",
               d, extent->desc.gfn + i);

        write_atomic(&khide_of(d)->broken, true);
        domain_crash(d);

        /* A core dump of the guest must not read the broken frame. */
        if ( pg == page->shadow )
            p2m_change_type_one(d, extent->desc.gfn + i, p2m_ram_ro,
                                p2m_ram_broken);

        return true;
    }

    return false;
}

static bool breaks_domain(struct domain *d, const struct page_info *pg)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    struct rb_node *node;

    p2m_lock(host);

    node = rb_first(&khide_of(d)->extents);
    while ( node &&
            !breaks_extent(d, rb_entry(node, struct khide_extent, node), pg) )
        node = rb_next(node);

    p2m_unlock(host);

    return node;
}

bool khide_handle_memory_error(mfn_t mfn)
{
    struct domain *d;

    rcu_read_lock(&domlist_read_lock);

    for_each_domain ( d )
        if ( khide_enabled(d) && breaks_domain(d, mfn_to_page(mfn)) )
            break;

    rcu_read_unlock(&domlist_read_lock);

    return d;
}
