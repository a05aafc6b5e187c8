/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Keeps layout records.  A domain's own is userdata, which goes away with it.
 * A copy goes into a history under each of the guest's names, since a crash is
 * looked into when the domain is gone.  docs/kaslr.md has the format.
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
#define OUTGOING "--migratedaway"

/* What a line of the history says, besides the guest's name. */
typedef struct {
    long long domid, time;
    const char *kernel;         /* percent-encoded */
    const libxl__json_object *layout;
} boot_entry;

bool libxl__xenveil_is_json(const void *text, size_t size)
{
    yajl_handle parser = yajl_alloc(NULL, NULL, NULL);
    bool valid;

    if (!parser)
        return false;

    valid = yajl_parse(parser, text, size) == yajl_status_ok &&
            yajl_complete_parse(parser) == yajl_status_ok;
    yajl_free(parser);

    return valid;
}

/*
 * Returns NULL unless @text is one JSON value.  libxl's parser alone would
 * allow more text after the value, and would log a part of a faulty record.
 */
static const libxl__json_object *parse(libxl__gc *gc, const char *text,
                                       size_t size)
{
    return size && libxl__xenveil_is_json(text, size)
           ? libxl__json_parse(gc, libxl__strndup(gc, text, size)) : NULL;
}

static const char *string_field(const libxl__json_object *map, const char *key)
{
    return libxl__json_object_get_string(
        libxl__json_map_get(key, map, JSON_STRING));
}

/* Returns -1 if there is no such number. */
static long long integer_field(const libxl__json_object *map, const char *key)
{
    return libxl__json_object_get_integer(
        libxl__json_map_get(key, map, JSON_INTEGER));
}

bool libxl__xenveil_is_shuffled(libxl__gc *gc, const void *record, int size)
{
    const char *mode = string_field(parse(gc, record, size), "mode");

    return mode && !strcmp(mode, "function");
}

/* Percent-encoding makes any bytes fit for a file's name, and for JSON. */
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

static void cut_suffix(char *name, const char *suffix)
{
    size_t length = strlen(name), cut = strlen(suffix);

    if (length > cut && !strcmp(name + length - cut, suffix))
        name[length - cut] = '\0';
}

static char *guest_name(libxl__gc *gc, const char *domain_name)
{
    char *name = libxl__strdup(gc, domain_name ?: "");

    cut_suffix(name, INCOMING);
    cut_suffix(name, OUTGOING);

    return encode(gc, name);
}

/* Returns the history's last whole lines, one fewer than it may hold. */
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

static const char *history_path(libxl__gc *gc, const char *name)
{
    return GCSPRINTF(HISTORY_DIR "/%.*s.jsonl", MAX_FILE_NAME, name);
}

static boot_entry describe_boot(libxl__gc *gc, uint32_t domid,
                                const char *kernel,
                                const libxl__json_object *layout)
{
    char *absolute = kernel ? realpath(kernel, NULL) : NULL;

    libxl__ptr_add(gc, absolute);

    return (boot_entry){
        domid, time(NULL), encode(gc, absolute ?: ""), layout
    };
}

/* Returns NULL if the layout, which a save file may supply, is too deep. */
static const char *format_line(libxl__gc *gc, const char *name,
                               const boot_entry *boot)
{
    /* libxl_yajl_gen_alloc() would spread the text over many lines. */
    yajl_gen gen = yajl_gen_alloc(NULL);
    const unsigned char *text;
    const char *line = NULL;
    size_t length;

    if (!gen)
        return NULL;

    if (boot->layout && !yajl_gen_map_open(gen) &&
        !libxl__yajl_gen_asciiz(gen, "version") &&
        !yajl_gen_integer(gen, HISTORY_VERSION) &&
        !libxl__yajl_gen_asciiz(gen, "name") &&
        !libxl__yajl_gen_asciiz(gen, name) &&
        !libxl__yajl_gen_asciiz(gen, "domid") &&
        !yajl_gen_integer(gen, boot->domid) &&
        !libxl__yajl_gen_asciiz(gen, "time") &&
        !yajl_gen_integer(gen, boot->time) &&
        !libxl__yajl_gen_asciiz(gen, "kernel") &&
        !libxl__yajl_gen_asciiz(gen, boot->kernel) &&
        !libxl__yajl_gen_asciiz(gen, "layout") &&
        !libxl__json_object_to_yajl_gen(gc, gen, boot->layout) &&
        !yajl_gen_map_close(gen) && !yajl_gen_get_buf(gen, &text, &length))
        line = libxl__strndup(gc, (const char *)text, length);

    yajl_gen_free(gen);

    return line;
}

/* A failure stops no guest, as the history serves only to read its crashes. */
static void add_to_history(libxl__gc *gc, const char *name,
                           const boot_entry *boot)
{
    const char *path = history_path(gc, name), *history;
    const char *line = format_line(gc, name, boot);

    if (!line)
        LOGD(WARN, boot->domid, "xenveil: the layout record is corrupt, so "
             "symbolize will not know this boot; reboot the guest");
    else if ((mkdir(STATE_DIR, 0755) && errno != EEXIST) ||
             (mkdir(HISTORY_DIR, 0700) && errno != EEXIST) ||
             !(history = read_history(gc, path)) ||
             !replace_file(gc, path, GCSPRINTF("%s%s\n", history, line)))
        LOGED(WARN, boot->domid, "xenveil: symbolize will know this boot only "
              "while the domain exists; make " HISTORY_DIR " writable, and "
              "check that it has room");
}

int libxl__xenveil_store_layout(libxl__gc *gc, uint32_t domid,
                                const libxl_domain_build_info *info,
                                const void *record, int size)
{
    libxl__flock *lock = libxl__lock_domain_userdata(gc, domid);
    boot_entry boot;
    int rc;

    if (!lock)
        return ERROR_LOCK_FAIL;

    rc = libxl__userdata_store(gc, domid, LIBXL__XENVEIL_LAYOUT, record, size);
    libxl__unlock_file(lock);
    if (rc)
        return rc;

    boot = describe_boot(gc, domid, info->kernel, parse(gc, record, size));
    add_to_history(gc, guest_name(gc, libxl__domid_to_name(gc, domid)), &boot);

    return 0;
}

/*
 * Does the history of @name end in a line with @boot's domain and layout?  If
 * so, this takes that line's time and kernel into @boot.
 */
static bool find_last_boot(libxl__gc *gc, const char *name, boot_entry *boot)
{
    const char *history = read_history(gc, history_path(gc, name)), *line;
    const libxl__json_object *entry, *layout;

    if (!history || !*history)
        return false;

    line = memrchr(history, '\n', strlen(history) - 1) ?: history;
    entry = parse(gc, line, strlen(line));
    layout = libxl__json_map_get("layout", entry, JSON_ANY);
    if (!layout || !string_field(entry, "kernel") ||
        integer_field(entry, "domid") != boot->domid ||
        strcmp(JSON(layout), JSON(boot->layout)))
        return false;

    boot->time = integer_field(entry, "time");
    boot->kernel = string_field(entry, "kernel");

    return true;
}

void libxl__xenveil_renamed(libxl__gc *gc, uint32_t domid, const char *former)
{
    const char *name = guest_name(gc, libxl__domid_to_name(gc, domid));
    boot_entry boot;
    uint8_t *data = NULL;
    int size = 0;

    /* A migration only adds or removes a suffix, which is no new name. */
    former = guest_name(gc, former);
    if (!strcmp(name, former))
        return;

    /* The file is replaced atomically, so a reader needs no lock. */
    if (libxl__userdata_retrieve(gc, domid, LIBXL__XENVEIL_LAYOUT, &data,
                                 &size) || !size)
        return;

    libxl__ptr_add(gc, data);
    boot = describe_boot(gc, domid, NULL, parse(gc, (const char *)data, size));
    if (find_last_boot(gc, name, &boot))
        return;

    /* The former line knows when the guest started, and from which file. */
    find_last_boot(gc, former, &boot);
    add_to_history(gc, name, &boot);
}
