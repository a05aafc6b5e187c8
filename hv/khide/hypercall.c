/* SPDX-License-Identifier: GPL-2.0-only */
/* HVMOP_khide: who may call what, and under which locks. */

#include <xen/guest_access.h>
#include <xsm/xsm.h>
#include <public/sysctl.h>

#include "private.h"

/*
 * Hidden code is guest memory.  To read or change it, another domain needs the
 * same XSM permissions as for the rest of that memory.  A toolstack that can
 * save or build the guest has them already.
 */
static int check_caller(struct domain *d, unsigned int cmd)
{
    struct domain *currd = current->domain;
    uint32_t access = XSM_MMU_UPDATE_READ;
    int rc;

    if ( d == currd )
        return cmd < XEN_KHIDE_host ? 0 : -EPERM;

    rc = xsm_hvm_param_altp2mhvm(XSM_PRIV, d);
    if ( rc || cmd == XEN_KHIDE_status || cmd == XEN_KHIDE_integrity )
        return rc;

    if ( cmd != XEN_KHIDE_export )
        access |= XSM_MMU_UPDATE_WRITE;

    return xsm_mmu_update(XSM_TARGET, currd, NULL, d, access);
}

static int run_locked(struct domain *d, struct xen_khide_op *op)
{
    /* A memory error has hit a hidden frame.  Touching it would crash Xen. */
    if ( ACCESS_ONCE(khide_of(d)->broken) )
        return -EIO;

    switch ( op->cmd )
    {
    case XEN_KHIDE_hide:
        return khide_hide(d, &op->u.hide);

    case XEN_KHIDE_release:
        return khide_release(d, op->u.value);

    case XEN_KHIDE_seal:
        return khide_seal(d);

    case XEN_KHIDE_patch:
        return khide_patch(d, &op->u.patches);

    case XEN_KHIDE_write:
        return khide_write(d, &op->u.write);

    case XEN_KHIDE_export:
        return khide_export(d, &op->u.exported);

    case XEN_KHIDE_enable_integrity:
        return integrity_enable(d);
    }

    return -EOPNOTSUPP;
}

static int run(struct domain *d, struct xen_khide_op *op)
{
    struct khide_domain *khide = khide_enabled(d) ? khide_of(d) : NULL;
    int rc;

    if ( op->cmd == XEN_KHIDE_enable )
        return khide_enable(d, op->u.value);

    if ( op->cmd == XEN_KHIDE_status )
    {
        memset(&op->u, 0, sizeof(op->u));
        if ( khide )
            op->u.status = khide->status;
        return 0;
    }

    if ( op->cmd == XEN_KHIDE_integrity )
    {
        memset(&op->u, 0, sizeof(op->u));
        if ( integrity_enabled(d) )
        {
            op->u.integrity = khide->integrity;
            op->u.integrity.state = khide->status.state;
        }
        return 0;
    }

    if ( !khide )
        return -ENODEV;

    if ( op->cmd == XEN_KHIDE_report )
    {
        write_atomic(&khide->status.readable_pages, op->u.value);
        return 0;
    }

    /* Do not spin: the lock's holder may be waiting for this vCPU to pause. */
    if ( !spin_trylock(&khide->lock) )
        return -ERESTART;

    if ( d->is_dying )
        rc = -ESRCH;
    /* Any process can have the JIT write a program, which nobody runs yet. */
    else if ( op->cmd == XEN_KHIDE_write &&
              op->u.write.size > XEN_KHIDE_MAX_ATOMIC_WRITE )
        rc = run_locked(d, op);
    else if ( !(rc = domain_pause_except_self(d)) )
    {
        rc = run_locked(d, op);
        domain_unpause_except_self(d);
    }

    spin_unlock(&khide->lock);

    return rc;
}

static bool has_output(unsigned int cmd)
{
    return cmd == XEN_KHIDE_status || cmd == XEN_KHIDE_patch ||
           cmd == XEN_KHIDE_host || cmd == XEN_KHIDE_export ||
           cmd == XEN_KHIDE_event || cmd == XEN_KHIDE_integrity ||
           cmd == XEN_KHIDE_host_integrity;
}

long khide_op(XEN_GUEST_HANDLE_PARAM(void) arg)
{
    struct xen_khide_op op;
    struct domain *d;
    int rc;

    BUILD_BUG_ON(sizeof(op) != 128 || KHIDE_PAGE_SIZE != PAGE_SIZE);

#ifdef CONFIG_COMPAT
    if ( current->hcall_compat )
        return -EOPNOTSUPP;
#endif

    if ( copy_from_guest(&op, arg, 1) )
        return -EFAULT;

    if ( op.version != XEN_KHIDE_VERSION )
        return -EACCES;

    if ( op.pad )
        return -EINVAL;

    if ( op.cmd == XEN_KHIDE_host || op.cmd == XEN_KHIDE_host_integrity )
    {
        if ( !is_control_domain(current->domain) )
            return -EPERM;

        op.u.value = op.cmd == XEN_KHIDE_host ? khide_host_support()
                                              : integrity_host_support();
        rc = 0;
    }
    else if ( op.cmd == XEN_KHIDE_event )
    {
        /* An event has the addresses that Xen's console has, of any guest. */
        static const struct xen_sysctl clear_console = {
            .cmd = XEN_SYSCTL_readconsole,
            .u.readconsole.clear = 1,
        };

        rc = xsm_sysctl(XSM_PRIV, &clear_console);
        if ( rc )
            return rc;

        rc = khide_take_event(&op.u.event);
    }
    else
    {
        d = rcu_lock_domain_by_any_id(op.domid);
        if ( !d )
            return -ESRCH;

        rc = check_caller(d, op.cmd) ?: run(d, &op);
        rcu_unlock_domain(d);
    }

    if ( rc != -ERESTART && has_output(op.cmd) && copy_to_guest(arg, &op, 1) )
        rc = -EFAULT;

    return rc;
}
