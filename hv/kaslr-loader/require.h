/* SPDX-License-Identifier: MIT */
/*
 * Judges xenveil.require= before the guest starts.  Only xenveil's kernel knows
 * that parameter, so the builder has to honour it for any other.
 */

#ifndef XENVEIL_REQUIRE_H
#define XENVEIL_REQUIRE_H

#include "kaslr.h"
#include "settings.h"

/* Linux cuts its command line here. */
#define KASLR_MAX_CMDLINE 2047

enum kaslr_layer {
    KASLR_LAYER_KASLR,
    KASLR_LAYER_FGKASLR,
    KASLR_LAYER_DIVERSITY,
    KASLR_LAYER_KHIDE,
    KASLR_LAYER_LAZARUS,
    KASLR_LAYER_FLARE,
    KASLR_LAYER_ADELIE,
    KASLR_LAYER_INTEGRITY,
    KASLR_LAYERS,
};

/* What a kernel's command line says of the layers. */
struct kaslr_demands {
    bool required[KASLR_LAYERS];
    bool switched_off[KASLR_LAYERS];
    bool any;                   /* it requires something */
    char unknown[32];           /* a required name that is no layer's */
};

/* What the config's type and keys give. */
struct kaslr_guest {
    bool pv, hvm;               /* neither, for PVH */
    bool kaslr, shuffle, khide, integrity;
};

void kaslr_read_demands(struct kaslr_demands *demands, const char *cmdline);

/* Returns NULL, or why the guest would lack @layer, and the remedy. */
const char *kaslr_layer_obstacle(enum kaslr_layer layer,
                                 const struct kaslr_demands *demands,
                                 const struct kaslr_guest *guest,
                                 const struct kaslr_image *image);

/* Can every required layer be in force?  If not, writes cause and remedy. */
bool kaslr_meets_demands(char complaint[XENVEIL_COMPLAINT_SIZE],
                         const struct kaslr_demands *demands,
                         const struct kaslr_guest *guest,
                         const struct kaslr_image *image);

#endif /* XENVEIL_REQUIRE_H */
