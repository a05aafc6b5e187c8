/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The execute view: a copy of the host p2m, except that it maps hidden frames
 * to their code instead of their shadow.
 *
 * Every change of the host p2m is repeated in the view at once.  altp2m's own
 * lazy copying cannot be used: it keeps stale entries when a superpage
 * changes, and takes its locks in the wrong order under populate-on-demand.
 * To avoid that lock order, the host p2m lock guards the view too.
 */

#include <xen/domain_page.h>

#include "private.h"
#include "../mm-locks.h"
#include "../p2m.h"

struct khide_extent *khide_next_extent(const struct domain *d, uint64_t gfn)
{
    struct rb_node *node = khide_of(d)->extents.rb_node;
    struct khide_extent *best = NULL;

    while ( node )
    {
        struct khide_extent *extent = rb_entry(node, struct khide_extent, node);

        if ( gfn < extent->desc.gfn + extent->desc.nr_pages )
        {
            best = extent;
            node = node->rb_left;
        }
        else
            node = node->rb_right;
    }

    return best;
}

struct khide_extent *khide_find_extent(const struct domain *d, uint64_t gfn)
{
    struct khide_extent *extent = khide_next_extent(d, gfn);

    if ( !extent || extent->desc.gfn > gfn )
        return NULL;

    /* Callers index the extent with an address that the guest chose. */
    block_speculation();

    return extent;
}

static void insert_extent(struct rb_root *root, struct khide_extent *extent)
{
    struct rb_node **link = &root->rb_node, *parent = NULL;

    while ( *link )
    {
        parent = *link;
        link = extent->desc.gfn <
               rb_entry(parent, struct khide_extent, node)->desc.gfn
               ? &parent->rb_left : &parent->rb_right;
    }

    rb_link_node(&extent->node, parent, link);
    rb_insert_color(&extent->node, root);
}

bool khide_pins(const struct domain *d, gfn_t gfn, unsigned int order)
{
    const struct khide_extent *extent = khide_next_extent(d, gfn_x(gfn));

    ASSERT(p2m_locked_by_me(p2m_get_hostp2m(d)));

    return extent && extent->desc.gfn < gfn_x(gfn) + (1UL << order);
}

bool khide_pins_either(const struct domain *d, gfn_t gfn, mfn_t mfn,
                       unsigned int order)
{
    unsigned long i;

    for ( i = 0; i < (1UL << order); i++ )
    {
        unsigned long old;

        if ( page_get_owner(mfn_to_page(mfn_add(mfn, i))) != d )
            continue;

        old = get_gpfn_from_mfn(mfn_x(mfn) + i);
        if ( VALID_M2P(old) && khide_pins(d, _gfn(old), PAGE_ORDER_4K) )
            return true;
    }

    return khide_pins(d, gfn, order);
}

static int set_view(struct domain *d, gfn_t gfn, mfn_t mfn, unsigned int order,
                    p2m_type_t t, p2m_access_t a)
{
    struct p2m_domain *view = khide_of(d)->view;
    int rc = view ? view->set_entry(view, gfn, mfn, order, t, a, -1) : 0;

    if ( !rc )
        return 0;

    printk(XENLOG_G_ERR
           "%pd: KHide: cannot update the view (%d): raise shadow_memory\n",
           d, rc);
    domain_crash(d);

    /*
     * The caller may free the old frame next, so the view must not go on
     * mapping it.  Removing the whole entry needs no new page table, and so
     * works even when the paging pool is empty.
     */
    if ( !mfn_eq(view->get_entry(view, gfn, &t, &a, 0, &order, NULL),
                 INVALID_MFN) )
        view->set_entry(view, _gfn(gfn_x(gfn) & ~((1UL << order) - 1)),
                        INVALID_MFN, order, p2m_invalid, a, -1);

    return rc;
}

/*
 * A failure crashes the domain, and is not returned.  The host p2m has changed
 * already, and an error would tell the callers that it has not, which would
 * upset the accounting of populate-on-demand.
 */
void khide_mirror(struct domain *d, gfn_t gfn, mfn_t mfn, unsigned int order,
                  p2m_type_t t, p2m_access_t a)
{
    set_view(d, gfn, mfn, order, t, a);
}

/*
 * The view needs the flags because they say whether the ioreq server's pages
 * are writable.  It needs the server because, without one, EPT's next
 * recalculation of types would turn those pages into plain RAM.
 */
void khide_mirror_ioreq(const struct domain *d)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    struct p2m_domain *view = ACCESS_ONCE(khide_of(d)->view);

    ASSERT(spin_is_locked(&host->ioreq.lock));

    if ( view )
    {
        view->ioreq.server = host->ioreq.server;
        view->ioreq.flags = host->ioreq.flags;
    }
}

void khide_detach_view(struct domain *d)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);

    p2m_lock(host);
    khide_of(d)->view = NULL;
    p2m_unlock(host);
}

/*
 * Takes a reference to the frame at @gfn, which must be the guest's own RAM.
 */
static int claim_frame(struct domain *d, gfn_t gfn, struct khide_page *page)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    struct page_info *pg;
    p2m_access_t a;
    p2m_type_t t;
    mfn_t mfn;

    if ( gfn_x(gfn) > host->max_mapped_pfn )
        return -EINVAL;

    mfn = host->get_entry(host, gfn, &t, &a, P2M_ALLOC, NULL, NULL);
    if ( (t != p2m_ram_rw && t != p2m_ram_logdirty) || !mfn_valid(mfn) )
        return -EINVAL;

    pg = mfn_to_page(mfn);
    if ( is_special_page(pg) || !get_page(pg, d) )
        return -EINVAL;

    page->shadow = pg;

    return 0;
}

static unsigned int shadow_order(const struct khide_extent *extent)
{
    mfn_t first = page_to_mfn(khide_page(extent, 0)->shadow);
    unsigned int i;

    if ( extent->desc.nr_pages != SUPERPAGE_PAGES )
        return PAGE_ORDER_4K;

    for ( i = 1; i < SUPERPAGE_PAGES; i++ )
        if ( !mfn_eq(page_to_mfn(khide_page(extent, i)->shadow),
                     mfn_add(first, i)) )
            return PAGE_ORDER_4K;

    return PAGE_ORDER_2M;
}

/*
 * Makes the guest's frames read-only in the host p2m.  A contiguous 2 MiB run
 * need not be aligned, as p2m_set_entry() splits one that is not.
 */
static int write_protect(struct domain *d, const struct khide_extent *extent)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    unsigned int i, order = shadow_order(extent);
    int rc = 0;

    for ( i = 0; !rc && i < extent->desc.nr_pages; i += 1U << order )
        rc = p2m_set_entry(host, _gfn(extent->desc.gfn + i),
                           page_to_mfn(khide_page(extent, i)->shadow), order,
                           p2m_ram_ro, host->default_access);

    return rc;
}

/*
 * Gives the guest its frames back as writable RAM.  khide_mirror() repeats
 * that change in the view, which thereby stops mapping the code.
 */
static void return_frames(struct domain *d, struct khide_extent *extent)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    unsigned int i;

    for ( i = 0; i < extent->desc.nr_pages; i++ )
    {
        struct khide_page *page = khide_page(extent, i);
        unsigned long gfn = extent->desc.gfn + i;

        if ( !page->shadow )
            break;

        if ( !d->is_dying )
        {
            if ( p2m_set_entry(host, _gfn(gfn), page_to_mfn(page->shadow),
                               PAGE_ORDER_4K, p2m_ram_rw,
                               host->default_access) )
                domain_crash(d);
            paging_mark_pfn_dirty(d, _pfn(gfn));
        }

        put_page(page->shadow);
        page->shadow = NULL;
    }
}

static void move_code(struct domain *d, const struct khide_extent *extent)
{
    unsigned int i;

    for ( i = 0; i < extent->desc.nr_pages; i++ )
    {
        void *code = page_to_virt(khide_page(extent, i)->code);
        void *shadow = __map_domain_page(khide_page(extent, i)->shadow);

        copy_page(code, shadow);
        if ( !khide_is_constant(extent) )
            khide_make_shadow(shadow, code, i * PAGE_SIZE, extent->data,
                              extent->desc.nr_data);
        paging_mark_pfn_dirty(d, _pfn(extent->desc.gfn + i));

        unmap_domain_page(shadow);
    }
}

int khide_map(struct domain *d, struct khide_extent *extent,
              unsigned int order)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    const struct khide_extent *next;
    unsigned int i, nr = extent->desc.nr_pages;
    gfn_t gfn = _gfn(extent->desc.gfn);
    /* User mode executes one of the constants, the vDSO. */
    p2m_access_t access = khide_is_constant(extent) ? p2m_access_rx
                                                    : p2m_access_x;
    int rc = 0;

    p2m_lock(host);

    next = khide_next_extent(d, gfn_x(gfn));
    if ( next && next->desc.gfn < gfn_x(gfn) + nr )
        rc = -EEXIST;

    for ( i = 0; !rc && i < nr; i++ )
        rc = claim_frame(d, gfn_add(gfn, i), khide_page(extent, i));

    rc = rc ?: write_protect(d, extent);

    for ( i = 0; !rc && i < nr; i += 1U << order )
        rc = set_view(d, gfn_add(gfn, i),
                      page_to_mfn(khide_page(extent, i)->code), order,
                      p2m_ram_ro, access);

    if ( rc )
        return_frames(d, extent);
    else
    {
        move_code(d, extent);
        /* From here on, khide_pins() keeps these p2m entries from changing. */
        insert_extent(&khide_of(d)->extents, extent);
    }

    p2m_unlock(host);

    return rc;
}

void khide_unmap(struct domain *d, struct khide_extent *extent)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    unsigned int i;

    for ( i = 0; !d->is_dying && i < extent->desc.nr_pages; i++ )
        clear_domain_page(page_to_mfn(khide_page(extent, i)->shadow));

    p2m_lock(host);
    rb_erase(&extent->node, &khide_of(d)->extents);
    return_frames(d, extent);
    p2m_unlock(host);
}
