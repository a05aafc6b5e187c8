/* SPDX-License-Identifier: GPL-2.0-only */
/* KHide: the hooks that the rest of Xen calls. */

#ifndef __ASM_X86_KHIDE_H__
#define __ASM_X86_KHIDE_H__

#include <xen/sched.h>
#include <asm/hvm/emulate.h>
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

/* Integrity is enabled while a domain is built, and enforced from its seal. */
static inline bool integrity_enabled(const struct domain *d)
{
    return khide_enabled(d) && d->arch.hvm.integrity != XEN_KHIDE_STATE_off;
}

static inline bool integrity_enforced(const struct domain *d)
{
    return khide_enabled(d) && d->arch.hvm.integrity == XEN_KHIDE_STATE_sealed;
}

/* Those of these bits that a guest has set at its seal stay set. */
#define INTEGRITY_CR4_BITS (X86_CR4_SMEP | X86_CR4_SMAP | X86_CR4_UMIP)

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

/* Handles an EPT violation, or returns false if it is none of KHide's. */
bool khide_handle_fault(paddr_t gpa, struct npfec npfec);

/*
 * Like hvm_emulate_one_insn(), but logs nothing: neither the bytes of a hidden
 * instruction, nor anything that a process could repeat at will.
 */
bool khide_emulate(hvm_emulate_validate_t *validate);

/*
 * Reads for the current vCPU what its CPU would, where the host p2m has only a
 * shadow: hidden code for a @fetch, and constants.  Otherwise returns false.
 */
bool khide_read(const struct domain *d, paddr_t gpa, void *buf,
                unsigned int size, bool fetch);

/* For the emulator: these raise #GP and return true if the page is KHide's. */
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

/* Call these only for a domain that is integrity_enabled(). */
void integrity_update_mbec(struct vcpu *v);
bool integrity_forbids_fetch(const struct vcpu *v, gfn_t gfn, bool user);

/*
 * Call these only for the current vCPU, and if integrity_enforced().  If they
 * return false they have counted and logged that, and the caller raises #GP.
 * The first two may set bits in *@value.
 */
bool integrity_allows_cr0(struct vcpu *v, unsigned long *value);
bool integrity_allows_cr4(struct vcpu *v, unsigned long *value);
bool integrity_allows_idt(struct vcpu *v, const struct segment_register *idtr);
bool integrity_allows_msr(struct vcpu *v, unsigned int msr, uint64_t value);

#endif /* __ASM_X86_KHIDE_H__ */
