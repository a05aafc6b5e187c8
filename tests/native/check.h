/* SPDX-License-Identifier: MIT */
/* What the native property tests share. */

#ifndef CHECK_H
#define CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint64_t seed, state;

#define CHECK(condition)                                                \
    do {                                                                \
        if ( !(condition) )                                             \
        {                                                               \
            fprintf(stderr, "%s:%d: seed %lu: %s\n", __FILE__, __LINE__, \
                    seed, #condition);                                  \
            exit(1);                                                    \
        }                                                               \
    } while ( 0 )

/* SplitMix64 */
static inline uint64_t any(void)
{
    uint64_t z = state += 0x9e3779b97f4a7c15;

    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;

    return z ^ (z >> 31);
}

static inline uint64_t below(uint64_t limit)
{
    return any() % limit;
}

/* Returns a number near 0, near the maximum, or of any magnitude. */
static inline uint64_t awkward(void)
{
    return below(3) ? any() >> below(64) : below(2) ? below(8) : ~below(8);
}

static inline void some_bytes(uint8_t *bytes, size_t size)
{
    while ( size-- )
        *bytes++ = any();
}

static inline double chi_squared(const unsigned int *counts, unsigned int cells,
                                 unsigned int draws)
{
    double expected = (double)draws / cells, sum = 0;

    for ( unsigned int i = 0; i < cells; i++ )
        sum += (counts[i] - expected) * (counts[i] - expected) / expected;

    return sum;
}

struct property {
    const char *name;
    void (*run)(void);
};

/* PROGRAM NAME SEEDS: runs that property once for each seed. */
static inline int run_property(const struct property *properties, char **argv)
{
    for ( ; properties->name; properties++ )
        if ( !strcmp(properties->name, argv[1]) )
        {
            for ( seed = 0; seed < strtoull(argv[2], NULL, 0); seed++ )
            {
                state = seed;
                properties->run();
            }
            return 0;
        }

    return 2;
}

#endif
