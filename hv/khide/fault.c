/* SPDX-License-Identifier: GPL-2.0-only */
/* What happens when the guest touches hidden code, or breaks a rule. */

#include <asm/hvm/emulate.h>
#include <asm/hvm/hvm.h>
#include <asm/hvm/support.h>
#include <asm/paging.h>

#include "private.h"

static void count(uint64_t *counter)
{
    (void)arch_fetch_and_add(counter, 1);
}

/* Prints at most one access a second for each domain.  All are counted. */
static void report(unsigned int kind, const char *what)
{
    struct khide_domain *khide = khide_of(current->domain);
    s_time_t now = NOW(), next = read_atomic(&khide->next_report);

    khide_note(current->domain, kind, guest_cpu_user_regs()->rip);

    if ( now >= next &&
         cmpxchg(&khide->next_report, next, now + SECONDS(1)) == next )
        gprintk(XENLOG_WARNING, "KHide: blocked %s, from %016lx\n", what,
                guest_cpu_user_regs()->rip);
}

void khide_block(uint64_t *counter, unsigned int kind, const char *what)
{
    count(counter);
    report(kind, what);
}

static void block_write(const struct khide_extent *extent)
{
    struct khide_domain *khide = khide_of(current->domain);

    if ( khide_is_constant(extent) )
        khide_block(&khide->integrity.refused_writes,
                    XEN_KHIDE_EVENT_integrity, "a write to a constant");
    else
        khide_block(&khide->status.refused_writes, XEN_KHIDE_EVENT_write,
                    "a write to hidden code");
}

bool khide_emulate(hvm_emulate_validate_t *validate)
{
    struct hvm_emulate_ctxt ctxt;

    hvm_emulate_init_once(&ctxt, validate, guest_cpu_user_regs());

    switch ( hvm_emulate_one(&ctxt, VIO_no_completion) )
    {
    case X86EMUL_OKAY:
    case X86EMUL_RETRY:
        break;

    case X86EMUL_EXCEPTION:
        hvm_inject_event(&ctxt.ctxt.event);
        break;

    default:
        return false;
    }

    hvm_emulate_writeback(&ctxt);

    return true;
}

/*
 * The emulator takes its data from the host p2m, so the instruction gets the
 * shadow.  Returns false if it cannot be emulated.
 */
static bool handle_read(const struct khide_extent *extent, paddr_t gpa)
{
    /* The kernel's check of its seal starts in declared data. */
    if ( !khide_is_data(extent->data, extent->desc.nr_data,
                        khide_offset(extent, gpa)) )
        report(XEN_KHIDE_EVENT_read, "a read of hidden code");

    if ( !khide_emulate(NULL) )
        return false;

    count(&khide_of(current->domain)->status.emulated_reads);

    return true;
}

bool khide_handle_fault(paddr_t gpa, struct npfec npfec)
{
    struct vcpu *curr = current;
    struct khide_domain *khide = khide_of(curr->domain);
    const struct khide_extent *extent =
        khide_find_extent(curr->domain, PFN_DOWN(gpa));

    if ( npfec.insn_fetch && integrity_enabled(curr->domain) &&
         integrity_forbids_fetch(curr, gaddr_to_gfn(gpa),
                                 hvm_get_cpl(curr) == 3) )
    {
        khide_block(&khide->integrity.refused_fetches,
                    XEN_KHIDE_EVENT_integrity,
                    "running a page in the wrong mode");

        /* A vCPU that has been started at such a page has no handlers. */
        if ( !hvm_paging_enabled(curr) )
        {
            hvm_vcpu_down(curr);
            return true;
        }
    }
    else if ( !extent )
        return false;
    else if ( khide_is_constant(extent) )
    {
        /* The vDSO may lie in a superpage that Xen no longer lets execute. */
        if ( !npfec.write_access && khide_emulate(NULL) )
            return true;
        block_write(extent);
    }
    /* In a page walk or event delivery there is no instruction to emulate. */
    else if ( npfec.kind != npfec_kind_with_gla || hvm_event_pending(curr) )
        khide_block(&khide->status.refused_other, XEN_KHIDE_EVENT_other,
                    "an implicit access to hidden code");
    else if ( npfec.write_access )
        block_write(extent);
    else if ( handle_read(extent, gpa) )
        return true;
    else
        khide_block(&khide->status.refused_other, XEN_KHIDE_EVENT_other,
                    "an unemulated read of hidden code");

    /*
     * The guest's own page tables allow the access, so the guest would take a
     * #PF for spurious and retry for ever.
     */
    hvm_inject_hw_exception(TRAP_gp_fault, 0);

    return true;
}

bool khide_faults_write(gfn_t gfn, struct x86_emulate_ctxt *ctxt)
{
    const struct khide_extent *extent =
        khide_find_extent(current->domain, gfn_x(gfn));

    if ( !extent )
        return false;

    block_write(extent);
    x86_emul_hw_exception(TRAP_gp_fault, 0, ctxt);

    return true;
}

/* If @addr is not mapped, the caller's own page walk raises the #PF. */
bool khide_faults_linear_write(unsigned long addr, uint32_t pfec,
                               struct x86_emulate_ctxt *ctxt)
{
    gfn_t gfn = _gfn(paging_gva_to_gfn(current, addr, &pfec));

    return !gfn_eq(gfn, INVALID_GFN) && khide_faults_write(gfn, ctxt);
}

bool khide_in_string(paddr_t gpa, unsigned int bytes_per_rep,
                     unsigned long reps, const struct x86_emulate_ctxt *ctxt)
{
    paddr_t span = (reps - 1) * bytes_per_rep;
    paddr_t first = ctxt->regs->eflags & X86_EFLAGS_DF ? gpa - min(gpa, span)
                                                       : gpa;
    const struct khide_extent *extent =
        khide_next_extent(current->domain, PFN_DOWN(first));

    return extent &&
           extent->desc.gfn <= PFN_DOWN(first + span + bytes_per_rep - 1);
}

bool khide_read(const struct domain *d, paddr_t gpa, void *buf,
                unsigned int size, bool fetch)
{
    const struct khide_extent *extent = khide_find_extent(d, PFN_DOWN(gpa));
    const struct khide_page *page;

    ASSERT(d == current->domain && PAGE_OFFSET(gpa) + size <= PAGE_SIZE);

    if ( !extent || !(fetch || khide_is_constant(extent)) )
        return false;

    page = khide_page(extent, PFN_DOWN(khide_offset(extent, gpa)));
    memcpy(buf, page_to_virt(page->code) + PAGE_OFFSET(gpa), size);

    return true;
}
