/* SPDX-License-Identifier: MIT */
/* Reads xenveil.require= as Linux does, and holds it against the guest. */

#include <stdio.h>
#include <string.h>

#include "require.h"
#include "xenveil-note.h"

#define LACKS(option) \
    "the kernel lacks it; boot xenveil's guest kernel (CONFIG_XENVEIL_" \
    option "=y)"

static const struct {
    const char *name;
    uint32_t declared;          /* its bit in the kernel's note */
    const char *undeclared, *switch_off;
} layers[KASLR_LAYERS] = {
    { "kaslr", 0, NULL, "its command line has nokaslr; remove that" },
    { "fgkaslr", XENVEIL_LAYER_FGKASLR, LACKS("FGKASLR"), NULL },
    { "diversity", XENVEIL_LAYER_DIVERSITY, LACKS("DIVERSITY"), NULL },
    { "khide", XENVEIL_LAYER_KHIDE, LACKS("KHIDE"), NULL },
    { "lazarus", XENVEIL_LAYER_LAZARUS, LACKS("LAZARUS"),
      "its command line has lazarus=off; remove that" },
    { "flare", XENVEIL_LAYER_FLARE, LACKS("FLARE"),
      "its command line has flare=off; remove that" },
    { "adelie", XENVEIL_LAYER_ADELIE, LACKS("ADELIE"),
      "its command line has adelie.period_ms=0; remove that" },
    { "integrity", XENVEIL_LAYER_INTEGRITY, LACKS("INTEGRITY"), NULL },
};

/* To Linux, Latin-1's no-break space is a space too. */
static bool is_space(char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r') || (unsigned char)c == 0xa0;
}

/* Splits off a parameter as Linux's next_arg() does, and returns its name. */
static char *next_parameter(char **rest, char **value)
{
    char *name = *rest, *end, *p;
    bool quoted = false;

    for ( end = name; *end && (quoted || !is_space(*end)); end++ )
        quoted ^= *end == '"';
    *rest = end + !!*end;
    *end = '\0';

    quoted = *name == '"';
    name += quoted;
    *value = strchr(name, '=');
    if ( *value )
    {
        *(*value)++ = '\0';
        quoted |= **value == '"';
        *value += **value == '"';
    }
    if ( quoted && end[-1] == '"' )
        end[-1] = '\0';

    /* Linux takes "-" for "_" in the name of a parameter. */
    for ( p = name; *value && (p = strchr(p, '-')); )
        *p = '_';

    return name;
}

static void read_required(struct kaslr_demands *demands, const char *list)
{
    while ( *(list += strspn(list, ",")) )
    {
        size_t i, length = strcspn(list, ",");

        for ( i = 0; i < KASLR_LAYERS; i++ )
            if ( !strncmp(list, layers[i].name, length) &&
                 !layers[i].name[length] )
                break;

        if ( i < KASLR_LAYERS )
            demands->required[i] = true;
        else if ( !*demands->unknown )
            /* The guest writes its boot menu, and this goes to a terminal. */
            for ( i = 0; i < length && i < sizeof(demands->unknown) - 1; i++ )
                demands->unknown[i] = list[i] >= ' ' && list[i] <= '~'
                                      ? list[i] : '?';

        demands->any = true;
        list += length;
    }
}

/* Like Linux's kstrtobool(), this reads only the first letter or two. */
static void read_switch(bool *off, const char *value)
{
    if ( strspn(value, "oO") == 1 )
    {
        if ( strspn(value + 1, "nNfF") )
            *off = strspn(value + 1, "fF");
    }
    else if ( strspn(value, "yYtT1nNfF0") )
        *off = strspn(value, "nNfF0");
}

void kaslr_read_demands(struct kaslr_demands *demands, const char *cmdline)
{
    char copy[KASLR_MAX_CMDLINE + 1] = "", *rest = copy;
    bool *off = demands->switched_off;
    struct kaslr_memory memory = {};

    *demands = (struct kaslr_demands){};
    strncat(copy, cmdline, KASLR_MAX_CMDLINE);

    /* The decompressor reads "nokaslr", and knows neither "--" nor quotes. */
    off[KASLR_LAYER_KASLR] =
        kaslr_apply_cmdline(&memory, copy) == KASLR_NOKASLR;

    while ( *rest )
    {
        char *value, *name = next_parameter(&rest, &value);

        if ( !value )
        {
            /* What follows goes to init. */
            if ( !strcmp(name, "--") )
                break;
        }
        else if ( !strcmp(name, "xenveil.require") )
            read_required(demands, value);
        else if ( !strcmp(name, "lazarus") )
            read_switch(&off[KASLR_LAYER_LAZARUS], value);
        else if ( !strcmp(name, "flare") )
            read_switch(&off[KASLR_LAYER_FLARE], value);
        else if ( !strcmp(name, "adelie.period_ms") )
            off[KASLR_LAYER_ADELIE] = *value && !value[strspn(value, "0")];
    }
}

/* Without the key, "xenveil randomize" or the decompressor may draw a base. */
static const char *without_kaslr_key(const struct kaslr_demands *demands,
                                     const struct kaslr_guest *guest,
                                     const struct kaslr_image *image)
{
    bool relocatable = image->relocs[KASLR_RELOC_32].count;

    if ( demands->switched_off[KASLR_LAYER_KASLR] )
        return layers[KASLR_LAYER_KASLR].switch_off;

    if ( relocatable ? guest->hvm : image->randomized )
        return NULL;

    return relocatable ? "the config does not give it; set kaslr = \"base\""
                       : "the kernel has no relocations; use the bzImage of "
                         "one built with CONFIG_RANDOMIZE_BASE=y";
}

const char *kaslr_layer_obstacle(enum kaslr_layer layer,
                                 const struct kaslr_demands *demands,
                                 const struct kaslr_guest *guest,
                                 const struct kaslr_image *image)
{
    if ( layers[layer].declared & ~image->layers )
        return layers[layer].undeclared;

    /* Only the kernel can tell whether "xenveil randomize" has shuffled it. */
    if ( layer == KASLR_LAYER_DIVERSITY ||
         (layer == KASLR_LAYER_FGKASLR && image->randomized) )
        return NULL;

    if ( guest->pv )
        return "it does not work for PV guests; set type = \"pvh\", without "
               "pvshim";

    switch ( layer )
    {
    case KASLR_LAYER_KASLR:
        return guest->kaslr ? NULL : without_kaslr_key(demands, guest, image);

    case KASLR_LAYER_FGKASLR:
        return guest->shuffle ? NULL :
               "the config does not give it; set kaslr = \"function\"";

    case KASLR_LAYER_KHIDE:
        return guest->khide ? NULL :
               "the config does not give it; set khide = 1";

    case KASLR_LAYER_INTEGRITY:
        return guest->integrity ? NULL : guest->khide ?
               "the config does not give it; set integrity = 1" :
               "the config does not give it; set khide = 1 and integrity = 1";

    default:
        return demands->switched_off[layer] ? layers[layer].switch_off : NULL;
    }
}

bool kaslr_meets_demands(char complaint[XENVEIL_COMPLAINT_SIZE],
                         const struct kaslr_demands *demands,
                         const struct kaslr_guest *guest,
                         const struct kaslr_image *image)
{
    const char *name = demands->unknown, *reason = !*name ? NULL :
        "there is no such layer; choose from kaslr, fgkaslr, diversity, khide, "
        "lazarus, flare, adelie and integrity";
    unsigned int layer;

    for ( layer = 0; !reason && layer < KASLR_LAYERS; layer++ )
        if ( demands->required[layer] )
        {
            name = layers[layer].name;
            reason = kaslr_layer_obstacle(layer, demands, guest, image);
        }

    if ( reason )
        snprintf(complaint, XENVEIL_COMPLAINT_SIZE,
                 "xenveil.require= names \"%s\", but %s, or take \"%s\" off "
                 "that list", name, reason, name);

    return !reason;
}
