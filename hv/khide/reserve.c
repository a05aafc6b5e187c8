/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A domain's reserve holds its whole allowance, the memory that KHide may use
 * for it.  The reserve is taken from the host when KHide is enabled.  Hiding
 * code allocates from nothing else, so it does not depend on what other
 * domains have left free, and it never needs contiguous pages.
 *
 * The pages are from the Xen heap.  No domain can take a reference to one, and
 * they are always mapped, so any of them can hold either code or bookkeeping.
 */

#include <xen/event.h>
#include <xen/numa.h>

#include "private.h"

/*
 * An xmem_pool passes its callbacks no context, so they find the domain here.
 */
static DEFINE_PER_CPU(struct domain *, heap_user);

static struct khide_reserve *reserve_of(const struct domain *d)
{
    return &khide_of(d)->reserve;
}

/*
 * If Xen has marked @pg for offlining, frees it and returns true.  Such a page
 * goes offline only when it is freed.
 */
static bool retire(struct page_info *pg)
{
    if ( page_state_is(pg, inuse) )
        return false;

    free_xenheap_page(page_to_virt(pg));

    return true;
}

static void split(struct khide_reserve *reserve, struct page_info *superpage)
{
    unsigned int i;

    for ( i = 0; i < SUPERPAGE_PAGES; i++ )
        page_list_add_tail(superpage + i, &reserve->pages);
}

struct page_info *khide_take_page(struct domain *d)
{
    struct khide_reserve *reserve = reserve_of(d);
    struct page_info *pg;

    do {
        if ( page_list_empty(&reserve->pages) &&
             (pg = page_list_remove_head(&reserve->superpages)) )
            split(reserve, pg);

        pg = page_list_remove_head(&reserve->pages);
        if ( !pg )
            return NULL;
    } while ( retire(pg) );

    khide_of(d)->status.memory += PAGE_SIZE;

    return pg;
}

struct page_info *khide_take_superpage(struct domain *d)
{
    struct khide_reserve *reserve = reserve_of(d);
    struct page_info *pg = page_list_remove_head(&reserve->superpages);
    unsigned int i;

    if ( !pg )
        return NULL;

    for ( i = 0; i < SUPERPAGE_PAGES; i++ )
        if ( !page_state_is(pg + i, inuse) )
        {
            split(reserve, pg);
            return NULL;
        }

    khide_of(d)->status.memory += SUPERPAGE_PAGES * PAGE_SIZE;

    return pg;
}

void khide_return_page(struct domain *d, struct page_info *pg)
{
    khide_of(d)->status.memory -= PAGE_SIZE;

    if ( retire(pg) )
        return;

    /* A dying domain's pages go back to Xen's allocator, which scrubs them. */
    if ( !d->is_dying )
        clear_page(page_to_virt(pg));

    page_list_add(pg, &reserve_of(d)->pages);
}

static void *cf_check grow_heap(unsigned long size)
{
    struct page_info *pg = khide_take_page(this_cpu(heap_user));

    return pg ? page_to_virt(pg) : NULL;
}

static void cf_check shrink_heap(void *page)
{
    khide_return_page(this_cpu(heap_user), virt_to_page(page));
}

void *khide_zalloc(struct domain *d, unsigned int size)
{
    void *p;

    ASSERT(size <= KHIDE_CHUNK_SIZE);

    this_cpu(heap_user) = d;
    p = xmem_pool_alloc(size, reserve_of(d)->heap);

    return p ? memset(p, 0, size) : NULL;
}

void khide_free(struct domain *d, void *p)
{
    this_cpu(heap_user) = d;
    xmem_pool_free(p, reserve_of(d)->heap);
}

int khide_init_reserve(struct khide_reserve *reserve, uint64_t allowance)
{
    INIT_PAGE_LIST_HEAD(&reserve->pages);
    INIT_PAGE_LIST_HEAD(&reserve->superpages);
    reserve->missing = PFN_DOWN(allowance);
    reserve->heap = xmem_pool_create("khide", grow_heap, shrink_heap, 0,
                                     PAGE_SIZE);

    return reserve->heap ? 0 : -ENOMEM;
}

static bool add_block(struct domain *d, unsigned int order,
                      struct page_list_head *list)
{
    struct khide_reserve *reserve = reserve_of(d);
    unsigned int i, nr = 1U << order;
    void *block;

    if ( reserve->missing < nr )
        return false;

    block = alloc_xenheap_pages(order, MEMF_node(domain_to_node(d)));
    if ( !block )
        return false;

    for ( i = 0; i < nr; i++ )
        clear_page(block + i * PAGE_SIZE);

    page_list_add_tail(virt_to_page(block), list);
    reserve->missing -= nr;

    return true;
}

int khide_fill_reserve(struct domain *d)
{
    struct khide_reserve *reserve = reserve_of(d);

    while ( reserve->missing )
    {
        if ( !add_block(d, PAGE_ORDER_2M, &reserve->superpages) &&
             !add_block(d, PAGE_ORDER_4K, &reserve->pages) )
            return -ENOMEM;

        if ( reserve->missing && hypercall_preempt_check() )
            return -ERESTART;
    }

    return 0;
}

static int free_blocks(struct page_list_head *list, unsigned int order)
{
    struct page_info *pg;

    while ( (pg = page_list_remove_head(list)) )
    {
        free_xenheap_pages(page_to_virt(pg), order);
        if ( hypercall_preempt_check() )
            return -ERESTART;
    }

    return 0;
}

int khide_drain_reserve(struct domain *d)
{
    struct khide_reserve *reserve = reserve_of(d);

    ASSERT(!khide_of(d)->status.memory);

    return free_blocks(&reserve->superpages, PAGE_ORDER_2M) ?:
           free_blocks(&reserve->pages, PAGE_ORDER_4K);
}

void khide_destroy_reserve(struct khide_reserve *reserve)
{
    xmem_pool_destroy(reserve->heap);
}
