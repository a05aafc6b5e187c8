/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Integrity's pins: the control bits and registers that guard entry into the
 * kernel keep their values from the seal on.
 *
 * A vCPU that comes online later sets them in steps.  It counts as starting
 * until it has loaded the pinned IDT, and meanwhile Xen keeps the pinned bits
 * set without objecting.  All this follows from the vCPUs' registers, so a
 * saved guest needs to carry nothing more.
 */

#include <asm/hvm/support.h>
#include <asm/hvm/vmx/vmx.h>

#include "private.h"

static bool is_pinned_idt(const struct domain *d,
                          const struct segment_register *idtr)
{
    return idtr->base == khide_of(d)->idtr.base &&
           idtr->limit == khide_of(d)->idtr.limit;
}

static bool is_starting(struct vcpu *v)
{
    struct segment_register idtr;

    hvm_get_segment_register(v, x86_seg_idtr, &idtr);

    return !is_pinned_idt(v->domain, &idtr);
}

static bool refuse(const char *what)
{
    khide_block(&khide_of(current->domain)->integrity.refused_registers,
                XEN_KHIDE_EVENT_integrity, what);

    return false;
}

static void intercept(struct vcpu *v)
{
    vmx_set_msr_intercept(v, MSR_IA32_SYSENTER_CS, VMX_MSR_W);
    vmx_set_msr_intercept(v, MSR_IA32_SYSENTER_ESP, VMX_MSR_W);
    vmx_set_msr_intercept(v, MSR_IA32_SYSENTER_EIP, VMX_MSR_W);
    alternative_vcall(hvm_funcs.set_descriptor_access_exiting, v, true);

    if ( hvm_paging_enabled(v) )
    {
        v->arch.hvm.guest_cr[0] |= X86_CR0_WP;
        v->arch.hvm.guest_cr[4] |= khide_of(v->domain)->cr4_pins;
        hvm_update_guest_cr(v, 0);
    }
}

/* The values are those of vCPU 0, which Linux never takes offline. */
int integrity_pin_registers(struct domain *d)
{
    struct khide_domain *khide = khide_of(d);
    struct vcpu *v = d->vcpu[0];

    if ( !hvm_long_mode_active(v) || !hvm_smep_enabled(v) )
        return -EINVAL;

    khide->cr4_pins = v->arch.hvm.guest_cr[4] & INTEGRITY_CR4_BITS;
    khide->efer_pins = v->arch.hvm.guest_efer & EFER_NXE;
    hvm_get_segment_register(v, x86_seg_idtr, &khide->idtr);

    for_each_vcpu ( d, v )
        intercept(v);

    return 0;
}

bool integrity_allows_cr0(struct vcpu *v, unsigned long *value)
{
    if ( !is_starting(v) )
        return (*value & X86_CR0_WP && *value & X86_CR0_PG) ||
               refuse("clearing CR0.WP or CR0.PG");

    /* It may turn paging on without ever having written to CR4 or EFER. */
    *value |= X86_CR0_WP;
    v->arch.hvm.guest_cr[4] |= khide_of(v->domain)->cr4_pins;
    v->arch.hvm.guest_efer |= khide_of(v->domain)->efer_pins;
    hvm_update_guest_efer(v);

    return true;
}

bool integrity_allows_cr4(struct vcpu *v, unsigned long *value)
{
    unsigned long pins = khide_of(v->domain)->cr4_pins;

    if ( (pins & ~*value) && !is_starting(v) )
        return refuse("clearing a pinned bit of CR4");

    *value |= pins;

    return true;
}

bool integrity_allows_idt(struct vcpu *v, const struct segment_register *idtr)
{
    return is_pinned_idt(v->domain, idtr) || is_starting(v) ||
           refuse("moving the IDT");
}

bool integrity_allows_msr(struct vcpu *v, unsigned int msr, uint64_t value)
{
    uint64_t old, flag_mask;

    switch ( msr )
    {
    case MSR_EFER:
        return !(v->arch.hvm.guest_efer & ~value & EFER_NXE) ||
               refuse("clearing EFER.NXE");

    case MSR_STAR:
    case MSR_LSTAR:
    case MSR_CSTAR:
    case MSR_SYSCALL_MASK:
    case MSR_IA32_SYSENTER_CS:
    case MSR_IA32_SYSENTER_ESP:
    case MSR_IA32_SYSENTER_EIP:
        /*
         * These differ between vCPUs, and outlast an INIT.  A vCPU that has
         * never run sets each of them once, and SYSCALL's mask last.
         */
        if ( hvm_msr_read_intercept(msr, &old) != X86EMUL_OKAY ||
             hvm_msr_read_intercept(MSR_SYSCALL_MASK,
                                    &flag_mask) != X86EMUL_OKAY )
            return false;

        return value == old || (!old && !flag_mask) ||
               refuse("changing a system-call MSR");
    }

    return true;
}
