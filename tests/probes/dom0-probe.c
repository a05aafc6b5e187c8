/* SPDX-License-Identifier: MIT */
/* dom0-probe COMMAND DOMID [GFN or REF]: what the tests need of libxenctrl. */

#define XC_WANT_COMPAT_MAP_FOREIGN_API
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xenctrl.h>
#include <xengnttab.h>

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

int main(int argc, char **argv)
{
    xc_interface *xch = xc_interface_open(NULL, NULL, 0);
    const char *command = argv[1];
    uint64_t gfn = argc > 3 ? strtoull(argv[3], NULL, 16) : 0;
    uint32_t domid, port;

    if ( !xch || argc < 3 )
        errx(2, "usage, in dom0: dom0-probe COMMAND DOMID [GFN or REF]");
    domid = atoi(argv[2]);

    if ( !strcmp(command, "map") )
        print_page(xc_map_foreign_range(xch, domid, XC_PAGE_SIZE, PROT_READ,
                                        gfn));
    else if ( !strcmp(command, "map-grant") )
        print_page(xengnttab_map_grant_ref(xengnttab_open(NULL, 0), domid, gfn,
                                           PROT_READ));
    else if ( !strcmp(command, "cpu-time") )
    {
        xc_domaininfo_t info;

        if ( xc_domain_getinfolist(xch, domid, 1, &info) != 1 )
            err(1, "getinfo");
        printf("%lu\n", info.cpu_time);
    }
    else if ( !strcmp(command, "free-pages") )
    {
        xc_physinfo_t info;

        if ( xc_physinfo(xch, &info) )
            err(1, "physinfo");
        printf("%lu\n", info.free_pages);
    }
    else if ( !strcmp(command, "mem_access") )
    {
        xc_monitor_enable(xch, domid, &port);
        print_errno(xc_set_mem_access(xch, domid, XENMEM_access_rwx, gfn, 1));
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
