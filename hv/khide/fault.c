/* SPDX-License-Identifier: GPL-2.0-only */
/* What happens when the guest touches hidden code. */

#include <asm/hvm/emulate.h>
#include <asm/hvm/hvm.h>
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
        gprintk(XENLOG_WARNING, "KHide: blocked %s hidden code, from %016lx\n",
                what, guest_cpu_user_regs()->rip);
}

/*
 * A refused access raises #GP and not #PF.  The guest's own page tables allow
 * the access, so the guest would take a #PF for spurious and retry for ever.
 */
static void refuse(unsigned int kind, const char *what)
{
    struct xen_khide_status *status = &khide_of(current->domain)->status;

    count(kind == XEN_KHIDE_EVENT_write ? &status->refused_writes
                                        : &status->refused_other);
    report(kind, what);
    hvm_inject_hw_exception(TRAP_gp_fault, 0);
}

/*
 * Emulates an instruction that reads hidden code.  The emulator takes its data
 * from the host p2m, so the instruction gets the shadow.  This function avoids
 * hvm_emulate_one_insn(), which may log the bytes of a hidden instruction.
 */
static bool emulate_read(void)
{
    struct hvm_emulate_ctxt ctxt;

    hvm_emulate_init_once(&ctxt, NULL, guest_cpu_user_regs());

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

bool khide_handle_fault(paddr_t gpa, struct npfec npfec)
{
    struct vcpu *curr = current;
    struct xen_khide_status *status = &khide_of(curr->domain)->status;
    const struct khide_extent *extent =
        khide_find_extent(curr->domain, PFN_DOWN(gpa));

    if ( !extent )
        return false;

    /* In a page walk or event delivery there is no instruction to emulate. */
    if ( npfec.kind != npfec_kind_with_gla || hvm_event_pending(curr) )
        refuse(XEN_KHIDE_EVENT_other, "an implicit access to");
    else if ( npfec.write_access )
        refuse(XEN_KHIDE_EVENT_write, "a write to");
    else
    {
        /* The kernel's check of its seal starts in declared data. */
        if ( !khide_is_data(extent->data, extent->desc.nr_data,
                            khide_offset(extent, gpa)) )
            report(XEN_KHIDE_EVENT_read, "a read of");

        if ( emulate_read() )
            count(&status->emulated_reads);
        else
            refuse(XEN_KHIDE_EVENT_other, "an unemulated read of");
    }

    return true;
}

bool khide_faults_write(gfn_t gfn, struct x86_emulate_ctxt *ctxt)
{
    const struct domain *currd = current->domain;

    if ( !khide_find_extent(currd, gfn_x(gfn)) )
        return false;

    count(&khide_of(currd)->status.refused_writes);
    report(XEN_KHIDE_EVENT_write, "a write to");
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

bool khide_fetch(const struct domain *d, paddr_t gpa, void *buf,
                 unsigned int size)
{
    const struct khide_extent *extent = khide_find_extent(d, PFN_DOWN(gpa));
    const struct khide_page *page;

    ASSERT(d == current->domain && PAGE_OFFSET(gpa) + size <= PAGE_SIZE);

    if ( !extent )
        return false;

    page = khide_page(extent, PFN_DOWN(khide_offset(extent, gpa)));
    memcpy(buf, page_to_virt(page->code) + PAGE_OFFSET(gpa), size);

    return true;
}
