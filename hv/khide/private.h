/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * KHide keeps a guest's code in frames that belong to no domain.  Only the
 * altp2m view that the guest runs in maps them, execute-only.  The host p2m,
 * through which Xen, other domains and devices reach guest memory, keeps the
 * guest's own frame.  That frame is overwritten with NOPs, and is called the
 * shadow.
 *
 * Integrity keeps constants in the same way, except that the view maps them
 * readable, and that their shadow stays a copy.  So whatever writes through
 * the host p2m, such as a grant, does not change what the guest reads.
 *
 * Locking: a hypercall that changes or exports hidden code holds
 * khide_domain.lock and has every other vCPU of the guest paused, so the
 * handlers of the guest's faults and fetches need no lock at all.  Only a long
 * write of generated code, which changes no bookkeeping, does not pause them.
 * Changes to the tree of extents and to the view also take the host p2m lock.
 */

#ifndef __KHIDE_PRIVATE_H__
#define __KHIDE_PRIVATE_H__

#include <xen/rbtree.h>
#include <xen/timer.h>
#include <asm/khide.h>

#include "policy.h"

struct khide_page {
    struct page_info *code;
    /*
     * The guest's own frame.  KHide holds a reference to it, which keeps
     * populate-on-demand (PoD) from reclaiming it.
     */
    struct page_info *shadow;
};

#define KHIDE_NR_CHUNKS(nr, type) \
    DIV_ROUND_UP(nr, KHIDE_CHUNK_SIZE / sizeof(type))

struct khide_extent {
    struct rb_node node;
    struct xen_khide_extent desc;
    struct xen_khide_data *data;
    unsigned int data_bytes;
    /* The pages and the sites are lists of chunks, as policy.h describes. */
    struct khide_page *pages[KHIDE_NR_CHUNKS(XEN_KHIDE_MAX_EXTENT_PAGES,
                                             struct khide_page)];
    struct xen_khide_site *sites[];
};

struct khide_reserve {
    /* The free memory.  A superpage is listed by its first page. */
    struct page_list_head pages, superpages;
    struct xmem_pool *heap;
    unsigned int missing;           /* pages yet to be taken from the host */
};

struct khide_domain {
    spinlock_t lock;
    struct p2m_domain *view;        /* NULL once the domain is dying */
    struct rb_root extents;
    struct khide_reserve reserve;
    struct xen_khide_status status;
    bool has_permanent_code;
    bool broken;                    /* a memory error hit a hidden page */

    /* Integrity's counters, its pins, and how far its seal has got. */
    struct xen_khide_integrity integrity;
    struct segment_register idtr;
    unsigned long cr4_pins, efer_pins;
    unsigned long restricted_gfns;

    struct timer deadline;
    unsigned int seconds_unsealed;

    s_time_t next_report;
    struct khide_log *log;
};

static inline struct khide_domain *khide_of(const struct domain *d)
{
    return d->arch.hvm.khide;
}

static inline uint32_t khide_offset(const struct khide_extent *extent,
                                    paddr_t gpa)
{
    return gpa - pfn_to_paddr(extent->desc.gfn);
}

static inline struct khide_page *khide_page(const struct khide_extent *extent,
                                            unsigned int index)
{
    return khide_item(extent->pages, index);
}

static inline bool khide_is_constant(const struct khide_extent *extent)
{
    return extent->desc.flags & XEN_KHIDE_constant;
}

/* domain.c */
unsigned int khide_host_support(void);
int khide_enable(struct domain *d, uint64_t allowance);
int khide_seal(struct domain *d);

/* event.c */
struct khide_log *khide_new_log(void);
void khide_abandon_log(struct khide_log *log);
void khide_note(const struct domain *d, unsigned int kind, uint64_t rip);
int khide_take_event(struct xen_khide_event *out);

/* extent.c */
int khide_hide(struct domain *d, const struct xen_khide_hide *hide);
int khide_release(struct domain *d, uint64_t gfn);
int khide_export(const struct domain *d, struct xen_khide_export *out);
void khide_discard(struct domain *d, struct khide_extent *extent);

/* fault.c */
void khide_block(uint64_t *counter, unsigned int kind, const char *what);

/* integrity.c */
unsigned int integrity_host_support(void);
int integrity_enable(struct domain *d);
int integrity_seal(struct domain *d);

/* patch.c */
int khide_patch(struct domain *d, struct xen_khide_patches *patches);
int khide_write(struct domain *d, const struct xen_khide_write *write);

/* pins.c */
int integrity_pin_registers(struct domain *d);

/* reserve.c */
int khide_init_reserve(struct khide_reserve *reserve, uint64_t allowance);
int khide_fill_reserve(struct domain *d);
int khide_drain_reserve(struct domain *d);
void khide_destroy_reserve(struct khide_reserve *reserve);
struct page_info *khide_take_page(struct domain *d);
struct page_info *khide_take_superpage(struct domain *d);
void khide_return_page(struct domain *d, struct page_info *pg);
void *khide_zalloc(struct domain *d, unsigned int size);
void khide_free(struct domain *d, void *p);

/* view.c */
struct khide_extent *khide_next_extent(const struct domain *d, uint64_t gfn);
struct khide_extent *khide_find_extent(const struct domain *d, uint64_t gfn);
int khide_map(struct domain *d, struct khide_extent *extent,
              unsigned int order);
void khide_unmap(struct domain *d, struct khide_extent *extent);
void khide_detach_view(struct domain *d);

#endif /* __KHIDE_PRIVATE_H__ */
