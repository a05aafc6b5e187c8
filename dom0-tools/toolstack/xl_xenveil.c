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

#include "xenveil/host-policy.h"
#include "xenveil/near-miss.h"
#include "xenveil/obstacles.h"

/* The last setting wins, and "off" must not undo one in device_model_args. */
static void add_setting(libxl_string_list *list, char *item)
{
    int length = libxl_string_list_length(list);
    int place = xenveil_setting_is_off(item) ? 0 : length;

    *list = xrealloc(*list, (length + 2) * sizeof(**list));
    memmove(*list + place + 1, *list + place,
            (length - place) * sizeof(**list));
    (*list)[place] = item;
    (*list)[length + 1] = NULL;
}

static bool is_own_key(const char *name)
{
    size_t i;

    for (i = 0; i < XENVEIL_NR_KEYS; i++)
        if (!strcmp(name, xenveil_keys[i]))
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

    for (i = 0; i < XENVEIL_NR_KEYS; i++) {
        const char *key = xenveil_keys[i], *value;
        char *setting;
        int e = xlu_cfg_get_string(config, key, &value, 1);

        if (e == ESRCH)
            continue;

        if (e) {
            fprintf(stderr, "xl: %s is a list; give it a single value\n", key);
            exit(EXIT_FAILURE);
        }

        xasprintf(&setting, XENVEIL_PREFIX "%s=%s", key, value);
        add_setting(&b_info->extra, setting);
    }

    refuse_firmware(config, b_info);
}

static bool has_defaults(const char *name)
{
    char ignored[XENVEIL_POLICY_COMPLAINT_SIZE];
    struct xenveil_policy policy;
    size_t i;

    if (!xenveil_read_policy(ignored, &policy, name))
        return true;

    for (i = 0; i < XENVEIL_NR_KEYS; i++)
        if (xenveil_policy_default(&policy, i, NULL))
            return true;

    return false;
}

/*
 * Stock libxl would hand any setting to QEMU.  So an unprotected guest travels
 * without those that only say "off", unless it needs them against a policy.
 */
void trim_xenveil_config(libxl_domain_config *d_config)
{
    char **list = d_config->b_info.extra, **from, **to = list;

    for (from = list; from && *from; from++)
        if (xenveil_is_setting(*from) && !xenveil_setting_is_off(*from))
            return;

    if (!list || has_defaults(d_config->c_info.name ?: ""))
        return;

    for (from = list; *from; from++) {
        if (xenveil_is_setting(*from))
            free(*from);
        else
            *to++ = *from;
    }
    *to = NULL;
}

/*
 * The config in a save file has every default that the guest booted with.  If
 * integrity is not among them, today's default must wait for the next boot.
 * libxl cannot tell that, as libvirt's saved configs have no defaults at all.
 */
void keep_xenveil_config(libxl_domain_config *d_config)
{
    char ignored[XENVEIL_POLICY_COMPLAINT_SIZE];
    libxl_string_list *list = &d_config->b_info.extra;
    struct xenveil_policy policy;
    size_t i;

    if (!xenveil_read_policy(ignored, &policy, d_config->c_info.name ?: ""))
        return;

    for (i = 0; i < XENVEIL_NR_KEYS; i++)
        if (!strcmp(xenveil_keys[i], "integrity") &&
            xenveil_policy_default(&policy, i, *list))
            add_setting(list, xstrdup(XENVEIL_DEFAULT_PREFIX "integrity=0"));
}
