/* SPDX-License-Identifier: MIT */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "near-miss.h"
#include "settings.h"

#define KEY_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789._"
#define MAX_QUOTED     60

#define STRINGIFY(number) #number
#define DECIMAL(macro)    STRINGIFY(macro)

static const char *after(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

const char *const xenveil_keys[XENVEIL_NR_KEYS] = {
    "kaslr", "khide", "khide_memory", "integrity",
};

void xenveil_make_printable(char *text)
{
    for ( ; *text; text++ )
        if ( *text < ' ' || *text > '~' )
            *text = '?';
}

void xenveil_default_settings(struct xenveil_settings *settings)
{
    *settings = (struct xenveil_settings){
        .khide_mb = XENVEIL_DEFAULT_KHIDE_MB,
    };
}

bool xenveil_is_setting(const char *arg)
{
    return after(arg, XENVEIL_PREFIX);
}

const char *xenveil_default_in(const char *arg)
{
    return after(arg, XENVEIL_DEFAULT_PREFIX);
}

const char *xenveil_setting_in(const char *arg)
{
    return xenveil_default_in(arg) ?: after(arg, XENVEIL_PREFIX);
}

/* Returns NULL, or the remedy for a faulty @setting. */
static const char *apply(struct xenveil_settings *settings, const char *setting)
{
    const char *value;

    if ( (value = after(setting, "kaslr=")) )
    {
        if ( strcmp(value, "off") && strcmp(value, "base") &&
             strcmp(value, "function") )
            return "use kaslr = \"function\", \"base\" or \"off\"";

        settings->kaslr = strcmp(value, "off");
        settings->shuffle = !strcmp(value, "function");
    }
    else if ( (value = after(setting, "khide=")) )
    {
        if ( strcmp(value, "0") && strcmp(value, "1") )
            return "use khide = 1 or 0";

        settings->khide = strcmp(value, "0");
    }
    else if ( (value = after(setting, "khide_memory=")) )
    {
        char *end;
        long mb = strtol(value, &end, 10);

        if ( *end || mb < 1 || mb > XENVEIL_MAX_KHIDE_MB )
            return "use khide_memory = 1 to " DECIMAL(XENVEIL_MAX_KHIDE_MB)
                   " (MiB)";

        settings->khide_mb = mb;
    }
    else if ( (value = after(setting, "integrity=")) )
    {
        if ( strcmp(value, "0") && strcmp(value, "1") )
            return "use integrity = 1 or 0";

        settings->integrity = strcmp(value, "0");
    }
    else
        return "the keys are kaslr, khide, khide_memory and integrity";

    return NULL;
}

bool xenveil_apply_setting(char complaint[XENVEIL_COMPLAINT_SIZE],
                           struct xenveil_settings *settings, const char *arg)
{
    const char *setting = xenveil_setting_in(arg);
    const char *remedy = setting ? apply(settings, setting) : NULL;

    if ( !remedy )
        return true;

    snprintf(complaint, XENVEIL_COMPLAINT_SIZE, "unknown setting \"%.*s\"; %s",
             MAX_QUOTED, setting, remedy);
    xenveil_make_printable(complaint);

    return false;
}

bool xenveil_is_stray_setting(char complaint[XENVEIL_COMPLAINT_SIZE],
                              const char *arg)
{
    size_t length = strspn(arg, KEY_CHARACTERS);
    char name[XENVEIL_MAX_KEY + 1] = "";

    if ( arg[length] != '=' || xenveil_is_setting(arg) )
        return false;

    memcpy(name, arg, length < XENVEIL_MAX_KEY ? length : XENVEIL_MAX_KEY);
    if ( !xenveil_near_miss(name) )
        return false;

    snprintf(complaint, XENVEIL_COMPLAINT_SIZE,
             "\"%.*s=\" is no setting; write xenveil.kaslr=, xenveil.khide=, "
             "xenveil.khide_memory= or xenveil.integrity=", MAX_QUOTED, name);

    return true;
}

bool xenveil_setting_is_off(const char *arg)
{
    const char *setting = xenveil_setting_in(arg) ?: "";

    return !strcmp(setting, "kaslr=off") || !strcmp(setting, "khide=0") ||
           !strcmp(setting, "integrity=0");
}
