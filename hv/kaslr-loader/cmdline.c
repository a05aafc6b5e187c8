/* SPDX-License-Identifier: MIT */
/* The kernel parameters that Linux's own KASLR obeys. */

#include "kaslr.h"

static bool is_end(char c)
{
    return (unsigned char)c <= ' ';
}

static bool skip(const char **text, const char *prefix)
{
    const char *p = *text;

    while ( *prefix )
        if ( *p++ != *prefix++ )
            return false;

    *text = p;

    return true;
}

static unsigned int digit(char c)
{
    if ( c >= '0' && c <= '9' )
        return c - '0';

    c |= 0x20;

    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : 16;
}

/* Reads a size as Linux's memparse() does, which also wraps on overflow. */
static uint64_t parse_size(const char **text)
{
    static const char units[] = "kmgtpe";
    unsigned int i, base = skip(text, "0x") || skip(text, "0X") ? 16
                           : **text == '0' ? 8 : 10;
    uint64_t value = 0;

    while ( digit(**text) < base )
        value = value * base + digit(*(*text)++);

    for ( i = 0; units[i]; i++ )
        if ( (**text | 0x20) == units[i] )
        {
            ++*text;
            return value << (10 * (i + 1));
        }

    return value;
}

static enum kaslr_error apply_limit(struct kaslr_memory *memory, uint64_t limit)
{
    return limit ? kaslr_reserve(memory, limit, UINT64_MAX) : KASLR_OK;
}

static enum kaslr_error apply_memmap(struct kaslr_memory *memory, const char *p)
{
    enum kaslr_error error = KASLR_OK;

    do {
        uint64_t size = parse_size(&p), start;

        if ( *p == '#' || *p == '$' || *p == '!' || *p == '%' )
        {
            p++;
            start = parse_size(&p);
            error = kaslr_reserve(memory, start, size > UINT64_MAX - start
                                                 ? UINT64_MAX : start + size);
        }
        else if ( *p != '@' )
            error = apply_limit(memory, size);

        while ( !is_end(*p) && *p != ',' )
            p++;
    } while ( !error && skip(&p, ",") );

    return error;
}

enum kaslr_error kaslr_apply_cmdline(struct kaslr_memory *memory,
                                     const char *cmdline)
{
    enum kaslr_error error = KASLR_OK;
    const char *p = cmdline;

    while ( !error && *p )
    {
        if ( skip(&p, "nokaslr") )
            error = is_end(*p) ? KASLR_NOKASLR : KASLR_OK;
        else if ( skip(&p, "mem=\"") || skip(&p, "mem=") )
            error = apply_limit(memory, parse_size(&p));
        else if ( skip(&p, "memmap=\"") || skip(&p, "memmap=") )
            error = apply_memmap(memory, p);

        while ( !is_end(*p) )
            p++;
        while ( *p && is_end(*p) )
            p++;
    }

    return error;
}
