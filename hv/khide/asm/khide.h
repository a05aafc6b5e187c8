/* SPDX-License-Identifier: GPL-2.0-only */
/* KHide: the hooks that the rest of Xen calls. */

#ifndef __ASM_X86_KHIDE_H__
#define __ASM_X86_KHIDE_H__

#include <xen/sched.h>
#include <asm/p2m.h>
#include <asm/x86_emulate.h>
#include <public/hvm/khide.h>

/*
 * Without CONFIG_KHIDE this is constantly false, so the compiler drops the
 * calls that it guards, and the functions below need no stubs.
 */
static inline bool khide_enabled(const struct domain *d)
{
    return IS_ENABLED(CONFIG_KHIDE) && is_hvm_domain(d) &&
           unlikely(d->arch.hvm.khide);
}

long khide_op(XEN_GUEST_HANDLE_PARAM(void) arg);

/*
 * If @mfn holds hidden code or its shadow, crashes the guest that the code
 * belongs to and returns true.
 */
bool khide_handle_memory_error(mfn_t mfn);

/* Call the functions below only for a domain that is khide_enabled(). */

int khide_relinquish(struct domain *d);
void khide_destroy(struct domain *d);

/* Logs that KHide rules out @feature, and returns the error for it. */
int khide_refuse(const struct domain *d, const char *feature);

/*
 * These handle an EPT violation, and an instruction fetch by the emulator.
 * Both do nothing and return false if @gpa is not in hidden code.
 */
bool khide_handle_fault(paddr_t gpa, struct npfec npfec);
bool khide_fetch(const struct domain *d, paddr_t gpa, void *buf,
                 unsigned int size);

/* For the emulator: if the page is hidden, these raise #GP and return true. */
bool khide_faults_write(gfn_t gfn, struct x86_emulate_ctxt *ctxt);
bool khide_faults_linear_write(unsigned long addr, uint32_t pfec,
                               struct x86_emulate_ctxt *ctxt);

/* Would a string instruction that starts at @gpa reach a hidden page? */
bool khide_in_string(paddr_t gpa, unsigned int bytes_per_rep,
                     unsigned long reps, const struct x86_emulate_ctxt *ctxt);

/*
 * Is any frame of this range hidden?  If so, its p2m entry must not change.
 * The caller holds the host p2m lock.
 */
bool khide_pins(const struct domain *d, gfn_t gfn, unsigned int order);

/*
 * Would mapping @mfn at @gfn disturb hidden code?  It would if the range at
 * @gfn is hidden, or if the domain now has @mfn at a hidden address.
 */
bool khide_pins_either(const struct domain *d, gfn_t gfn, mfn_t mfn,
                       unsigned int order);

/* Repeats a change of the host p2m in the view, or crashes the domain. */
void khide_mirror(struct domain *d, gfn_t gfn, mfn_t mfn, unsigned int order,
                  p2m_type_t t, p2m_access_t a);

/*
 * Copies the host p2m's ioreq server to the view.  The caller holds the host
 * p2m's ioreq.lock.
 */
void khide_mirror_ioreq(const struct domain *d);

#endif /* __ASM_X86_KHIDE_H__ */
