/* SPDX-License-Identifier: MIT */
/* The layout record: one line of JSON. */

#include "bytes.h"
#include "kaslr.h"

/* These are from Linux's boot protocol. */
#define SETUP_START    0x200
#define KERNEL_VERSION 0x20e

#define RELEASE_CHARACTERS \
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.+-_~"

void kaslr_read_release(char release[KASLR_RELEASE_SIZE], const void *file,
                        size_t size)
{
    const uint8_t *bytes = file;
    size_t at = fits(KERNEL_VERSION, 2, size) ? get16(bytes + KERNEL_VERSION)
                                              : 0;

    memset(release, 0, KASLR_RELEASE_SIZE);
    if ( at && fits(SETUP_START + at, KASLR_RELEASE_SIZE, size) )
        memcpy(release, bytes + SETUP_START + at, KASLR_RELEASE_SIZE - 1);
    release[strspn(release, RELEASE_CHARACTERS)] = '\0';
}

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

static char *put_hex(char *out, const char *prefix, const uint8_t *bytes,
                     size_t size)
{
    static const char hex[] = "0123456789abcdef";

    out = put_text(put_text(out, prefix), "\"");

    for ( ; size; size--, bytes++ )
    {
        *out++ = hex[*bytes >> 4];
        *out++ = hex[*bytes & 15];
    }

    return put_text(out, "\"");
}

size_t kaslr_format_record(char record[KASLR_RECORD_SIZE], const char *release,
                           const struct kaslr_image *image,
                           const struct kaslr_layout *layout,
                           const struct kaslr_plan *plan,
                           const uint8_t seed[KASLR_SEED_SIZE])
{
    char *out = put_text(record, "{\"version\": 1, \"mode\": ");

    out = put_text(out, plan ? "\"function\"" : "\"base\"");
    out = put_number(out, ", \"virtual_offset\": ", layout->virtual_offset);
    out = put_number(out, ", \"physical_address\": ", layout->physical_address);
    out = put_number(out, ", \"virtual_slots\": ", layout->virtual_slots);
    out = put_number(out, ", \"physical_slots\": ", layout->physical_slots);
    out = put_hex(out, ", \"build_id\": ", image->build_id,
                  image->build_id_size);
    if ( *release )
        out = put_text(put_text(put_text(out, ", \"release\": \""), release),
                       "\"");

    if ( plan )
    {
        out = put_number(out, ", \"units\": ", plan->nr_units);
        out = put_hex(out, ", \"seed\": ", seed, KASLR_SEED_SIZE);
    }

    out = put_text(out, "}\n");
    *out = '\0';

    return out - record;
}
