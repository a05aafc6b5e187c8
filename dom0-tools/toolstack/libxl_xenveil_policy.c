/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Gives a guest the defaults of the host's policy.  They are marked as defaults
 * in the config that libxl stores.  So a saved guest keeps those that it booted
 * with, wherever it is restored, and a reboot replaces them with today's.
 */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

static void drop_defaults(libxl_string_list list)
{
    char **from, **to = list;

    if (!list)
        return;

    for (from = list; *from; from++) {
        if (xenveil_default_in(*from))
            free(*from);
        else
            *to++ = *from;
    }
    *to = NULL;
}

void libxl__xenveil_give_defaults(libxl__gc *gc, libxl_domain_build_info *info,
                                  const struct xenveil_policy *policy,
                                  bool boots)
{
    unsigned int key;

    if (boots)
        drop_defaults(info->extra);

    for (key = 0; key < XENVEIL_NR_KEYS; key++) {
        const char *setting = xenveil_policy_default(policy, key, info->extra);
        int length = libxl_string_list_length(&info->extra);

        if (!setting)
            continue;

        info->extra = libxl__realloc(NOGC, info->extra,
                                     (length + 2) * sizeof(*info->extra));
        info->extra[length] = libxl__strdup(NOGC, setting);
        info->extra[length + 1] = NULL;
    }
}

void libxl__xenveil_expect_defaults(libxl__gc *gc, const char *name,
                                    libxl_domain_build_info *info, bool boots)
{
    char ignored[XENVEIL_POLICY_COMPLAINT_SIZE];
    struct xenveil_policy policy;

    if (xenveil_read_policy(ignored, &policy, name ?: ""))
        libxl__xenveil_give_defaults(gc, info, &policy, boots);
}

uint64_t libxl__xenveil_policy_memkb(libxl__gc *gc,
                                     const libxl_domain_config *config)
{
    uint64_t counted = libxl__xenveil_need_memkb(&config->b_info), at_boot;
    libxl_domain_build_info info;

    libxl_domain_build_info_init(&info);
    libxl_domain_build_info_copy(CTX, &info, &config->b_info);
    libxl__xenveil_expect_defaults(gc, config->c_info.name, &info, true);
    at_boot = libxl__xenveil_need_memkb(&info);
    libxl_domain_build_info_dispose(&info);

    return at_boot > counted ? at_boot - counted : 0;
}
