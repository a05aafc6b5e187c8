/* SPDX-License-Identifier: MIT */
/* Draws the virtual position, the physical one and the order. */

#include "bytes.h"
#include "random.h"

/* KERNEL_IMAGE_SIZE of every kernel that has relocations. */
#define VIRTUAL_LIMIT (1ULL << 30)

enum kaslr_error kaslr_reserve(struct kaslr_memory *memory, uint64_t start,
                               uint64_t end)
{
    if ( memory->nr_busy == KASLR_MAX_RANGES )
        return KASLR_TOO_MANY_RANGES;

    memory->busy[memory->nr_busy++] = (struct kaslr_range){ start, end };

    return KASLR_OK;
}

static bool is_free(const struct kaslr_memory *memory, uint64_t start,
                    uint64_t end)
{
    unsigned int i;

    for ( i = 0; i < memory->nr_busy; i++ )
        if ( start < memory->busy[i].end && memory->busy[i].start < end )
            return false;

    return true;
}

/* Counts the physical slots, and stores the address of number @wanted. */
static uint32_t walk_slots(const struct kaslr_image *image,
                           const struct kaslr_memory *memory, uint32_t wanted,
                           uint64_t *address)
{
    uint64_t size = align_up(kaslr_image_size(image), KASLR_ALIGN);
    uint32_t count = 0;
    unsigned int i;

    for ( i = 0; i < memory->nr_ram; i++ )
    {
        uint64_t at = memory->ram[i].start, end = memory->ram[i].end;

        if ( end > KASLR_PHYSICAL_LIMIT )
            end = KASLR_PHYSICAL_LIMIT;
        if ( at >= end )
            continue;

        /* Linux cannot run below the address that it was linked for. */
        if ( at < image->span.start )
            at = image->span.start;

        for ( at = align_up(at, image->alignment); fits(at, size, end);
              at += image->alignment )
            if ( is_free(memory, at, at + size) && count++ == wanted )
                *address = at;
    }

    return count;
}

enum kaslr_error kaslr_place(struct kaslr_layout *layout,
                             const struct kaslr_image *image,
                             const struct kaslr_memory *memory,
                             const uint8_t seed[KASLR_SEED_SIZE])
{
    struct kaslr_random random;

    /* Offset 0 is left out: it is the first address that anybody tries. */
    layout->virtual_slots =
        (VIRTUAL_LIMIT - align_up(image->span.end, KASLR_ALIGN)) /
        image->alignment;
    layout->physical_slots =
        walk_slots(image, memory, UINT32_MAX, &layout->physical_address);
    if ( !layout->physical_slots )
        return KASLR_NO_ROOM;

    kaslr_random_init(&random, seed, KASLR_STREAM_BASE);
    layout->virtual_offset =
        (1 + kaslr_random_below(&random, layout->virtual_slots)) *
        image->alignment;
    walk_slots(image, memory,
               kaslr_random_below(&random, layout->physical_slots),
               &layout->physical_address);

    return KASLR_OK;
}

/* This is the "inside-out" form of the Fisher-Yates shuffle. */
void kaslr_draw_order(uint32_t *order, uint32_t nr_units,
                      const uint8_t seed[KASLR_SEED_SIZE])
{
    struct kaslr_random random;
    uint32_t unit;

    kaslr_random_init(&random, seed, KASLR_STREAM_ORDER);

    for ( unit = 0; unit < nr_units; unit++ )
    {
        uint32_t place = kaslr_random_below(&random, unit + 1);

        order[unit] = unit;
        order[unit] = order[place];
        order[place] = unit;
    }
}
