/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Refuses to build a guest that asks for a protection in a way that would not
 * give it one.  A guest that is restored has booted already, and is left alone.
 */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

#include <xenguest_xenveil.h>

static const char *check_stray_settings(libxl__gc *gc,
                                        const libxl_domain_build_info *info)
{
    char complaint[XENVEIL_COMPLAINT_SIZE], **arg;

    for (arg = info->extra; arg && *arg; arg++)
        if (xenveil_is_stray_setting(complaint, *arg))
            return libxl__strdup(gc, complaint);

    return NULL;
}

static const char *check_required(const libxl_domain_build_info *info,
                                  const libxl__domain_build_state *state,
                                  struct xc_dom_image *dom)
{
    struct xenveil_settings settings = libxl__xenveil_settings_of(info);

    /* The builder checks a guest that has keys when it parses the kernel. */
    if (settings.kaslr || settings.khide)
        return NULL;

    if (info->type == LIBXL_DOMAIN_TYPE_HVM)
        return xc_dom_xenveil_check_keyless(dom, info->kernel, NULL, 0,
                                            info->cmdline, false);

    /* A boot loader's files are mapped, and already deleted. */
    return xc_dom_xenveil_check_keyless(
        dom, state->pv_kernel.mapped ? NULL : state->pv_kernel.path,
        state->pv_kernel.data, state->pv_kernel.size, state->pv_cmdline,
        info->type == LIBXL_DOMAIN_TYPE_PV || state->shim_path);
}

int libxl__xenveil_check_build(libxl__gc *gc, uint32_t domid,
                               const libxl_domain_build_info *info,
                               const libxl__domain_build_state *state,
                               struct xc_dom_image *dom)
{
    const char *complaint = check_stray_settings(gc, info) ?:
                            check_required(info, state, dom);

    if (complaint)
        LOGD(ERROR, domid, "xenveil: %s", complaint);

    return complaint ? ERROR_INVAL : 0;
}
