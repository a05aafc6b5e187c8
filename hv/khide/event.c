/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Tells dom0 what KHide has blocked.  Each domain has one log, which is in the
 * queue at most once however much happens, so no guest can crowd another out.
 * A queued log outlives its domain, as an attack tends to end in a crash.
 */

#include <xen/event.h>

#include "private.h"

/* These limit the logs of destroyed domains, for when dom0 takes none. */
#define MAX_ORPHANS           4096
#define MAX_ORPHANS_PER_GUEST 4

struct khide_log {
    struct list_head node;          /* empty unless the log is queued */
    bool orphan;
    domid_t domid;
    xen_domain_handle_t handle;
    s_time_t since;
    struct {
        /* Only this field changes without the lock. */
        uint64_t count;
        uint64_t rip;
        bool queued;
    } kinds[XEN_KHIDE_NR_EVENT_KINDS];
};

static DEFINE_SPINLOCK(queue_lock);
static LIST_HEAD(queue);
static unsigned int nr_orphans;

struct khide_log *khide_new_log(void)
{
    struct khide_log *log = xzalloc(struct khide_log);

    if ( log )
        INIT_LIST_HEAD(&log->node);

    return log;
}

/*
 * A guest that repeats an access gets to the lock, and to dom0's event channel,
 * only once for each time that dom0 has taken its log.
 */
void khide_note(const struct domain *d, unsigned int kind, uint64_t rip)
{
    struct khide_log *log = khide_of(d)->log;

    (void)arch_fetch_and_add(&log->kinds[kind].count, 1);
    if ( ACCESS_ONCE(log->kinds[kind].queued) )
        return;

    spin_lock(&queue_lock);

    if ( list_empty(&log->node) )
    {
        log->domid = d->domain_id;
        memcpy(log->handle, d->handle, sizeof(log->handle));
        log->since = NOW();
        list_add_tail(&log->node, &queue);
    }

    if ( !log->kinds[kind].queued )
    {
        log->kinds[kind].rip = rip;
        ACCESS_ONCE(log->kinds[kind].queued) = true;
    }

    spin_unlock(&queue_lock);

    send_global_virq(VIRQ_KHIDE);
}

/* The caller holds the lock. */
static void empty_log(struct khide_log *log, struct xen_khide_event *out)
{
    unsigned int i;

    out->domid = log->domid;
    memcpy(out->handle, log->handle, sizeof(out->handle));
    out->age_ns = NOW() - log->since;

    for ( i = 0; i < ARRAY_SIZE(log->kinds); i++ )
        if ( log->kinds[i].queued )
        {
            /* An access that misses the exchange will queue the log again. */
            ACCESS_ONCE(log->kinds[i].queued) = false;
            out->kinds[i].count = xchg(&log->kinds[i].count, 0);
            out->kinds[i].rip = log->kinds[i].rip;
        }
}

int khide_take_event(struct xen_khide_event *out)
{
    struct khide_log *log, *unowned = NULL;

    BUILD_BUG_ON(VIRQ_KHIDE != VIRQ_ARCH_7);

    memset(out, 0, sizeof(*out));

    spin_lock(&queue_lock);

    log = list_first_entry_or_null(&queue, struct khide_log, node);
    if ( log )
    {
        list_del_init(&log->node);
        empty_log(log, out);
        if ( log->orphan )
        {
            nr_orphans--;
            unowned = log;
        }
    }

    spin_unlock(&queue_lock);

    xfree(unowned);

    return log ? 0 : -ENODATA;
}

/*
 * A guest keeps its handle over a reboot.  If it has left enough logs already,
 * this adds @log's counts to the last of them.  The caller holds the lock.
 */
static bool fold_into_orphan(const struct khide_log *log)
{
    struct khide_log *other, *last = NULL;
    unsigned int i, nr = 0;

    list_for_each_entry ( other, &queue, node )
        if ( other->orphan &&
             !memcmp(other->handle, log->handle, sizeof(log->handle)) )
        {
            last = other;
            nr++;
        }

    if ( !last || (nr < MAX_ORPHANS_PER_GUEST && nr_orphans < MAX_ORPHANS) )
        return false;

    for ( i = 0; i < ARRAY_SIZE(log->kinds); i++ )
        if ( log->kinds[i].queued )
        {
            /* This log's address belongs to another layout. */
            if ( !last->kinds[i].queued )
                last->kinds[i].rip = 0;
            last->kinds[i].queued = true;
            last->kinds[i].count += log->kinds[i].count;
        }

    return true;
}

void khide_abandon_log(struct khide_log *log)
{
    bool unfolded, kept;

    spin_lock(&queue_lock);

    unfolded = !list_empty(&log->node) && !fold_into_orphan(log);
    kept = unfolded && nr_orphans < MAX_ORPHANS;
    if ( kept )
    {
        log->orphan = true;
        nr_orphans++;
    }
    else
        list_del(&log->node);

    spin_unlock(&queue_lock);

    if ( kept )
        return;

    if ( unfolded )
        printk(XENLOG_G_WARNING
               "d%u: KHide: its events are lost, as dom0 takes none\n",
               log->domid);
    xfree(log);
}
