/* SPDX-License-Identifier: MIT */
/*
 * Times the payload on standard input.  Prints the median nanoseconds of a
 * plain load, of base mode and of function mode, and the number of units.
 */

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kaslr.h"

#define ROUNDS 101

enum mode { PLAIN, BASE, FUNCTION, MODES };

static uint8_t payload[KASLR_MAX_IMAGE_SIZE], dest[KASLR_MAX_IMAGE_SIZE];
static uint32_t order[KASLR_MAX_UNITS], scratch[8 * KASLR_MAX_UNITS];
static size_t size;
static struct kaslr_image parsed;
static struct kaslr_plan plan;

/* Loads as libelf does: it copies each segment, and zeroes the gaps. */
static void load_plainly(void)
{
    uint64_t filled = 0;

    for ( unsigned int i = 0; i < parsed.nr_segments; i++ )
    {
        uint64_t at = parsed.segments[i].address - parsed.span.start;

        memset(dest + filled, 0, at - filled);
        memcpy(dest + at, parsed.segments[i].data, parsed.segments[i].size);
        filled = at + parsed.segments[i].size;
    }

    memset(dest + filled, 0, kaslr_image_size(&parsed) - filled);
}

/* Takes the loader through all the steps that the domain builder does. */
static enum kaslr_error load(enum mode mode, uint8_t round)
{
    const struct kaslr_memory memory = { { { 0, 1 << 30 } }, .nr_ram = 1 };
    const uint8_t seed[KASLR_SEED_SIZE] = { round };
    struct kaslr_layout layout;
    struct kaslr_image image;
    enum kaslr_error error = kaslr_parse(&image, payload, size) ?:
                             kaslr_place(&layout, &image, &memory, seed);

    if ( error || mode == BASE )
        return error ?: kaslr_load(dest, &image, layout.virtual_offset);

    error = kaslr_parse_plan(&plan, &image);
    if ( error )
        return error;

    kaslr_draw_order(order, plan.nr_units, seed);

    return kaslr_load_shuffled(dest, &image, layout.virtual_offset, &plan,
                               order, scratch);
}

static long now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);

    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
    return (*(long *)a > *(long *)b) - (*(long *)a < *(long *)b);
}

int main(void)
{
    static long times[MODES][ROUNDS];

    size = fread(payload, 1, sizeof(payload), stdin);
    if ( kaslr_parse(&parsed, payload, size) )
        errx(1, "no kernel on standard input");

    /* The modes take turns, so that a change in load hits them all. */
    for ( int round = 0; round < ROUNDS; round++ )
        for ( enum mode mode = 0; mode < (parsed.plan ? MODES : FUNCTION); mode++ )
        {
            long start = now();

            if ( mode == PLAIN )
                load_plainly();
            else if ( load(mode, round) )
                errx(1, "the loader refused the kernel");
            times[mode][round] = now() - start;
        }

    for ( enum mode mode = 0; mode < MODES; mode++ )
    {
        qsort(times[mode], ROUNDS, sizeof(long), ascending);
        printf("%ld ", times[mode][ROUNDS / 2]);
    }
    printf("%u\n", plan.nr_units);

    return 0;
}
