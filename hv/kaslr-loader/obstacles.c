/* SPDX-License-Identifier: MIT */

#include <stdio.h>

#include "obstacles.h"
#include "xenveil-note.h"

#define OR_DO_WITHOUT ", or set khide = 0 (kaslr still works)"

void xenveil_complete_settings(struct xenveil_settings *settings,
                               const struct xenveil_config *config)
{
    /*
     * QEMU would keep a copy of the kernel that the guest can read.  So the
     * builder loads the kernel, and draws a base as its decompressor would.
     */
    if ( settings->khide && config->type == XENVEIL_TYPE_HVM &&
         config->names_kernel )
        settings->kaslr = true;
}

static const char *khide_conflict(const struct xenveil_config *config)
{
    if ( config->no_hap )
        return "khide needs EPT; remove hap = 0 from the guest's config, and "
               "hap=0 from Xen's command line";

    if ( config->nested_hvm )
        return "khide cannot be combined with nestedhvm; turn one of them off";

    if ( config->altp2m )
        return "khide needs the guest's altp2m views for itself; remove the "
               "altp2m key from the guest's config";

    if ( config->type == XENVEIL_TYPE_HVM && config->altp2mhvm )
        return "khide needs the guest's altp2m views for itself; remove the "
               "altp2mhvm key from the guest's config";

    return NULL;
}

const char *xenveil_config_obstacle(char buffer[XENVEIL_COMPLAINT_SIZE],
                                    const struct xenveil_config *config,
                                    bool khide)
{
    bool hvm = config->type == XENVEIL_TYPE_HVM;

    if ( !hvm && config->type != XENVEIL_TYPE_PVH )
    {
        snprintf(buffer, XENVEIL_COMPLAINT_SIZE,
                 "%s does not work for PV guests; set type = \"pvh\"%s",
                 khide ? "khide" : "kaslr",
                 config->type == XENVEIL_TYPE_PVSHIM ? " without pvshim" : "");
        return buffer;
    }

    if ( hvm && config->names_kernel && config->firmware )
    {
        snprintf(buffer, XENVEIL_COMPLAINT_SIZE,
                 "a protected HVM guest with kernel= starts without a BIOS or "
                 "UEFI; remove %s", config->firmware);
        return buffer;
    }

    if ( hvm && !config->names_kernel && !khide )
        return "kaslr cannot reach a kernel on an HVM guest's own disk; name "
               "the kernel with kernel=, or remove kaslr";

    return khide ? khide_conflict(config) : NULL;
}

const char *xenveil_host_obstacle(enum xenveil_host host, bool khide)
{
    /* Debian's boot entry is the way back from a fault, for plain guests. */
    if ( host == XENVEIL_HOST_STOCK_XEN )
        return "the running Xen is not xenveil's, and starts no guest with "
               "kaslr or khide; reboot into GRUB's entry \"with xenveil\"";

    if ( !khide )
        return NULL;

    switch ( host )
    {
    case XENVEIL_HOST_READY:
    case XENVEIL_HOST_NO_MBEC:
        return NULL;

    case XENVEIL_HOST_NO_VMX:
        return "khide needs Intel VT-x with EPT, as AMD's nested paging has no "
               "execute-only pages; use an Intel host with VT-x turned on"
               OR_DO_WITHOUT;

    case XENVEIL_HOST_NO_HAP:
        return "khide needs EPT; remove hap=0 from Xen's command line and "
               "reboot the host" OR_DO_WITHOUT;

    case XENVEIL_HOST_NO_EXEC_ONLY:
        return "this CPU has no execute-only EPT entries, which khide needs; "
               "use another Intel host" OR_DO_WITHOUT;

    case XENVEIL_HOST_NO_ALTP2M:
        return "khide needs altp2m; add altp2m=1 to Xen's command line and "
               "reboot the host";

    default:
        return "the running Xen has a KHide of another version; boot the "
               "xenveil hypervisor that came with this toolstack";
    }
}

const char *xenveil_kernel_obstacle(uint32_t layers, bool khide)
{
    if ( !khide || (layers & XENVEIL_LAYER_KHIDE) )
        return NULL;

    return "the kernel does not support KHide; boot xenveil's guest kernel "
           "(CONFIG_XENVEIL_KHIDE=y), or set khide = 0";
}

const char *xenveil_integrity_settings_obstacle(
    const struct xenveil_settings *settings)
{
    if ( !settings->integrity || settings->khide )
        return NULL;

    return "integrity builds on khide; set khide = 1, or set integrity = 0";
}

const char *xenveil_integrity_host_obstacle(enum xenveil_host host)
{
    if ( host != XENVEIL_HOST_NO_MBEC )
        return xenveil_host_obstacle(host, true);

    return "integrity needs mode-based execute control (MBEC); use a Kaby "
           "Lake, Skylake-X or later CPU without ept=no-mbec on Xen's command "
           "line, or set integrity = 0 (khide still works)";
}

const char *xenveil_integrity_kernel_obstacle(uint32_t layers)
{
    if ( layers & XENVEIL_LAYER_INTEGRITY )
        return NULL;

    return "the kernel does not support integrity; boot xenveil's guest kernel "
           "(CONFIG_XENVEIL_INTEGRITY=y), or set integrity = 0";
}

const char *xenveil_entry_obstacle(enum xenveil_type type, bool has_pvh_entry)
{
    if ( type != XENVEIL_TYPE_PVH || has_pvh_entry )
        return NULL;

    return "the kernel cannot boot as a PVH guest; use one built with "
           "CONFIG_XEN_PVH=y";
}
