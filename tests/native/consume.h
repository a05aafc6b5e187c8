/* SPDX-License-Identifier: MIT */
/* Takes untrusted bytes through every step of the loader, as its callers do. */

#ifndef CONSUME_H
#define CONSUME_H

#include <stdlib.h>

#include "kaslr.h"

/* A larger image only makes the fuzzer wait for memset(). */
#define MAX_CONSUMED (1 << 20)

/* Each buffer has its exact size, so that ASan sees any step outside. */
static enum kaslr_error consume(const uint8_t *data, size_t size)
{
    const struct kaslr_memory memory = { { { 0, 1 << 30 } }, .nr_ram = 1 };
    const uint8_t key[KASLR_SEED_SIZE] = { size };
    char record[KASLR_RECORD_SIZE], release[KASLR_RELEASE_SIZE];
    uint8_t entry[KASLR_ENTRY_SIZE], *dest;
    uint32_t *order, *scratch;
    struct kaslr_payload payload;
    struct kaslr_layout layout;
    struct kaslr_image image;
    struct kaslr_plan plan;
    enum kaslr_error error;

    kaslr_read_release(release, data, size);

    /* A bzImage's payload is used as if it had been decompressed already. */
    if ( !kaslr_check_bzimage(&payload, data, size) )
    {
        data += payload.offset;
        size = payload.size - 4;
    }

    error = kaslr_parse(&image, data, size) ?:
            kaslr_check_relocatable(&image) ?:
            kaslr_place(&layout, &image, &memory, key);
    if ( error || kaslr_image_size(&image) > MAX_CONSUMED )
        return error ?: KASLR_TOO_LARGE;

    kaslr_build_entry(entry, &image, &layout);
    dest = malloc(kaslr_image_size(&image));
    kaslr_load(dest, &image, layout.virtual_offset);

    error = kaslr_parse_plan(&plan, &image);
    if ( !error )
    {
        order = malloc(plan.nr_units * sizeof(*order));
        scratch = malloc(kaslr_scratch_words(&plan) * sizeof(*scratch));
        kaslr_draw_order(order, plan.nr_units, key);
        error = kaslr_load_shuffled(dest, &image, layout.virtual_offset, &plan,
                                    order, scratch);
        kaslr_format_record(record, release, &image, &layout, &plan, key);
        free(scratch);
        free(order);
    }

    free(dest);

    return error;
}

#endif
