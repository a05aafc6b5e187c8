/* SPDX-License-Identifier: MIT */
/* The layout record: one line of JSON. */

#include "kaslr.h"

static char *put_text(char *out, const char *text)
{
    while ( *text )
        *out++ = *text++;

    return out;
}

static char *put_number(char *out, const char *prefix, uint64_t value)
{
    uint64_t scale = 1;

    out = put_text(out, prefix);

    while ( value / scale >= 10 )
        scale *= 10;
    for ( ; scale; scale /= 10 )
        *out++ = '0' + value / scale % 10;

    return out;
}

size_t kaslr_format_record(char record[KASLR_RECORD_SIZE],
                           const struct kaslr_image *image,
                           const struct kaslr_layout *layout)
{
    static const char hex[] = "0123456789abcdef";
    char *out = put_text(record, "{\"version\": 1, \"mode\": \"base\"");
    size_t i;

    out = put_number(out, ", \"virtual_offset\": ", layout->virtual_offset);
    out = put_number(out, ", \"physical_address\": ", layout->physical_address);
    out = put_number(out, ", \"virtual_slots\": ", layout->virtual_slots);
    out = put_number(out, ", \"physical_slots\": ", layout->physical_slots);

    out = put_text(out, ", \"build_id\": \"");
    for ( i = 0; i < image->build_id_size; i++ )
    {
        *out++ = hex[image->build_id[i] >> 4];
        *out++ = hex[image->build_id[i] & 15];
    }
    out = put_text(out, "\"}\n");
    *out = '\0';

    return out - record;
}
