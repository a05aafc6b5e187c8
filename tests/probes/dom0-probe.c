/* SPDX-License-Identifier: MIT */
/* dom0-probe COMMAND DOMID [HEX-NUMBER]: what tests need of Xen's libraries. */

#define XC_WANT_COMPAT_MAP_FOREIGN_API
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xenctrl.h>
#include <xendevicemodel.h>
#include <xenevtchn.h>
#include <xenforeignmemory.h>
#include <xengnttab.h>
#include <xen/hvm/ioreq.h>
#include <xen/hvm/khide.h>
#include <xencall.h>

#define CHECK(ok) do { if ( !(ok) ) err(1, "%s", #ok); } while ( 0 )

#define DUMP_BATCH 256

#define MSR_MCG_STATUS 0x17a
#define MSR_MC1_STATUS 0x405
#define MSR_MC1_ADDR   0x406
#define MSR_MC1_MISC   0x407

static volatile sig_atomic_t stopped;

static void print_page(const uint8_t *page)
{
    if ( !page )
        err(1, "map");
    for ( int i = 0; i < 64; i++ )
        printf("%02x", page[i]);
}

static void print_errno(int failed)
{
    printf("%d\n", failed ? errno : 0);
}

static uint64_t free_pages(xc_interface *xch)
{
    xc_physinfo_t info;

    CHECK(!xc_physinfo(xch, &info));

    return info.free_pages;
}

/* Gives the domain all of the host's free memory but @keep pages. */
static void take_memory(xc_interface *xch, uint32_t domid, uint64_t keep)
{
    CHECK(!xc_domain_setmaxmem(xch, domid, 1ULL << 30));

    for ( int order = 9; order >= 0; order -= 9 )
        while ( free_pages(xch) >= keep + (1U << order) &&
                xc_domain_increase_reservation(xch, domid, 1, order, 0,
                                               NULL) == 1 )
            continue;
}

static void stop(int signal)
{
    stopped = 1;
}

/* Makes Xen recalculate the type of the entries for @gfn. */
static int recalculate(xendevicemodel_handle *dm, uint32_t domid, uint64_t gfn)
{
    /*
     * The second call's bitmap is empty, and Linux's privcmd answers EFAULT to
     * an empty buffer at the start of a page.  This one cannot be there.
     */
    _Alignas(16) unsigned long words[2];
    unsigned long *dirty = &words[1];

    return xendevicemodel_track_dirty_vram(dm, domid, gfn, 2, dirty) ||
           xendevicemodel_track_dirty_vram(dm, domid, 0, 0, dirty);
}

/* An ioreq server for vCPU 0: prints and drops writes to @gfn until SIGTERM. */
static void watch(xc_interface *xch, uint32_t domid, uint64_t gfn)
{
    xendevicemodel_handle *dm = xc_interface_dmod_handle(xch);
    xenevtchn_handle *events = xenevtchn_open(NULL, 0);
    struct pollfd ready = { .events = POLLIN };
    void *shared = NULL;
    volatile ioreq_t *request;
    ioservid_t id;
    int port;

    signal(SIGTERM, stop);
    setlinebuf(stdout);
    CHECK(events);
    CHECK(!xendevicemodel_create_ioreq_server(
              dm, domid, HVM_IOREQSRV_BUFIOREQ_OFF, &id));
    CHECK(xenforeignmemory_map_resource(
              xc_interface_fmem_handle(xch), domid,
              XENMEM_resource_ioreq_server, id,
              XENMEM_resource_ioreq_server_frame_ioreq(0), 1, &shared,
              PROT_READ | PROT_WRITE, 0));
    CHECK(!xendevicemodel_set_ioreq_server_state(dm, domid, id, 1));

    request = shared;
    port = xenevtchn_bind_interdomain(events, domid, request->vp_eport);
    CHECK(port >= 0);
    CHECK(!xendevicemodel_map_mem_type_to_ioreq_server(
              dm, domid, id, HVMMEM_ioreq_server,
              XEN_DMOP_IOREQ_MEM_ACCESS_WRITE));
    CHECK(!xendevicemodel_set_mem_type(dm, domid, HVMMEM_ioreq_server, gfn, 1));
    puts("watching");

    for ( ready.fd = xenevtchn_fd(events); !stopped; )
    {
        if ( poll(&ready, 1, 100) == 1 )
            xenevtchn_unmask(events, xenevtchn_pending(events));
        if ( request->state != STATE_IOREQ_READY )
            continue;

        printf("%lx\n", request->data);

        /* An exit here would leave the vCPU waiting for its answer for good. */
        if ( recalculate(dm, domid, gfn) )
            warn("track_dirty_vram");

        request->state = STATE_IORESP_READY;
        xenevtchn_notify(events, port);
    }

    CHECK(!xendevicemodel_map_mem_type_to_ioreq_server(
              dm, domid, id, HVMMEM_ioreq_server, 0));
    CHECK(!xendevicemodel_destroy_ioreq_server(dm, domid, id));
    puts("done");
}

/* Has Xen inject a machine check for an instruction fetch from a bad frame. */
static void memory_error(xc_interface *xch, uint64_t mfn)
{
    struct xen_mc registers = {
        .cmd = XEN_MC_msrinject,
        .interface_version = XEN_MCA_INTERFACE_VERSION,
        .u.mc_msrinject = {
            .mcinj_flags = MC_MSRINJ_F_INTERPOSE,
            .mcinj_count = 4,
            .mcinj_msr = {
                /* RIPV and MCIP. */
                { MSR_MCG_STATUS, 0x5 },
                /* VAL, UC, EN, MISCV, ADDRV, S and AR. */
                { MSR_MC1_STATUS, 0xbd80000000000150 },
                { MSR_MC1_ADDR, mfn << XC_PAGE_SHIFT },
                /* The address is physical. */
                { MSR_MC1_MISC, 0x86 },
            },
        },
    };
    struct xen_mc exception = {
        .cmd = XEN_MC_mceinject,
        .interface_version = XEN_MCA_INTERFACE_VERSION,
    };

    CHECK(!xc_mca_op(xch, &registers));
    CHECK(!xc_mca_op(xch, &exception));
}

/* Issues a KHide command with all arguments zero.  Returns NULL if it fails. */
static struct xen_khide_op *khide(xc_interface *xch, uint32_t domid,
                                  unsigned int cmd)
{
    xencall_handle *call = xc_interface_xcall_handle(xch);
    struct xen_khide_op *op = xencall_alloc_buffer(call, sizeof(*op));

    CHECK(op);
    *op = (struct xen_khide_op){
        .version = XEN_KHIDE_VERSION, .cmd = cmd, .domid = domid,
    };

    return xencall2(call, __HYPERVISOR_hvm_op, HVMOP_khide,
                    (uintptr_t)op) ? NULL : op;
}

/* Prints the 64-bit fields of an answer of @size bytes, in their order. */
static void print_counters(const struct xen_khide_op *op, size_t size)
{
    CHECK(op);
    for ( size_t i = 0; i < size / sizeof(uint64_t); i++ )
        printf("%lu\n", op->u.reserved[i]);
}

/* Writes the first @pages frames of the domain, with zeroes for those it lacks. */
static void dump_memory(xc_interface *xch, uint32_t domid, uint64_t pages)
{
    static const uint8_t absent[XC_PAGE_SIZE];
    xenforeignmemory_handle *fmem = xc_interface_fmem_handle(xch);
    xen_pfn_t frames[DUMP_BATCH];
    int errors[DUMP_BATCH];

    for ( uint64_t first = 0; first < pages; first += DUMP_BATCH )
    {
        uint8_t *mapped;

        for ( int i = 0; i < DUMP_BATCH; i++ )
            frames[i] = first + i;
        mapped = xenforeignmemory_map(fmem, domid, PROT_READ, DUMP_BATCH,
                                      frames, errors);
        CHECK(mapped);
        for ( int i = 0; i < DUMP_BATCH; i++ )
            CHECK(write(1, errors[i] ? absent : mapped + i * XC_PAGE_SIZE,
                        XC_PAGE_SIZE) == XC_PAGE_SIZE);
        xenforeignmemory_unmap(fmem, mapped, DUMP_BATCH);
    }
}

/* Writes the hidden code of the first extent at or after the frame @gfn. */
static void export_code(xc_interface *xch, uint32_t domid, uint64_t gfn)
{
    xencall_handle *call = xc_interface_xcall_handle(xch);
    struct xen_khide_op *op = xencall_alloc_buffer(call, sizeof(*op));
    void *code = xencall_alloc_buffer(
        call, XEN_KHIDE_MAX_EXTENT_PAGES * XC_PAGE_SIZE);
    void *sites = xencall_alloc_buffer(
        call, XEN_KHIDE_MAX_EXTENT_SITES * sizeof(struct xen_khide_site));
    void *data = xencall_alloc_buffer(
        call, XEN_KHIDE_MAX_EXTENT_DATA * sizeof(struct xen_khide_data));

    CHECK(op && code && sites && data);
    *op = (struct xen_khide_op){
        .version = XEN_KHIDE_VERSION, .cmd = XEN_KHIDE_export, .domid = domid,
        .u.exported = {
            .hide = { { .gfn = gfn }, (uintptr_t)sites, (uintptr_t)data },
            .code = (uintptr_t)code,
        },
    };
    CHECK(!xencall2(call, __HYPERVISOR_hvm_op, HVMOP_khide, (uintptr_t)op));
    CHECK(fwrite(code, XC_PAGE_SIZE, op->u.exported.hide.extent.nr_pages,
                 stdout));
}

int main(int argc, char **argv)
{
    xc_interface *xch = xc_interface_open(NULL, NULL, 0);
    const char *command = argv[1];
    uint64_t number = argc > 3 ? strtoull(argv[3], NULL, 16) : 0;
    uint32_t domid, port;

    if ( !xch || argc < 3 )
        errx(2, "usage, in dom0: dom0-probe COMMAND DOMID [HEX-NUMBER]");
    domid = atoi(argv[2]);

    if ( !strcmp(command, "map") )
        print_page(xc_map_foreign_range(xch, domid, XC_PAGE_SIZE, PROT_READ,
                                        number));
    else if ( !strcmp(command, "map-grant") )
        print_page(xengnttab_map_grant_ref(xengnttab_open(NULL, 0), domid,
                                           number, PROT_READ));
    else if ( !strcmp(command, "cpu-time") )
    {
        xc_domaininfo_t info;

        if ( xc_domain_getinfolist(xch, domid, 1, &info) != 1 )
            err(1, "getinfo");
        printf("%lu\n", info.cpu_time);
    }
    else if ( !strcmp(command, "free-pages") )
        printf("%lu\n", free_pages(xch));
    else if ( !strcmp(command, "take-memory") )
        take_memory(xch, domid, number);
    else if ( !strcmp(command, "replace") )
        CHECK(!xc_domain_decrease_reservation_exact(xch, domid, 1, 0, &number) &&
              !xc_domain_populate_physmap_exact(xch, domid, 1, 0, 0, &number));
    else if ( !strcmp(command, "watch") )
        watch(xch, domid, number);
    else if ( !strcmp(command, "memory-error") )
        memory_error(xch, number);
    else if ( !strcmp(command, "khide") )
        print_errno(!khide(xch, domid, number));
    else if ( !strcmp(command, "counters") )
        print_counters(khide(xch, domid, XEN_KHIDE_status),
                       sizeof(struct xen_khide_status));
    else if ( !strcmp(command, "integrity") )
        print_counters(khide(xch, domid, XEN_KHIDE_integrity),
                       sizeof(struct xen_khide_integrity));
    else if ( !strcmp(command, "dump") )
        dump_memory(xch, domid, number);
    else if ( !strcmp(command, "export") )
        export_code(xch, domid, number);
    else if ( !strcmp(command, "mem_access") )
    {
        xc_monitor_enable(xch, domid, &port);
        print_errno(xc_set_mem_access(xch, domid, XENMEM_access_rwx, number, 1));
        xc_monitor_disable(xch, domid);
    }
    else if ( !strcmp(command, "vm_event") )
    {
        print_errno(!xc_monitor_enable(xch, domid, &port));
        xc_monitor_disable(xch, domid);
    }
    else if ( !strcmp(command, "soft-reset") )
        print_errno(xc_domain_pause(xch, domid) ||
                    xc_domain_shutdown(xch, domid, SHUTDOWN_suspend) ||
                    xc_domain_soft_reset(xch, domid));
    else if ( !strcmp(command, "altp2m") )
        print_errno(xc_hvm_param_set(xch, domid, HVM_PARAM_ALTP2M,
                                     XEN_ALTP2M_external));
    else
        errx(2, "unknown command %s", command);

    return 0;
}
