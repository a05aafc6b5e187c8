/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Tells "xenveil watch" of a guest that did not start.  At a reboot nobody
 * reads what xl says, and the guest would just be gone.
 */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

#include <zlib.h>

/* The watcher removes each key.  Without one, a guest leaves one at most. */
#define REFUSALS "/libxl/xenveil/refusals"

#define MAX_NAME 255

void libxl__xenveil_report_refusal(libxl__gc *gc,
                                   const libxl_domain_config *config,
                                   const char *reason)
{
    const char *name = libxl__strndup(gc, config->c_info.name ?: "", MAX_NAME);
    unsigned long key = crc32(0, (const Bytef *)name, strlen(name));

    /* The reason has no newline, and the name may. */
    libxl__xs_printf(gc, XBT_NULL, GCSPRINTF(REFUSALS "/%08lx", key),
                     "%lld\n%s\n%s", (long long)time(NULL), reason, name);
}

/* The operator may not know that the guest was asked for anything. */
static void name_defaults(libxl__gc *gc, const libxl_domain_build_info *info)
{
    char **arg, *setting;

    for (arg = info->extra; arg && *arg; arg++) {
        if (!xenveil_default_in(*arg) || xenveil_setting_is_off(*arg))
            continue;

        setting = libxl__strndup(gc, xenveil_default_in(*arg),
                                 XENVEIL_MAX_DEFAULT);
        xenveil_make_printable(setting);
        LOG(ERROR, "xenveil: the guest has %s from a host's policy.conf; its "
            "config may say otherwise, and exempt= may name it", setting);
    }
}

void libxl__xenveil_failed(libxl__gc *gc, const libxl__domain_create_state *dcs)
{
    const libxl_domain_build_info *info = &dcs->guest_config->b_info;
    struct xenveil_settings settings = libxl__xenveil_settings_of(info);
    bool asks = settings.kaslr || settings.khide ||
                strstr(info->cmdline ?: "", XENVEIL_PREFIX "require");

    name_defaults(gc, info);

    /* A guest that the check has refused got no domain, and was reported. */
    if (asks && dcs->guest_domid && dcs->guest_domid != INVALID_DOMID)
        libxl__xenveil_report_refusal(gc, dcs->guest_config,
                                      "libxl could not start it, and says why "
                                      "in the log of xl or libvirt");
}
