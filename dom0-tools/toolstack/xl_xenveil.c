/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Hands xenveil's config keys to libxl, which judges their values.  libxl never
 * sees the names of keys, so a complaint that has to name one is made here.
 */

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <libxl.h>
#include <libxl_utils.h>
#include <libxlutil.h>

#include "xl.h"
#include "xl_parse.h"
#include "xl_utils.h"

/* libxlutil has no call that lists a config's keys. */
#include "../libs/util/libxlu_internal.h"

#include "xenveil/near-miss.h"
#include "xenveil/obstacles.h"

static const char *const keys[] = { "kaslr", "khide", "khide_memory" };

#define NR_KEYS (sizeof(keys) / sizeof(*keys))

static void append(libxl_string_list *list, char *item)
{
    int length = libxl_string_list_length(list);

    *list = xrealloc(*list, (length + 2) * sizeof(**list));
    (*list)[length] = item;
    (*list)[length + 1] = NULL;
}

static bool is_own_key(const char *name)
{
    size_t i;

    for (i = 0; i < NR_KEYS; i++)
        if (!strcmp(name, keys[i]))
            return true;

    return false;
}

/* A key is safe to print: it has only letters, digits, "." and "_". */
static void refuse_near_misses(const XLU_Config *config)
{
    const XLU_ConfigSetting *setting;

    for (setting = config->settings; setting; setting = setting->next) {
        const char *remedy = xenveil_near_miss(setting->name);

        if (remedy && !is_own_key(setting->name)) {
            fprintf(stderr, "xenveil: there is no key \"%.80s\"; %s\n",
                    setting->name, remedy);
            exit(EXIT_FAILURE);
        }
    }
}

/* Returns the key that has chosen another firmware than SeaBIOS, or NULL. */
static const char *firmware_key(const XLU_Config *config,
                                const libxl_domain_build_info *b_info)
{
    libxl_bios_type named;
    const char *value;

    if (b_info->u.hvm.bios == LIBXL_BIOS_TYPE_UNKNOWN ||
        b_info->u.hvm.bios == LIBXL_BIOS_TYPE_SEABIOS)
        return b_info->u.hvm.system_firmware ? "bios_path_override=" : NULL;

    if (!xlu_cfg_get_string(config, "bios", &value, 1) &&
        !libxl_bios_type_from_string(value, &named) &&
        named == b_info->u.hvm.bios)
        return "bios=";

    return "firmware=";
}

/* libxl would refuse the firmware too, but could not name the key. */
static void refuse_firmware(const XLU_Config *config,
                            const libxl_domain_build_info *b_info)
{
    struct xenveil_config facts = {
        .type = XENVEIL_TYPE_HVM, .names_kernel = true,
    };
    char buffer[XENVEIL_COMPLAINT_SIZE], **arg;
    struct xenveil_settings settings;
    const char *complaint;

    xenveil_default_settings(&settings);
    for (arg = b_info->extra; arg && *arg; arg++)
        xenveil_apply_setting(buffer, &settings, *arg);

    if (b_info->type != LIBXL_DOMAIN_TYPE_HVM || !b_info->kernel ||
        (!settings.kaslr && !settings.khide))
        return;

    facts.firmware = firmware_key(config, b_info);
    complaint = xenveil_config_obstacle(buffer, &facts, settings.khide);
    if (complaint) {
        fprintf(stderr, "xenveil: %s\n", complaint);
        exit(EXIT_FAILURE);
    }
}

void parse_xenveil_config(XLU_Config *config, libxl_domain_build_info *b_info)
{
    size_t i;

    refuse_near_misses(config);

    for (i = 0; i < NR_KEYS; i++) {
        const char *value;
        char *setting;
        int e = xlu_cfg_get_string(config, keys[i], &value, 1);

        if (e && e != ESRCH) {
            fprintf(stderr, "xl: %s is a list; give it a single value\n",
                    keys[i]);
            exit(EXIT_FAILURE);
        }

        /* Without settings, the guest can still migrate to stock Xen. */
        if (e || xenveil_key_is_off(keys[i], value))
            continue;

        xasprintf(&setting, XENVEIL_PREFIX "%s=%s", keys[i], value);
        append(&b_info->extra, setting);
    }

    refuse_firmware(config, b_info);
}
