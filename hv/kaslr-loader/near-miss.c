/* SPDX-License-Identifier: MIT */
/* Tells a slip in one of our keys from a key that some other tool reads. */

#include <stdbool.h>
#include <string.h>

#include "near-miss.h"

/* A slip is a letter too many, too few or wrong, or two that changed places. */
static bool within(const char *a, const char *b, unsigned int slips)
{
    while ( *a && *a == *b )
        a++, b++;

    if ( !*a && !*b )
        return true;

    if ( !slips-- )
        return false;

    return (*a && within(a + 1, b, slips)) || (*b && within(a, b + 1, slips)) ||
           (*a && *b && (within(a + 1, b + 1, slips) ||
                         (a[0] == b[1] && a[1] == b[0] &&
                          within(a + 2, b + 2, slips))));
}

/* No letter may come twice in @word. */
static bool is_jumbled(const char *key, const char *word)
{
    return strlen(key) == strlen(word) && !word[strspn(word, key)];
}

/* Only one slip is allowed, as two turn "kaslr" into words like "kasan". */
static bool resembles(const char *key, const char *word)
{
    return strstr(key, word) || within(key, word, 1) || is_jumbled(key, word);
}

const char *xenveil_near_miss(const char *key)
{
    char bare[XENVEIL_MAX_KEY + 1] = "";
    size_t length = 0;

    for ( ; *key && length < XENVEIL_MAX_KEY; key++ )
        if ( *key != '_' && *key != '.' )
            bare[length++] = *key;

    if ( strstr(bare, "fgkaslr") || within(bare, "fgkaslr", 1) )
        return "write kaslr = \"function\"";

    if ( resembles(bare, "kaslr") )
        return "did you mean \"kaslr\"?";

    if ( strstr(bare, "khidem") || within(bare, "khidemem", 1) ||
         within(bare, "khidememory", 2) )
        return "did you mean \"khide_memory\"?";

    if ( resembles(bare, "khide") )
        return "did you mean \"khide\"?";

    /* This is a common word, which another tool's key may well contain. */
    if ( within(bare, "integrity", 1) )
        return "did you mean \"integrity\"?";

    if ( strstr(bare, "xenveil") || !strcmp(bare, "flare") ||
         within(bare, "lazarus", 1) || within(bare, "adelie", 1) ||
         within(bare, "diversity", 1) )
        return "the keys are kaslr, khide, khide_memory and integrity; other "
               "layers are asked for by xenveil.require= in cmdline";

    return NULL;
}
