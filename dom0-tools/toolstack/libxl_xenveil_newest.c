/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Pins a guest to one build of the guest kernel.  A config names the kernel,
 * the initrd and the modules' disk in a folder that is a link to the newest
 * build.  A boot follows that link once, so that the three files belong
 * together even during an upgrade.  A restore takes the build from the stream
 * instead, because the guest has the modules' disk mounted.
 *
 * libxl stores the config as it was given, so a reboot follows the link anew.
 */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

#define KERNELS "/usr/lib/xenveil/kernels/"
#define NEWEST  KERNELS "newest/"

/* A build's id is its release, a space, and the digest of its modules' disk. */
#define ID_FILE            "id"
#define RELEASE_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789.+-"

static bool is_newest(const char *path)
{
    return path && !strncmp(path, NEWEST, strlen(NEWEST));
}

bool libxl__xenveil_has_newest_disk(const libxl_domain_config *config)
{
    int i;

    for (i = 0; i < config->num_disks; i++)
        if (is_newest(config->disks[i].pdev_path))
            return true;

    return false;
}

/* Returns NULL if @folder, which ends with a slash, holds no build. */
static const char *read_id(libxl__gc *gc, const char *folder)
{
    void *data = NULL;
    int size = 0;

    if (libxl_read_file_contents(CTX, GCSPRINTF("%s" ID_FILE, folder), &data,
                                 &size))
        return NULL;

    libxl__ptr_add(gc, data);

    return size && size <= LIBXL__XENVEIL_MAX_BUILD_ID
           ? libxl__strndup(gc, data, size) : NULL;
}

/* Returns NULL unless @id starts with a name that is safe in a path. */
static const char *release_in(libxl__gc *gc, const char *id)
{
    size_t length = id ? strspn(id, RELEASE_CHARACTERS) : 0;

    return length && CTYPE(isdigit, id[0]) && id[length] == ' '
           ? libxl__strndup(gc, id, length) : NULL;
}

static void pin_path(libxl__gc *gc, char **path, const char *release)
{
    char *given = *path;

    if (!is_newest(given))
        return;

    *path = libxl__sprintf(NOGC, KERNELS "%s/%s", release,
                           given + strlen(NEWEST));
    free(given);
}

static int pin(libxl__gc *gc, uint32_t domid, libxl_domain_config *config,
               const char *id)
{
    const char *release = release_in(gc, id);
    bool has_disk = libxl__xenveil_has_newest_disk(config);
    libxl__flock *lock;
    int i, rc;

    pin_path(gc, &config->b_info.kernel, release);
    pin_path(gc, &config->b_info.ramdisk, release);
    for (i = 0; i < config->num_disks; i++)
        pin_path(gc, &config->disks[i].pdev_path, release);

    /* Without the disk, a running guest needs no file of its build. */
    if (!has_disk)
        return 0;

    lock = libxl__lock_domain_userdata(gc, domid);
    if (!lock)
        return ERROR_LOCK_FAIL;

    rc = libxl__userdata_store(gc, domid, LIBXL__XENVEIL_BUILD,
                               (const uint8_t *)id, strlen(id));
    libxl__unlock_file(lock);

    return rc;
}

int libxl__xenveil_pin_newest(libxl__gc *gc, uint32_t domid,
                              libxl_domain_config *config)
{
    const char *id;

    if (!is_newest(config->b_info.kernel) &&
        !is_newest(config->b_info.ramdisk) &&
        !libxl__xenveil_has_newest_disk(config))
        return 0;

    id = read_id(gc, NEWEST);
    if (!release_in(gc, id)) {
        LOGD(ERROR, domid, "xenveil: there is no guest kernel in " NEWEST
             "; install xenveil-guest-kernel-RELEASE");
        return ERROR_INVAL;
    }

    return pin(gc, domid, config, id);
}

int libxl__xenveil_check_installed(libxl__gc *gc, uint32_t domid,
                                   const void *saved, size_t size)
{
    const char *id = size ? libxl__strndup(gc, saved, size) : NULL;
    const char *release = release_in(gc, id), *installed;

    if (!release) {
        LOGD(ERROR, domid, "xenveil: the save file does not say which modules "
             "the guest has mounted; restore it with the config that it was "
             "started with");
        return ERROR_INVAL;
    }

    installed = read_id(gc, GCSPRINTF(KERNELS "%s/", release));
    if (installed && !strcmp(installed, id))
        return 0;

    LOGD(ERROR, domid, "xenveil: the guest has the modules of Linux %s "
         "mounted, and this host has %s; install the very package "
         "xenveil-guest-kernel-%s that it was started with", release,
         installed ? "others of that name" : "none", release);

    return ERROR_FAIL;
}

int libxl__xenveil_pin_saved(libxl__gc *gc, uint32_t domid,
                             libxl_domain_config *config, const void *saved,
                             size_t size)
{
    /* A config that names one build's disk is its author's responsibility. */
    if (!libxl__xenveil_has_newest_disk(config))
        return 0;

    return libxl__xenveil_check_installed(gc, domid, saved, size) ?:
           pin(gc, domid, config, libxl__strndup(gc, saved, size));
}
