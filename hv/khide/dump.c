/* SPDX-License-Identifier: GPL-2.0-only */
/* Debug key 'K' dumps KHide's state, as key 'D' shows only the host p2m. */

#include <xen/keyhandler.h>
#include <xen/softirq.h>

#include "private.h"
#include "../mm-locks.h"

/*
 * Prints the first extent at or after @gfn.  Returns the frame that follows
 * that extent, or XEN_KHIDE_NO_GFN if there was none to print.
 */
static uint64_t dump_extent(const struct domain *d, uint64_t gfn)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    const struct khide_extent *extent;

    p2m_lock(host);

    extent = khide_next_extent(d, gfn);
    if ( extent )
        printk("  gfn %"PRIx64": %u pages, %u sites, "
               "first code mfn %"PRI_mfn", first shadow mfn %"PRI_mfn"\n",
               extent->desc.gfn, extent->desc.nr_pages, extent->desc.nr_sites,
               mfn_x(page_to_mfn(khide_page(extent, 0)->code)),
               mfn_x(page_to_mfn(khide_page(extent, 0)->shadow)));
    gfn = extent ? extent->desc.gfn + extent->desc.nr_pages : XEN_KHIDE_NO_GFN;

    p2m_unlock(host);

    return gfn;
}

static void dump_domain(const struct domain *d)
{
    const struct xen_khide_status *status = &khide_of(d)->status;
    uint64_t gfn = 0;

    printk("%pd: KHide uses %"PRIu64" of %"PRIu64" kB\n",
           d, status->memory >> 10, status->allowance >> 10);
    printk("  flushes pending: view {%*pbl}, host p2m {%*pbl}\n",
           CPUMASK_PR(d->arch.altp2m_p2m[0]->ept.invalidate),
           CPUMASK_PR(p2m_get_hostp2m(d)->ept.invalidate));

    while ( (gfn = dump_extent(d, gfn)) != XEN_KHIDE_NO_GFN )
        process_pending_softirqs();
}

static void cf_check dump(unsigned char key)
{
    const struct domain *d;

    rcu_read_lock(&domlist_read_lock);

    for_each_domain ( d )
        if ( khide_enabled(d) )
            dump_domain(d);

    rcu_read_unlock(&domlist_read_lock);
}

static int __init cf_check register_dump(void)
{
    register_keyhandler('K', dump, "dump KHide's extents", 0);

    return 0;
}
__initcall(register_dump);
