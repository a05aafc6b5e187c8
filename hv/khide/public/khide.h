/* SPDX-License-Identifier: MIT */
/*
 * KHide: execute-only guest code.  docs/khide-abi.md is the manual.
 *
 * A guest hides its code in runs of frames, called extents.  Reads of hidden
 * code return the shadow, which is NOPs.  With each extent the guest declares
 * the sites, instructions that it may later ask Xen to patch, and any data
 * that must stay readable.  Once its kernel is hidden the guest seals, after
 * which it can hide only transient extents, such as modules.
 *
 * With integrity, the seal also puts three rules in force: only hidden code
 * runs in kernel mode, constant extents are never written, and the registers
 * that guard entry into the kernel keep their values.
 *
 * Xen, the toolstack and Linux all compile this file, so it includes nothing
 * and passes buffers as plain 64-bit virtual addresses.
 */

#ifndef __XEN_PUBLIC_HVM_KHIDE_H__
#define __XEN_PUBLIC_HVM_KHIDE_H__

/*
 * The number is far above those of upstream's HVMOPs, so that it will not
 * collide with a new one.  The argument is a struct xen_khide_op.
 */
#define HVMOP_khide 0x4b48

#define XEN_KHIDE_VERSION 1

#define XEN_KHIDE_MAX_EXTENT_PAGES 512
#define XEN_KHIDE_MAX_EXTENT_SITES 131072
#define XEN_KHIDE_MAX_EXTENT_DATA  256
#define XEN_KHIDE_MAX_DATA_BYTES   4096         /* per domain */
#define XEN_KHIDE_MAX_PATCHES      256          /* per call */
#define XEN_KHIDE_MAX_WRITE        4096         /* bytes per call */
#define XEN_KHIDE_MAX_ATOMIC_WRITE 8
#define XEN_KHIDE_MAX_ALLOWANCE    (1UL << 30)  /* bytes per domain */

/* What a read of hidden code returns: NOP. */
#define XEN_KHIDE_SHADOW_BYTE 0x90

#define XEN_KHIDE_NO_GFN (~(uint64_t)0)

/* One instruction that may change after it is hidden. */
struct xen_khide_site {
    uint32_t offset;    /* from the start of the extent */
#define XEN_KHIDE_SITE_jump2 1  /* 2 bytes: nop, branch to the fixed target */
#define XEN_KHIDE_SITE_jump5 2  /* 5 bytes: nop, branch to the fixed target */
#define XEN_KHIDE_SITE_call  3  /* 5 bytes: nop, branch (a call), zero */
#define XEN_KHIDE_SITE_tail  4  /* 5 bytes: branch (a jump), return */
    uint32_t kind;
    int32_t distance;   /* jumps: target minus site; otherwise 0 */
};

/* Data within an extent.  Reads return these bytes instead of the shadow. */
struct xen_khide_data {
    uint32_t offset;
    uint32_t size;
};

/* Consecutive guest frames of code. */
struct xen_khide_extent {
    uint64_t gfn;
    /*
     * The frames that hold the code just before and after this extent in the
     * guest's virtual memory, or XEN_KHIDE_NO_GFN.  A site may run over into
     * the next extent only if the two extents name each other here.
     */
    uint64_t prev_gfn;
    uint64_t next_gfn;
    uint32_t nr_pages;
#define XEN_KHIDE_transient (1U << 0)   /* the extent may be released */
/* These two need integrity.  Such an extent has neither sites nor data. */
#define XEN_KHIDE_constant  (1U << 1)   /* it is no code, and stays readable */
#define XEN_KHIDE_generated (1U << 2)   /* it is transient, and takes writes */
    uint32_t flags;
    uint32_t nr_sites;
    uint32_t nr_data;
};

struct xen_khide_hide {
    struct xen_khide_extent extent;
    uint64_t sites;     /* struct xen_khide_site[], ascending */
    uint64_t data;      /* struct xen_khide_data[], ascending */
};

struct xen_khide_export {
    /*
     * IN: extent.gfn, where the search starts.  OUT: the first extent at or
     * after that frame.  The buffers for sites, data and code must have room
     * for the largest possible extent.
     */
    struct xen_khide_hide hide;
    uint64_t code;
};

struct xen_khide_patch {
    uint64_t gpa;       /* guest-physical address of the site */
#define XEN_KHIDE_FORM_nop    1
#define XEN_KHIDE_FORM_branch 2
#define XEN_KHIDE_FORM_zero   3 /* clear %eax */
#define XEN_KHIDE_FORM_return 4
    uint32_t form;
    int32_t distance;   /* branch: target minus site; otherwise 0 */
};

struct xen_khide_patches {
    uint64_t patches;   /* struct xen_khide_patch[] */
    uint32_t nr;
    uint32_t done;      /* OUT: how many were applied */
};

/* Changes generated code.  A short write is atomic to the other vCPUs. */
struct xen_khide_write {
    uint64_t gpa;
    uint64_t next_gfn;  /* takes the bytes that run over the page's end */
    uint64_t bytes;     /* or 0, to fill with INT3 */
    uint32_t size;
    uint32_t pad;       /* must be 0 */
};

struct xen_khide_status {
#define XEN_KHIDE_STATE_off     0
#define XEN_KHIDE_STATE_waiting 1   /* enabled, and not sealed yet */
#define XEN_KHIDE_STATE_sealed  2
    uint64_t state;
    uint64_t allowance;         /* bytes of host memory reserved for KHide */
    uint64_t memory;            /* bytes of the allowance in use */
    uint64_t hidden_pages;
    uint64_t data_bytes;
    uint64_t sites;
    uint64_t emulated_reads;
    uint64_t refused_writes;
    uint64_t refused_other;     /* page walks, events, unemulated reads */
    uint64_t patches;
    uint64_t readable_pages;    /* executable but not hidden, says the guest */
};

struct xen_khide_integrity {
    uint64_t state;             /* XEN_KHIDE_STATE_*: off without integrity */
    uint64_t constant_pages;
    uint64_t refused_fetches;   /* of other than hidden code, in kernel mode */
    uint64_t refused_writes;    /* to constants */
    uint64_t refused_registers; /* changes of a pinned bit or register */
};

/* Xen raises this global VIRQ, which is VIRQ_ARCH_7, when it has an event. */
#define VIRQ_KHIDE 23

/* What has happened in one domain, which may be gone, since its last event. */
struct xen_khide_event {
    uint8_t handle[16];
    uint64_t age_ns;            /* of the first of these happenings */
    uint16_t domid;
    uint16_t pad[3];
#define XEN_KHIDE_EVENT_read     0  /* it returned the shadow */
#define XEN_KHIDE_EVENT_write    1  /* as for refused_writes */
#define XEN_KHIDE_EVENT_other    2  /* as for refused_other */
#define XEN_KHIDE_EVENT_unsealed 3  /* Xen has stopped it at the deadline */
#define XEN_KHIDE_EVENT_integrity 4 /* as for any of integrity's counters */
#define XEN_KHIDE_NR_EVENT_KINDS 5
    struct {
        uint64_t count;
        uint64_t rip;           /* of the first, or 0 if it is not known */
    } kinds[XEN_KHIDE_NR_EVENT_KINDS];
};

#define XEN_KHIDE_HOST_ready        0
#define XEN_KHIDE_HOST_no_vmx       1
#define XEN_KHIDE_HOST_no_hap       2
#define XEN_KHIDE_HOST_no_exec_only 3
#define XEN_KHIDE_HOST_no_altp2m    4
#define XEN_KHIDE_HOST_no_mbec      5   /* only for integrity */

struct xen_khide_op {
    uint16_t version;
    /* Both the guest itself and the toolstack may use these commands. */
#define XEN_KHIDE_status  1     /* OUT u.status */
#define XEN_KHIDE_hide    2     /* IN u.hide */
#define XEN_KHIDE_release 3     /* IN u.value: a transient extent's gfn */
#define XEN_KHIDE_seal    4
#define XEN_KHIDE_patch   5     /* IN/OUT u.patches */
#define XEN_KHIDE_report  6     /* IN u.value: readable executable pages */
#define XEN_KHIDE_integrity 7   /* OUT u.integrity */
#define XEN_KHIDE_write   8     /* IN u.write */
    /* Only the toolstack may use these commands. */
#define XEN_KHIDE_host    64    /* OUT u.value: XEN_KHIDE_HOST_* */
#define XEN_KHIDE_enable  65    /* IN u.value: the allowance */
#define XEN_KHIDE_export  66    /* IN/OUT u.exported */
#define XEN_KHIDE_event   67    /* OUT u.event, or -ENODATA */
#define XEN_KHIDE_host_integrity   68   /* OUT u.value: XEN_KHIDE_HOST_* */
#define XEN_KHIDE_enable_integrity 69   /* right after XEN_KHIDE_enable */
    uint16_t cmd;
    uint16_t domid;
    uint16_t pad;               /* must be 0 */
    union {
        uint64_t value;
        struct xen_khide_status status;
        struct xen_khide_hide hide;
        struct xen_khide_patches patches;
        struct xen_khide_export exported;
        struct xen_khide_event event;
        struct xen_khide_integrity integrity;
        struct xen_khide_write write;
        uint64_t reserved[15];
    } u;
};

#endif /* __XEN_PUBLIC_HVM_KHIDE_H__ */
