/* SPDX-License-Identifier: MIT */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <errno.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "host-policy.h"

#define BLANKS      " \t\r"
#define UTF8_BOM    "\xef\xbb\xbf"

/* xl adds this to the name of a guest that is arriving. */
#define INCOMING "--incoming"

struct parser {
    char *complaint;
    struct xenveil_policy *policy;
    const char *name;
    unsigned int line;
};

/* Always returns false.  @line is 0 for a fault of the whole file. */
static bool __attribute__((format(printf, 4, 5)))
complain(char *complaint, const char *path, unsigned int line,
         const char *format, ...)
{
    va_list args;
    int used = snprintf(complaint, XENVEIL_POLICY_COMPLAINT_SIZE,
                        line ? "%.*s:%u: " : "%.*s: ", XENVEIL_MAX_POLICY_PATH,
                        path, line);

    va_start(args, format);
    vsnprintf(complaint + used, XENVEIL_POLICY_COMPLAINT_SIZE - used, format,
              args);
    va_end(args);
    xenveil_make_printable(complaint);

    return false;
}

#define FAULT(parser, ...) \
    complain((parser)->complaint, (parser)->policy->path, (parser)->line, \
             __VA_ARGS__)

/* Cuts the blanks off both ends. */
static char *trim(char *text)
{
    char *end;

    text += strspn(text, BLANKS);
    for ( end = strchr(text, '\0'); end > text && strchr(BLANKS, end[-1]); )
        *--end = '\0';

    return text;
}

static bool read_default(struct parser *parser, unsigned int key,
                         const char *value)
{
    char setting[XENVEIL_COMPLAINT_SIZE], complaint[XENVEIL_COMPLAINT_SIZE];
    struct xenveil_settings settings = {};

    snprintf(setting, sizeof(setting), XENVEIL_DEFAULT_PREFIX "%s=%s",
             xenveil_keys[key], value);
    if ( !xenveil_apply_setting(complaint, &settings, setting) )
        return FAULT(parser, "%s", complaint);

    if ( strlen(setting) >= XENVEIL_MAX_DEFAULT )
        return FAULT(parser, "the value is padded; write it plainly");

    /* Off is what a guest gets anyway. */
    if ( !xenveil_setting_is_off(setting) )
        strcpy(parser->policy->defaults[key], setting);

    return true;
}

static bool read_required(struct parser *parser, char *list)
{
    struct xenveil_settings *required = &parser->policy->required;
    char *layer, *rest;

    for ( ; (layer = strtok_r(list, "," BLANKS, &rest)); list = NULL )
        if ( !strcmp(layer, "kaslr") )
            required->kaslr = true;
        else if ( !strcmp(layer, "fgkaslr") )
            required->kaslr = required->shuffle = true;
        else if ( !strcmp(layer, "khide") )
            required->khide = true;
        else if ( !strcmp(layer, "integrity") )
            required->khide = required->integrity = true;
        else
            return FAULT(parser, "a host cannot require \"%.60s\"; choose from "
                         "kaslr, fgkaslr, khide and integrity, and put a "
                         "guest's own layers in its xenveil.require=", layer);

    return true;
}

static bool read_exempt(struct parser *parser, char *list)
{
    char *pattern;

    while ( (pattern = strsep(&list, ",")) )
        if ( *(pattern = trim(pattern)) && !fnmatch(pattern, parser->name, 0) )
            parser->policy->exempt = true;

    return true;
}

static const char *key_name(unsigned int key)
{
    return key < XENVEIL_NR_KEYS ? xenveil_keys[key] :
           key == XENVEIL_KEY_REQUIRE ? "require" : "exempt";
}

/* Returns the value that @text starts with, or NULL after a complaint. */
static char *read_value(struct parser *parser, char *text)
{
    char *end;

    if ( *text != '"' && *text != '\'' )
    {
        text[strcspn(text, "#")] = '\0';
        if ( *(text = trim(text)) && !strpbrk(text, "\"'=;\xe2") &&
             *text != '[' )
            return text;

        FAULT(parser, "write one value, in plain quotes; a list has commas "
              "within them");
        return NULL;
    }

    end = strchr(text + 1, *text);
    if ( !end )
    {
        FAULT(parser, "the quote is not closed; close it on the same line");
        return NULL;
    }

    *end++ = '\0';
    end += strspn(end, BLANKS);
    if ( *end && *end != '#' )
    {
        FAULT(parser, "text follows the value; put it within the quotes, or "
              "after a #");
        return NULL;
    }

    return text + 1;
}

static bool read_line(struct parser *parser, char *line)
{
    unsigned int key, *lines = parser->policy->lines;
    char *value;

    line = trim(line);
    if ( strchr(line, '\r') )
        return FAULT(parser, "a line ends with CR alone; save the file with LF "
                     "or CRLF");

    if ( !*line || *line == '#' )
        return true;

    value = strchr(line, '=');
    if ( !value )
        return FAULT(parser, "there is no \"=\"; write key = value, or start a "
                     "comment with #");

    *value++ = '\0';
    line = trim(line);
    for ( key = 0; strcmp(line, key_name(key)); )
        if ( ++key == XENVEIL_POLICY_KEYS )
            return FAULT(parser, "there is no key \"%.60s\"; the keys are "
                         "kaslr, khide, khide_memory, integrity, require and "
                         "exempt", line);

    /* If the last one won, a second require could drop a layer unnoticed. */
    if ( lines[key] )
        return FAULT(parser, "line %u has %s already; keep one of them",
                     lines[key], line);
    lines[key] = parser->line;

    value = read_value(parser, trim(value));

    return value && (key < XENVEIL_NR_KEYS ? read_default(parser, key, value) :
                     key == XENVEIL_KEY_REQUIRE ? read_required(parser, value)
                                                : read_exempt(parser, value));
}

bool xenveil_parse_policy(char complaint[XENVEIL_POLICY_COMPLAINT_SIZE],
                          struct xenveil_policy *policy, const char *path,
                          const char *text, size_t size, const char *name)
{
    struct parser parser = { .complaint = complaint, .policy = policy };
    size_t length = strlen(name), suffix = strlen(INCOMING);
    char *copy, *rest, *guest;
    bool valid = true;

    *policy = (struct xenveil_policy){};
    snprintf(policy->path, sizeof(policy->path), "%s", path);

    if ( size > XENVEIL_MAX_POLICY )
        return FAULT(&parser, "it is over the limit of %u KiB; use * in the "
                     "names of exempt guests", XENVEIL_MAX_POLICY >> 10);

    if ( memchr(text, '\0', size) )
        return FAULT(&parser, "it has NUL bytes, as UTF-16 does; save it as "
                     "UTF-8");

    if ( length > suffix && !strcmp(name + length - suffix, INCOMING) )
        length -= suffix;
    parser.name = guest = strndup(name, length);
    rest = copy = strndup(text, size);
    if ( !guest || !copy )
        valid = FAULT(&parser, "there is no memory to read it; free some");
    else if ( !strncmp(rest, UTF8_BOM, strlen(UTF8_BOM)) )
        rest += strlen(UTF8_BOM);

    for ( parser.line = 1; valid && rest; parser.line++ )
        valid = read_line(&parser, strsep(&rest, "\n"));

    free(guest);
    free(copy);

    if ( policy->exempt )
    {
        memset(policy->defaults, 0, sizeof(policy->defaults));
        policy->required = (struct xenveil_settings){};
    }

    return valid;
}

bool xenveil_read_policy(char complaint[XENVEIL_POLICY_COMPLAINT_SIZE],
                         struct xenveil_policy *policy, const char *name)
{
    const char *named = secure_getenv(XENVEIL_POLICY_VARIABLE);
    const char *path = named && *named ? named : XENVEIL_POLICY_PATH;
    char *text = NULL;
    struct stat st;
    size_t size = 0;
    FILE *file;
    bool valid;

    /* A link that leads nowhere, or a name that was given, means a policy. */
    *policy = (struct xenveil_policy){};
    if ( path != named && lstat(path, &st) && errno == ENOENT )
        return true;

    file = fopen(path, "re");
    if ( file && (text = malloc(XENVEIL_MAX_POLICY + 1)) )
        size = fread(text, 1, XENVEIL_MAX_POLICY + 1, file);

    if ( !text || ferror(file) )
        valid = complain(complaint, path, 0, "it cannot be read (%s); mend it, "
                         "or remove it", strerror(errno));
    else
        valid = xenveil_parse_policy(complaint, policy, path, text, size, name);

    free(text);
    if ( file )
        fclose(file);

    return valid;
}

/* The guest's own settings come last, so that they win over the defaults. */
static bool gets_khide(const struct xenveil_policy *policy, char *const *args)
{
    char ignored[XENVEIL_COMPLAINT_SIZE];
    struct xenveil_settings settings = {};
    unsigned int key;

    for ( key = 0; key < XENVEIL_NR_KEYS; key++ )
        xenveil_apply_setting(ignored, &settings, policy->defaults[key]);
    for ( ; args && *args; args++ )
        xenveil_apply_setting(ignored, &settings, *args);

    return settings.khide;
}

const char *xenveil_policy_default(const struct xenveil_policy *policy,
                                   unsigned int key, char *const *args)
{
    size_t length = strlen(xenveil_keys[key]);
    const char *own;

    if ( !strcmp(xenveil_keys[key], "integrity") && !gets_khide(policy, args) )
        return NULL;

    for ( ; args && *args; args++ )
        if ( (own = xenveil_setting_in(*args)) &&
             !strncmp(own, xenveil_keys[key], length) && own[length] == '=' )
            return NULL;

    return *policy->defaults[key] ? policy->defaults[key] : NULL;
}

bool xenveil_meets_policy(char complaint[XENVEIL_POLICY_COMPLAINT_SIZE],
                          const struct xenveil_policy *policy,
                          const struct xenveil_settings *settings)
{
    const struct xenveil_settings *required = &policy->required;
    const char *layer, *key;

    if ( required->shuffle && !settings->shuffle )
        layer = "fgkaslr", key = "kaslr = \"function\"";
    else if ( required->kaslr && !settings->kaslr )
        layer = "kaslr", key = "kaslr = \"base\"";
    else if ( required->khide && !settings->khide )
        layer = "khide", key = "khide = 1";
    else if ( required->integrity && !settings->integrity )
        layer = "integrity", key = "integrity = 1";
    else
        return true;

    return complain(complaint, policy->path, policy->lines[XENVEIL_KEY_REQUIRE],
                    "this host requires %s; give the guest %s, or add its name "
                    "to exempt", layer, key);
}
