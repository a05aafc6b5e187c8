/* SPDX-License-Identifier: MIT */
/*
 * The host's policy: defaults for guests' settings, and a minimum for all.
 * docs/policy.md has the format.  xl, libxl and "xenveil check" all read it
 * with this.
 */

#ifndef XENVEIL_HOST_POLICY_H
#define XENVEIL_HOST_POLICY_H

#include <stddef.h>

#include "settings.h"

#define XENVEIL_POLICY_PATH     "/etc/xenveil/policy.conf"
#define XENVEIL_POLICY_VARIABLE "XENVEIL_POLICY"
#define XENVEIL_MAX_POLICY      (64 << 10)

/* A policy's complaint also has room for the file's path. */
#define XENVEIL_POLICY_COMPLAINT_SIZE 1024
#define XENVEIL_MAX_POLICY_PATH       256

/* The first keys are the settings, in the order of xenveil_keys[]. */
#define XENVEIL_KEY_REQUIRE XENVEIL_NR_KEYS
#define XENVEIL_KEY_EXEMPT  (XENVEIL_NR_KEYS + 1)
#define XENVEIL_POLICY_KEYS (XENVEIL_NR_KEYS + 2)

#define XENVEIL_MAX_DEFAULT 48

/* What a policy says of one guest.  All zeroes is a host without a policy. */
struct xenveil_policy {
    char path[XENVEIL_MAX_POLICY_PATH];
    /* The line of each key, or 0 if the file lacks it. */
    unsigned int lines[XENVEIL_POLICY_KEYS];
    /* Each default as "xenveil.default.KEY=VALUE", or "". */
    char defaults[XENVEIL_NR_KEYS][XENVEIL_MAX_DEFAULT];
    struct xenveil_settings required;
    /* If this is set, there are no defaults and nothing is required. */
    bool exempt;
};

/*
 * Both fill @policy for the guest called @name, or else write @complaint and
 * return false.  A host that has no file gets an empty policy.
 */
bool xenveil_parse_policy(char complaint[XENVEIL_POLICY_COMPLAINT_SIZE],
                          struct xenveil_policy *policy, const char *path,
                          const char *text, size_t size, const char *name);
bool xenveil_read_policy(char complaint[XENVEIL_POLICY_COMPLAINT_SIZE],
                         struct xenveil_policy *policy, const char *name);

/*
 * Returns the setting that a guest gets for @key, unless its @args have one.
 * Only a guest that has khide gets a default of integrity.
 */
const char *xenveil_policy_default(const struct xenveil_policy *policy,
                                   unsigned int key, char *const *args);

/* Do @settings meet the minimum?  If not, this writes @complaint. */
bool xenveil_meets_policy(char complaint[XENVEIL_POLICY_COMPLAINT_SIZE],
                          const struct xenveil_policy *policy,
                          const struct xenveil_settings *settings);

#endif /* XENVEIL_HOST_POLICY_H */
