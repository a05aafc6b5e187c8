/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Keeps layout records.  A domain's own is userdata, which goes away with it.
 * A copy goes into a history under the guest's name, since a crash is looked
 * into when the domain is gone.  docs/kaslr.md has the format.
 */

#include "libxl_osdeps.h" /* must come before any other headers */

#include "libxl_internal.h"
#include "libxl_xenveil.h"

#define STATE_DIR       "/var/lib/xenveil"
#define HISTORY_DIR     STATE_DIR "/layouts"
#define HISTORY_VERSION 1
#define HISTORY_BOOTS   100
#define MAX_FILE_NAME   200

/* What xl calls a guest while it is being migrated. */
#define INCOMING "--incoming"

/* Percent-encoded text is safe both as a file's name and in JSON. */
static char *encode(libxl__gc *gc, const char *text)
{
    char *encoded = libxl__zalloc(gc, 3 * strlen(text) + 1), *out = encoded;

    for (; *text; text++) {
        if ((*text > 0 && CTYPE(isalnum, *text)) || *text == '-' ||
            *text == '_')
            *out++ = *text;
        else
            out += sprintf(out, "%%%02X", (uint8_t)*text);
    }

    return encoded;
}

static char *guest_name(libxl__gc *gc, uint32_t domid)
{
    char *name = libxl__strdup(gc, libxl__domid_to_name(gc, domid) ?: "");
    size_t length = strlen(name);

    if (length > strlen(INCOMING) &&
        !strcmp(name + length - strlen(INCOMING), INCOMING))
        name[length - strlen(INCOMING)] = '\0';

    return encode(gc, name);
}

/* A restored record is whatever the save file held. */
static char *one_line(libxl__gc *gc, const char *record, int size)
{
    char *line = libxl__zalloc(gc, size + 1);
    int i;

    for (i = 0; i < size; i++)
        line[i] = record[i] < ' ' ? ' ' : record[i];

    return line;
}

/* The last lines of the history, with room for one more. */
static const char *read_history(libxl__gc *gc, const char *path)
{
    void *data = NULL;
    int size = 0, lines = 0, at;
    const char *text;
    int e = libxl_read_file_contents(CTX, path, &data, &size);

    if (e)
        return e == ENOENT ? "" : NULL;

    libxl__ptr_add(gc, data);
    text = data;

    while (size && text[size - 1] != '\n')
        size--;
    for (at = size; at; at--)
        if (text[at - 1] == '\n' && ++lines == HISTORY_BOOTS)
            break;

    return size ? libxl__strndup(gc, text + at, size - at) : "";
}

static bool replace_file(libxl__gc *gc, const char *path, const char *text)
{
    char *partial = GCSPRINTF("%s.XXXXXX", path);
    int fd = mkostemp(partial, O_CLOEXEC);
    bool failed;

    if (fd < 0)
        return false;

    failed = libxl_write_exactly(CTX, fd, text, strlen(text), "layouts", path);
    if (close(fd) || failed || rename(partial, path)) {
        unlink(partial);
        return false;
    }

    return true;
}

static int add_to_history(libxl__gc *gc, uint32_t domid, const char *kernel,
                          const char *record)
{
    const char *name = guest_name(gc, domid);
    const char *path = GCSPRINTF(HISTORY_DIR "/%.*s.jsonl",
                                 MAX_FILE_NAME, name);
    char *absolute = kernel ? realpath(kernel, NULL) : NULL;
    const char *history, *boot;

    libxl__ptr_add(gc, absolute);
    boot = GCSPRINTF("{\"version\": %d, \"name\": \"%s\", \"domid\": %"PRIu32
                     ", \"time\": %lld, \"kernel\": \"%s\", \"layout\": %s}\n",
                     HISTORY_VERSION, name, domid, (long long)time(NULL),
                     encode(gc, absolute ?: ""), record);

    if ((mkdir(STATE_DIR, 0755) && errno != EEXIST) ||
        (mkdir(HISTORY_DIR, 0700) && errno != EEXIST) ||
        !(history = read_history(gc, path)) ||
        !replace_file(gc, path, GCSPRINTF("%s%s", history, boot))) {
        LOGED(ERROR, domid, "xenveil: cannot keep the layout record; make "
              HISTORY_DIR " writable, and check that it has room");
        return ERROR_FAIL;
    }

    return 0;
}

int libxl__xenveil_store_layout(libxl__gc *gc, uint32_t domid,
                                const libxl_domain_build_info *info,
                                const void *record, int size)
{
    libxl__flock *lock = libxl__lock_domain_userdata(gc, domid);
    int rc;

    if (!lock)
        return ERROR_LOCK_FAIL;

    rc = libxl__userdata_store(gc, domid, LIBXL__XENVEIL_LAYOUT, record, size);
    libxl__unlock_file(lock);

    return rc ?: add_to_history(gc, domid, info->kernel,
                                one_line(gc, record, size));
}
