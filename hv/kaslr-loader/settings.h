/* SPDX-License-Identifier: MIT */
/*
 * xenveil's settings, which are "xenveil.KEY=VALUE" strings among the device
 * model's arguments.  xl, libxl and "xenveil check" all read them with this.
 */

#ifndef XENVEIL_SETTINGS_H
#define XENVEIL_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

#define XENVEIL_PREFIX           "xenveil."
#define XENVEIL_NR_KEYS          4
#define XENVEIL_DEFAULT_KHIDE_MB 64
#define XENVEIL_MAX_KHIDE_MB     1024

/* A complaint is printable ASCII, and names a cause and its remedy. */
#define XENVEIL_COMPLAINT_SIZE   256

struct xenveil_settings {
    bool kaslr;
    bool shuffle;               /* kaslr = "function" */
    bool khide;
    bool integrity;
    uint32_t khide_mb;
};

/* libxl spells a setting so if the guest has it from a host's policy. */
#define XENVEIL_DEFAULT_PREFIX XENVEIL_PREFIX "default."

extern const char *const xenveil_keys[XENVEIL_NR_KEYS];

/* Text may come from a save file, and goes to a terminal. */
void xenveil_make_printable(char *text);

void xenveil_default_settings(struct xenveil_settings *settings);

bool xenveil_is_setting(const char *arg);

/* Both return the "KEY=VALUE" in @arg, or NULL if it is no such setting. */
const char *xenveil_setting_in(const char *arg);
const char *xenveil_default_in(const char *arg);

/*
 * Applies @arg to @settings if it is a setting.  A faulty one changes nothing,
 * and then this writes @complaint and returns false.
 */
bool xenveil_apply_setting(char complaint[XENVEIL_COMPLAINT_SIZE],
                           struct xenveil_settings *settings, const char *arg);

/*
 * Returns true and writes @complaint if @arg was meant as a setting, but lacks
 * the prefix.  It would go to QEMU, which a PVH guest does not even have.
 */
bool xenveil_is_stray_setting(char complaint[XENVEIL_COMPLAINT_SIZE],
                              const char *arg);

/* Does @arg turn a protection off? */
bool xenveil_setting_is_off(const char *arg);

#endif /* XENVEIL_SETTINGS_H */
