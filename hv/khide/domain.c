/* SPDX-License-Identifier: GPL-2.0-only */
/* A protected domain's life: enabled, sealed in time, and torn down. */

#include <xen/event.h>
#include <xen/param.h>
#include <asm/altp2m.h>
#include <asm/hvm/nestedhvm.h>
#include <asm/hvm/vmx/vmx.h>
#include <public/sched.h>

#include "private.h"

/* Seconds that a guest may run before it has sealed its code. */
static unsigned int __read_mostly opt_khide_deadline = 300;
integer_runtime_param("khide-deadline", opt_khide_deadline);

unsigned int khide_host_support(void)
{
    if ( !hvm_enabled || !cpu_has_vmx )
        return XEN_KHIDE_HOST_no_vmx;

    if ( !hvm_hap_supported() )
        return XEN_KHIDE_HOST_no_hap;

    if ( !cpu_has_vmx_ept_exec_only_supported )
        return XEN_KHIDE_HOST_no_exec_only;

    return hvm_altp2m_supported() ? XEN_KHIDE_HOST_ready
                                  : XEN_KHIDE_HOST_no_altp2m;
}

int khide_refuse(const struct domain *d, const char *feature)
{
    printk(XENLOG_G_WARNING "%pd: KHide rules out %s\n", d, feature);

    return -EOPNOTSUPP;
}

/*
 * Powers off a guest that has not sealed in time.  The timer fires every
 * second, not once at the deadline, so that time spent paused does not count.
 */
static void cf_check deadline_tick(void *data)
{
    struct domain *d = data;
    struct khide_domain *khide = khide_of(d);

    if ( ACCESS_ONCE(khide->status.state) == XEN_KHIDE_STATE_sealed )
        return;

    if ( !d->controller_pause_count && !d->is_shutting_down &&
         ++khide->seconds_unsealed > opt_khide_deadline )
    {
        printk(XENLOG_G_ERR
               "%pd: KHide: stopped, its kernel did not seal its code within %u s; "
               "boot a kernel with KHide, or raise khide-deadline\n",
               d, opt_khide_deadline);
        khide_note(d, XEN_KHIDE_EVENT_unsealed, 0);
        /* Do not crash it: on_crash = "restart" would boot it in a loop. */
        domain_shutdown(d, SHUTDOWN_poweroff);
    }

    set_timer(&khide->deadline, NOW() + SECONDS(1));
}

static int check_domain(const struct domain *d)
{
    if ( khide_host_support() != XEN_KHIDE_HOST_ready )
        return -ENODEV;

    if ( !is_hvm_domain(d) || !hap_enabled(d) )
        return khide_refuse(d, "PV and shadow paging");

    if ( nestedhvm_enabled(d) )
        return khide_refuse(d, "nested HVM");

    if ( d->arch.hvm.params[HVM_PARAM_ALTP2M] )
        return khide_refuse(d, "other uses of altp2m");

    if ( d->vm_event_monitor )
        return khide_refuse(d, "vm_event");

    /* The view starts empty, and so must the p2m that it mirrors. */
    if ( d->is_dying || d->creation_finished || altp2m_active(d) ||
         !d->vcpu[d->max_vcpus - 1] || p2m_get_hostp2m(d)->max_mapped_pfn )
        return -EBUSY;

    return 0;
}

static void free_khide(struct khide_domain *khide)
{
    khide_destroy_reserve(&khide->reserve);
    khide_abandon_log(khide->log);
    xfree(khide);
}

static int set_up(struct domain *d, uint64_t allowance)
{
    struct p2m_domain *host = p2m_get_hostp2m(d);
    struct khide_domain *khide;
    struct vcpu *v;
    int rc = check_domain(d);

    if ( rc )
        return rc;

    khide = xzalloc(struct khide_domain);
    if ( !khide || !(khide->log = khide_new_log()) )
    {
        xfree(khide);
        return -ENOMEM;
    }

    rc = khide_init_reserve(&khide->reserve, allowance) ?:
         p2m_init_altp2m_by_id(d, 0);
    if ( rc )
    {
        free_khide(khide);
        return rc;
    }

    spin_lock_init(&khide->lock);
    khide->view = d->arch.altp2m_p2m[0];
    khide->extents = RB_ROOT;
    khide->status.state = XEN_KHIDE_STATE_waiting;
    khide->status.allowance = allowance;
    init_timer(&khide->deadline, deadline_tick, d, smp_processor_id());

    smp_wmb();
    d->arch.hvm.khide = khide;
    d->arch.altp2m_active = true;
    for_each_vcpu ( d, v )
        altp2m_vcpu_initialise(v);

    /*
     * No vCPU runs on the host p2m any more, so drop its pending flushes.  If
     * one were pending beside the view's, the next VM entry would flush the
     * EPT translations of every guest on that CPU.
     */
    cpumask_clear(host->ept.invalidate);

    spin_lock(&host->ioreq.lock);
    khide_mirror_ioreq(d);
    spin_unlock(&host->ioreq.lock);

    set_timer(&khide->deadline, NOW() + SECONDS(1));

    return 0;
}

/*
 * Does this call continue an earlier enable with the same allowance, which was
 * preempted or ran out of memory before it had filled the reserve?
 */
static bool is_unfinished(const struct domain *d, uint64_t allowance)
{
    return khide_enabled(d) && !d->is_dying && khide_of(d)->reserve.missing &&
           khide_of(d)->status.allowance == allowance;
}

int khide_enable(struct domain *d, uint64_t allowance)
{
    int rc;

    if ( allowance > XEN_KHIDE_MAX_ALLOWANCE )
        return -E2BIG;

    /*
     * The domctl lock keeps the toolstack from enabling KHide a second time,
     * or from unpausing or destroying the domain, while this call runs.
     */
    if ( !domctl_lock_acquire() )
        return -ERESTART;

    rc = is_unfinished(d, allowance) ? 0 : set_up(d, allowance);
    if ( !rc )
    {
        rc = -ERESTART;
        if ( spin_trylock(&khide_of(d)->lock) )
        {
            rc = khide_fill_reserve(d);
            spin_unlock(&khide_of(d)->lock);
        }
    }

    domctl_lock_release();

    return rc;
}

int khide_seal(struct domain *d)
{
    struct khide_domain *khide = khide_of(d);
    int rc;

    if ( !khide->has_permanent_code )
        return -ENOENT;

    rc = integrity_enabled(d) ? integrity_seal(d) : 0;
    if ( !rc )
        khide->status.state = XEN_KHIDE_STATE_sealed;

    return rc;
}

int khide_relinquish(struct domain *d)
{
    struct khide_domain *khide = khide_of(d);
    struct khide_extent *extent;
    int rc = 0;

    if ( !spin_trylock(&khide->lock) )
        return -ERESTART;

    kill_timer(&khide->deadline);
    khide_detach_view(d);

    while ( !rc && (extent = khide_next_extent(d, 0)) )
    {
        khide_discard(d, extent);
        if ( hypercall_preempt_check() )
            rc = -ERESTART;
    }

    rc = rc ?: khide_drain_reserve(d);

    spin_unlock(&khide->lock);

    return rc;
}

void khide_destroy(struct domain *d)
{
    struct khide_domain *khide = khide_of(d);

    d->arch.hvm.khide = NULL;
    free_khide(khide);
}
