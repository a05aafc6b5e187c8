/* SPDX-License-Identifier: MIT */
/*
 * What keeps a guest from having kaslr, khide or integrity: its config, its
 * host or its kernel.  The toolstack refuses a guest by these rules, and
 * "xenveil check" and "xenveil doctor" foretell that by the same ones.
 *
 * Each *_obstacle() returns NULL, or a cause and its remedy.  It speaks of
 * khide if @khide is set, and otherwise of kaslr.
 */

#ifndef XENVEIL_OBSTACLES_H
#define XENVEIL_OBSTACLES_H

#include "settings.h"

enum xenveil_type {
    XENVEIL_TYPE_PV,
    XENVEIL_TYPE_PVSHIM,
    XENVEIL_TYPE_PVH,
    XENVEIL_TYPE_HVM,
};

/* The part of a guest's config that bears on its settings. */
struct xenveil_config {
    enum xenveil_type type;
    bool names_kernel;
    bool no_hap, nested_hvm, altp2m, altp2mhvm;

    /* NULL, or the words by which it asks for other firmware than SeaBIOS. */
    const char *firmware;
};

/* The first six are Xen's own answers, XEN_KHIDE_HOST_*. */
enum xenveil_host {
    XENVEIL_HOST_READY,
    XENVEIL_HOST_NO_VMX,
    XENVEIL_HOST_NO_HAP,
    XENVEIL_HOST_NO_EXEC_ONLY,
    XENVEIL_HOST_NO_ALTP2M,
    XENVEIL_HOST_NO_MBEC,
    XENVEIL_HOST_STOCK_XEN,
    XENVEIL_HOST_OTHER_VERSION,
};

/* Turns on in @settings what they imply for this guest. */
void xenveil_complete_settings(struct xenveil_settings *settings,
                               const struct xenveil_config *config);

/* The result may point into @buffer. */
const char *xenveil_config_obstacle(char buffer[XENVEIL_COMPLAINT_SIZE],
                                    const struct xenveil_config *config,
                                    bool khide);

const char *xenveil_host_obstacle(enum xenveil_host host, bool khide);

/* @layers is the mask in the kernel's note. */
const char *xenveil_kernel_obstacle(uint32_t layers, bool khide);

/*
 * What integrity needs on top of all that khide does.  Here @host is Xen's
 * answer to XEN_KHIDE_host_integrity.
 */
const char *xenveil_integrity_settings_obstacle(
    const struct xenveil_settings *settings);
const char *xenveil_integrity_host_obstacle(enum xenveil_host host);
const char *xenveil_integrity_kernel_obstacle(uint32_t layers);

/* This one holds for any guest, whatever its settings. */
const char *xenveil_entry_obstacle(enum xenveil_type type, bool has_pvh_entry);

#endif /* XENVEIL_OBSTACLES_H */
