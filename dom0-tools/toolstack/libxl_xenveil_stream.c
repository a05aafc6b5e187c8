/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * The stream record that carries a guest's protection through save, restore
 * and migration: a header, the layout record, KHide's state, the id of the
 * kernel's build, and a checksum.
 * libxenguest reads memory through foreign maps, which show filler in place of
 * hidden code, so the code has to travel in this record.
 */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

#include <zlib.h>

#include <xenguest_xenveil.h>

#define RECORD_VERSION  3
/* A real record has a few hundred bytes. Parsing takes quadratic time. */
#define MAX_LAYOUT_SIZE (4U << 10)

typedef struct {
    uint32_t version;
    uint32_t layout_size;
    uint32_t khide_size;
    uint32_t build_size;        /* from version 3 on */
} record_header;

static size_t header_size(const record_header *header)
{
    return header->version >= 3 ? sizeof(*header)
                                : offsetof(record_header, build_size);
}

/* The last bytes of the record, from version 2 on. */
typedef uint32_t record_checksum;

static bool has_checksum(const record_header *header)
{
    return header->version >= 2;
}

/* The record pads itself, as the checksum would miss the stream's padding. */
static uint64_t record_length(const record_header *header)
{
    uint64_t length = header_size(header) + (uint64_t)header->layout_size +
                      header->khide_size + header->build_size;

    return has_checksum(header) ?
           ROUNDUP(length + sizeof(record_checksum), REC_ALIGN_ORDER) : length;
}

static record_checksum checksum_of(const void *body, uint32_t length)
{
    return crc32(0, body, length - sizeof(record_checksum));
}

static bool is_intact(const record_header *header, const void *body,
                      uint32_t length)
{
    record_checksum stored;

    if (!header->version || header->layout_size > MAX_LAYOUT_SIZE ||
        header->build_size > LIBXL__XENVEIL_MAX_BUILD_ID ||
        length != record_length(header))
        return false;
    if (header->layout_size &&
        !libxl__xenveil_is_json(body + header_size(header),
                                header->layout_size))
        return false;
    if (!has_checksum(header))
        return true;

    memcpy(&stored, body + length - sizeof(stored), sizeof(stored));
    return stored == checksum_of(body, length);
}

/* What is in force for a domain. */
typedef struct {
    uint8_t *layout, *build;
    int layout_size, build_size;
    struct xen_khide_status khide;
} protection;

static int find_protection(libxl__gc *gc, uint32_t domid, protection *out)
{
    struct xen_khide_op op = {};
    int rc;

    /* This toolstack also runs plain guests on stock Xen. */
    if (xc_khide_op(CTX->xch, domid, XEN_KHIDE_status, &op) &&
        errno != ENOSYS) {
        LOGED(ERROR, domid, "xenveil: cannot read KHide's state");
        return ERROR_FAIL;
    }

    *out = (protection){ .khide = op.u.status };
    rc = libxl__userdata_retrieve(gc, domid, LIBXL__XENVEIL_LAYOUT,
                                  &out->layout, &out->layout_size);
    libxl__ptr_add(gc, out->layout);
    if (rc)
        return rc;

    rc = libxl__userdata_retrieve(gc, domid, LIBXL__XENVEIL_BUILD,
                                  &out->build, &out->build_size);
    libxl__ptr_add(gc, out->build);

    return rc;
}

static bool is_protected(const protection *found)
{
    return found->layout_size || found->build_size ||
           found->khide.state != XEN_KHIDE_STATE_off;
}

int libxl__xenveil_begin_save(libxl__gc *gc,
                              const libxl__domain_save_state *dss)
{
    protection found;
    struct stat st;
    int rc = find_protection(gc, dss->domid, &found);

    if (rc || !is_protected(&found))
        return rc;

    if (dss->checkpointed_stream != LIBXL_CHECKPOINTED_STREAM_NONE) {
        LOGD(ERROR, dss->domid, "xenveil: Remus and COLO do not carry kaslr, "
             "khide or the modules' disk; use xl save or xl migrate");
        return ERROR_INVAL;
    }

    if (fstat(dss->fd, &st) ||
        (S_ISREG(st.st_mode) && (st.st_mode & 077) && fchmod(dss->fd, 0600))) {
        LOGED(ERROR, dss->domid, "xenveil: the save file would hold the "
              "guest's code and layout; save where it can have mode 0600");
        return ERROR_FAIL;
    }

    /* The guest had better keep running than become a file that is refused. */
    return !S_ISREG(st.st_mode) || !found.build_size ? 0 :
           libxl__xenveil_check_installed(gc, dss->domid, found.build,
                                          found.build_size);
}

int libxl__xenveil_save(libxl__gc *gc, uint32_t domid, void **body,
                        uint32_t *length)
{
    record_header header = {};
    record_checksum checksum;
    protection found;
    void *khide = NULL;
    size_t khide_size = 0;
    uint8_t *out;
    int rc = find_protection(gc, domid, &found);

    *length = 0;
    if (rc || !is_protected(&found))
        return rc;

    if (found.khide.state != XEN_KHIDE_STATE_off &&
        xc_khide_save(CTX->xch, domid, &khide, &khide_size)) {
        LOGED(ERROR, domid, "xenveil: cannot export the hidden code");
        return ERROR_FAIL;
    }

    /* Version 2 lets a guest without a build migrate to an older host. */
    header.version = found.build_size ? RECORD_VERSION : 2;
    header.build_size = found.build_size;
    header.layout_size = found.layout_size;
    header.khide_size = khide_size;
    *length = record_length(&header);
    *body = out = libxl__zalloc(NOGC, *length);

    out = mempcpy(out, &header, header_size(&header));
    if (found.layout_size)
        out = mempcpy(out, found.layout, found.layout_size);
    if (khide)
        out = mempcpy(out, khide, khide_size);
    if (found.build_size)
        memcpy(out, found.build, found.build_size);
    free(khide);

    checksum = checksum_of(*body, *length);
    memcpy(*body + *length - sizeof(checksum), &checksum, sizeof(checksum));

    return 0;
}

static int restore_khide(libxl__gc *gc, uint32_t domid, const void *state,
                         size_t size)
{
    if (!xc_khide_restore(CTX->xch, domid, state, size))
        return 0;

    if (errno == ENOSPC)
        LOGD(ERROR, domid, "xenveil: the saved code exceeds khide_memory; "
             "raise it in the config");
    else
        LOGED(ERROR, domid, "xenveil: the saved code cannot be hidden again; "
              "check the host's free memory, and that the file is intact");

    return ERROR_FAIL;
}

/* Xen was told of integrity before the stream came, and cannot take it back. */
static int check_integrity(libxl__gc *gc, uint32_t domid, bool asked,
                           const void *state, size_t size)
{
    if (asked == xc_khide_saved_integrity(state, size))
        return 0;

    if (asked)
        LOGD(ERROR, domid, "xenveil: the guest was saved without integrity, "
             "which only a boot can add; restore it with integrity = 0");
    else
        LOGD(ERROR, domid, "xenveil: the guest was saved with integrity, "
             "which only a boot can drop; restore it with integrity = 1");

    return ERROR_INVAL;
}

int libxl__xenveil_restore(libxl__gc *gc, libxl__domain_create_state *dcs,
                           const void *body, uint32_t length)
{
    const uint32_t domid = dcs->guest_domid;
    const struct xenveil_settings asked =
        libxl__xenveil_settings_of(&dcs->guest_config->b_info);
    const uint8_t *layout;
    record_header header = {};
    int rc;

    if (length >= sizeof(header.version))
        memcpy(&header.version, body, sizeof(header.version));
    if (length >= header_size(&header))
        memcpy(&header, body, header_size(&header));

    if (header.version > RECORD_VERSION) {
        LOGD(ERROR, domid, "xenveil: the guest was saved in format %"PRIu32
             ", which is newer than this host's; upgrade xenveil here, or "
             "restore from another copy if this one is corrupt",
             header.version);
        return ERROR_FAIL;
    }

    if (!is_intact(&header, body, length)) {
        LOGD(ERROR, domid, "xenveil: the saved protection is corrupt; "
             "restore from another copy");
        return ERROR_FAIL;
    }

    /* Repeated records could push earlier boots out of the layout history. */
    if (dcs->build_state.xenveil_restored) {
        LOGD(ERROR, domid, "xenveil: the saved protection is corrupt, as it "
             "comes twice; restore from another copy");
        return ERROR_FAIL;
    }
    dcs->build_state.xenveil_restored = true;

    if (header.khide_size && !asked.khide) {
        LOGD(ERROR, domid, "xenveil: the guest was saved with its code "
             "hidden; restore it with khide = 1");
        return ERROR_INVAL;
    }

    layout = (const uint8_t *)body + header_size(&header);
    rc = !header.khide_size ? 0 :
         check_integrity(gc, domid, asked.integrity,
                         layout + header.layout_size, header.khide_size);
    if (rc)
        return rc;

    rc = libxl__xenveil_pin_saved(gc, domid, dcs->guest_config,
                                  layout + header.layout_size +
                                  header.khide_size, header.build_size);
    if (rc)
        return rc;

    rc = !header.layout_size ? 0 :
         libxl__xenveil_store_layout(gc, domid, &dcs->guest_config->b_info,
                                     layout, header.layout_size);
    if (rc || !header.khide_size)
        return rc;

    dcs->build_state.khide_restored = true;

    return restore_khide(gc, domid, layout + header.layout_size,
                         header.khide_size);
}

int libxl__xenveil_end_restore(libxl__gc *gc,
                               const libxl__domain_create_state *dcs)
{
    struct xenveil_settings asked =
        libxl__xenveil_settings_of(&dcs->guest_config->b_info);
    const char *missing = NULL;
    protection found;
    int rc;

    /* If the stream had our record, no disk stands for the newest any more. */
    rc = libxl__xenveil_pin_saved(gc, dcs->guest_domid, dcs->guest_config,
                                  NULL, 0);
    if (rc || (!asked.kaslr && !asked.khide))
        return rc;

    rc = find_protection(gc, dcs->guest_domid, &found);
    if (rc)
        return rc;

    if (asked.kaslr && !found.layout_size)
        missing = "kaslr";
    else if (asked.shuffle &&
             !libxl__xenveil_is_shuffled(gc, found.layout, found.layout_size))
        missing = "kaslr = \"function\"";
    else if (asked.khide && !dcs->build_state.khide_restored)
        missing = "khide";

    if (missing)
        LOGD(ERROR, dcs->guest_domid, "xenveil: the guest was saved without "
             "%s, which only a boot can add; restore it without that key",
             missing);

    return missing ? ERROR_INVAL : 0;
}
