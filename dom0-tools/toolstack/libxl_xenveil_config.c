/* SPDX-License-Identifier: LGPL-2.1-only */
/* Holds libxl's structures against the rules in xenveil/obstacles.h. */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

#include <xenguest_xenveil.h>

/* libxl must have filled in the defaults of @config. */
static struct xenveil_config describe(const libxl_domain_config *config)
{
    const libxl_domain_build_info *info = &config->b_info;
    struct xenveil_config facts = {
        .type = XENVEIL_TYPE_PV, .names_kernel = info->kernel,
    };

    if (info->type == LIBXL_DOMAIN_TYPE_PV)
        return facts;

    facts.no_hap = !libxl_defbool_val(config->c_info.hap);
    facts.nested_hvm = libxl_defbool_val(info->nested_hvm);
    facts.altp2m = info->altp2m != LIBXL_ALTP2M_MODE_DISABLED;

    if (info->type == LIBXL_DOMAIN_TYPE_PVH) {
        facts.type = libxl_defbool_val(info->u.pvh.pvshim)
                     ? XENVEIL_TYPE_PVSHIM : XENVEIL_TYPE_PVH;
        return facts;
    }

    facts.type = XENVEIL_TYPE_HVM;
    facts.altp2mhvm = libxl_defbool_val(info->u.hvm.altp2m);

    /* Only the client knows which key chose the firmware, and xl names it. */
    if (info->u.hvm.bios != LIBXL_BIOS_TYPE_SEABIOS ||
        info->u.hvm.system_firmware)
        facts.firmware = "what chooses a firmware from its config";

    return facts;
}

/* Returns false, and complains of the last one, if any setting is faulty. */
static bool read_settings(char complaint[XENVEIL_COMPLAINT_SIZE],
                          const libxl_domain_build_info *info,
                          struct xenveil_settings *settings)
{
    const struct xenveil_config facts = {
        .type = info->type == LIBXL_DOMAIN_TYPE_HVM ? XENVEIL_TYPE_HVM
                                                    : XENVEIL_TYPE_PVH,
        .names_kernel = info->kernel,
    };
    bool valid = true;
    char **arg;

    xenveil_default_settings(settings);
    for (arg = info->extra; arg && *arg; arg++)
        valid &= xenveil_apply_setting(complaint, settings, *arg);
    xenveil_complete_settings(settings, &facts);

    return valid;
}

struct xenveil_settings libxl__xenveil_settings_of(
    const libxl_domain_build_info *info)
{
    char ignored[XENVEIL_COMPLAINT_SIZE];
    struct xenveil_settings settings = {};

    /* A stub domain, which is PV, inherits the strings of its guest. */
    if (info->type != LIBXL_DOMAIN_TYPE_PV)
        read_settings(ignored, info, &settings);

    return settings;
}

static enum xenveil_host ask_xen(libxl__gc *gc, unsigned int question)
{
    struct xen_khide_op op = {};

    BUILD_BUG_ON(XENVEIL_MAX_KHIDE_MB != XEN_KHIDE_MAX_ALLOWANCE >> 20);

    if (xc_khide_op(CTX->xch, DOMID_SELF, question, &op))
        return errno == ENOSYS ? XENVEIL_HOST_STOCK_XEN
                               : XENVEIL_HOST_OTHER_VERSION;

    return op.u.value <= XEN_KHIDE_HOST_no_mbec ? op.u.value
                                                : XENVEIL_HOST_OTHER_VERSION;
}

/* Returns NULL or a complaint, which may point into @buffer. */
static const char *check(libxl__gc *gc, const libxl__domain_create_state *dcs,
                         const struct xenveil_policy *policy,
                         char buffer[XENVEIL_POLICY_COMPLAINT_SIZE])
{
    const libxl_domain_config *config = dcs->guest_config;
    const char *complaint;
    struct xenveil_settings settings;
    struct xenveil_config facts;

    if (!read_settings(buffer, &config->b_info, &settings) ||
        !xenveil_meets_policy(buffer, policy, &settings))
        return buffer;

    complaint = xenveil_integrity_settings_obstacle(&settings);
    if (complaint || (!settings.kaslr && !settings.khide))
        return complaint;

    /* The end of the restore would refuse it too, but only at the failover. */
    if (dcs->restore_params.checkpointed_stream)
        return "a backup under Remus or COLO cannot have kaslr or khide; "
               "exempt the guest in this host's policy.conf";

    facts = describe(config);
    if (settings.kaslr)
        complaint = xenveil_config_obstacle(buffer, &facts, false);
    if (settings.khide && !complaint)
        complaint = xenveil_config_obstacle(buffer, &facts, true);
    if (!complaint)
        complaint = xenveil_host_obstacle(ask_xen(gc, XEN_KHIDE_host),
                                          settings.khide);
    if (settings.integrity && !complaint)
        complaint = xenveil_integrity_host_obstacle(
            ask_xen(gc, XEN_KHIDE_host_integrity));

    return complaint;
}

int libxl__xenveil_check(libxl__gc *gc, libxl__domain_create_state *dcs)
{
    libxl_domain_config *config = dcs->guest_config;
    char buffer[XENVEIL_POLICY_COMPLAINT_SIZE];
    const char *complaint = buffer;
    bool boots = !dcs->build_state.restore;
    struct xenveil_policy policy;

    if (xenveil_read_policy(buffer, &policy, config->c_info.name ?: "")) {
        libxl__xenveil_give_defaults(gc, &config->b_info, &policy, boots);
        libxl__xenveil_give_defaults(gc, &dcs->guest_config_saved.b_info,
                                     &policy, boots);
        complaint = check(gc, dcs, &policy, buffer);
    }
    if (!complaint)
        return 0;

    LOG(ERROR, "xenveil: %s", complaint);
    libxl__xenveil_report_refusal(gc, config, complaint);

    return ERROR_INVAL;
}

int libxl__xenveil_check_soft_reset(libxl__gc *gc, uint32_t domid,
                                    libxl_domain_config *config)
{
    struct xenveil_settings settings;
    bool is_protected;

    libxl__xenveil_expect_defaults(gc, config->c_info.name, &config->b_info,
                                   false);
    settings = libxl__xenveil_settings_of(&config->b_info);
    is_protected = settings.kaslr || settings.khide;
    if (!is_protected && !libxl__xenveil_has_newest_disk(config))
        return 0;

    LOGD(ERROR, domid, "xenveil: a soft reset would start a kernel without "
         "%s; set on_soft_reset = \"restart\"",
         is_protected ? "kaslr and khide" : "its own modules");

    return ERROR_INVAL;
}
