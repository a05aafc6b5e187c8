/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Integrity: from the seal on, only hidden code runs in kernel mode.
 *
 * Mode-based execute control gives each entry of the view one execute bit for
 * supervisor pages and one for user pages.  Hidden code has only the first.
 * All other memory has both until the seal, and then only the second.  The
 * guest's page tables say which kind a page is, so pins.c keeps SMEP on.
 * Without paging every page counts as a user page, so the control is then off,
 * and the first bit alone decides.
 */

#include <xen/domain_page.h>
#include <xen/event.h>
#include <asm/hvm/vmx/vmx.h>

#include "private.h"
#include "../mm-locks.h"

/* The seal goes through the view in steps of one entry of this level. */
#define STEP_LEVEL 2
#define STEP_GFNS  (1UL << (STEP_LEVEL * EPT_TABLE_ORDER))

unsigned int integrity_host_support(void)
{
    unsigned int support = khide_host_support();

    if ( support != XEN_KHIDE_HOST_ready )
        return support;

    /* Without unrestricted guests, Xen would emulate a starting vCPU. */
    return cpu_has_vmx_mbec && cpu_has_vmx_dt_exiting &&
           cpu_has_vmx_unrestricted_guest ? XEN_KHIDE_HOST_ready
                                          : XEN_KHIDE_HOST_no_mbec;
}

int integrity_enable(struct domain *d)
{
    if ( integrity_host_support() != XEN_KHIDE_HOST_ready )
        return -ENODEV;

    /* Entries that the view has already would lack the bit for user pages. */
    if ( integrity_enabled(d) || d->creation_finished ||
         p2m_get_hostp2m(d)->max_mapped_pfn )
        return -EBUSY;

    d->arch.hvm.integrity = XEN_KHIDE_STATE_waiting;

    return 0;
}

/* The caller has entered the VMCS. */
void integrity_update_mbec(struct vcpu *v)
{
    if ( hvm_paging_enabled(v) )
        v->arch.hvm.vmx.secondary_exec_control |= SECONDARY_EXEC_MBEC;
    else
        v->arch.hvm.vmx.secondary_exec_control &= ~SECONDARY_EXEC_MBEC;

    vmx_update_secondary_exec_control(v);
}

/* Takes the right to execute in kernel mode from all but hidden code. */
static void restrict_entry(ept_entry_t *entry, unsigned int level)
{
    ept_entry_t e = *entry, *table;
    unsigned int i;

    if ( !e.x || e.access == p2m_access_x )
        return;

    if ( !level || e.sp )
    {
        e.x = 0;
        write_atomic(&entry->epte, e.epte);
        return;
    }

    table = map_domain_page(_mfn(e.mfn));
    for ( i = 0; i < EPT_PAGETABLE_ENTRIES; i++ )
        restrict_entry(&table[i], level - 1);
    unmap_domain_page(table);
}

static void restrict_step(const struct p2m_domain *view, unsigned long gfn)
{
    unsigned long step = gfn / STEP_GFNS;
    ept_entry_t *table = map_domain_page(_mfn(view->ept.mfn));
    ept_entry_t top = table[step / EPT_PAGETABLE_ENTRIES];

    ASSERT(view->ept.wl == STEP_LEVEL + 1);
    unmap_domain_page(table);

    if ( !top.x )
        return;

    table = map_domain_page(_mfn(top.mfn));
    restrict_entry(&table[step % EPT_PAGETABLE_ENTRIES], STEP_LEVEL);
    unmap_domain_page(table);
}

/*
 * The rules hold from the first call on, so entries that are written between
 * two calls are restricted as well.
 */
int integrity_seal(struct domain *d)
{
    struct khide_domain *khide = khide_of(d);
    struct p2m_domain *host = p2m_get_hostp2m(d);
    int rc = 0;

    if ( !integrity_enforced(d) )
    {
        /* A kernel that knows only KHide has declared no constants. */
        if ( !khide->integrity.constant_pages )
            return -ENOENT;

        rc = integrity_pin_registers(d);
        if ( rc )
            return rc;
    }

    p2m_lock(host);

    d->arch.hvm.integrity = XEN_KHIDE_STATE_sealed;
    while ( !rc && khide->restricted_gfns <= khide->view->max_mapped_pfn )
    {
        restrict_step(khide->view, khide->restricted_gfns);
        khide->restricted_gfns += STEP_GFNS;
        if ( hypercall_preempt_check() )
            rc = -ERESTART;
    }
    ept_sync_domain(khide->view);

    p2m_unlock(host);

    return rc;
}

static bool is_code(const struct khide_extent *extent)
{
    return extent && !khide_is_constant(extent);
}

/*
 * The CPU goes by the kind of the page, and this by the CPL.  The two agree,
 * as SMEP and the U/S bit fault any other fetch in the guest's page tables.
 */
bool integrity_forbids_fetch(const struct vcpu *v, gfn_t gfn, bool user)
{
    const struct domain *d = v->domain;

    user &= hvm_paging_enabled(v);
    if ( is_code(khide_find_extent(d, gfn_x(gfn))) )
        return user;

    return !user && integrity_enforced(d);
}
