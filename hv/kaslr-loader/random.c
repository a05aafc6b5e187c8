/* SPDX-License-Identifier: MIT */
/* ChaCha20 is written out here, as libxenguest links no crypto library. */

#include "bytes.h"
#include "random.h"

static inline void mix(uint32_t *sum, uint32_t addend, uint32_t *out,
                       unsigned int by)
{
    *sum += addend;
    *out ^= *sum;
    *out = (*out << by) | (*out >> (32 - by));
}

static inline void quarter_round(uint32_t *x, unsigned int a, unsigned int b,
                                 unsigned int c, unsigned int d)
{
    mix(&x[a], x[b], &x[d], 16);
    mix(&x[c], x[d], &x[b], 12);
    mix(&x[a], x[b], &x[d], 8);
    mix(&x[c], x[d], &x[b], 7);
}

static void next_block(struct kaslr_random *random)
{
    unsigned int round, i;
    uint32_t x[16];

    memcpy(x, random->state, sizeof(x));

    for ( round = 0; round < 20; round += 2 )
    {
        quarter_round(x, 0, 4, 8, 12);
        quarter_round(x, 1, 5, 9, 13);
        quarter_round(x, 2, 6, 10, 14);
        quarter_round(x, 3, 7, 11, 15);
        quarter_round(x, 0, 5, 10, 15);
        quarter_round(x, 1, 6, 11, 12);
        quarter_round(x, 2, 7, 8, 13);
        quarter_round(x, 3, 4, 9, 14);
    }

    for ( i = 0; i < 16; i++ )
        random->block[i] = x[i] + random->state[i];

    random->state[12]++;
    random->used = 0;
}

void kaslr_random_init(struct kaslr_random *random,
                       const uint8_t seed[KASLR_SEED_SIZE],
                       enum kaslr_stream stream)
{
    *random = (struct kaslr_random){ .used = 16 };
    memcpy(random->state, "expand 32-byte k", 16);
    memcpy(random->state + 4, seed, KASLR_SEED_SIZE);
    random->state[13] = stream;
}

uint32_t kaslr_random_word(struct kaslr_random *random)
{
    if ( random->used == 16 )
        next_block(random);

    return random->block[random->used++];
}

/* Lemire's method, which hardly ever divides. */
uint32_t kaslr_random_below(struct kaslr_random *random, uint32_t limit)
{
    uint64_t scaled;

    /* Fractions below 2^32 mod limit would make some results likelier. */
    do {
        scaled = (uint64_t)kaslr_random_word(random) * limit;
    } while ( (uint32_t)scaled < limit && (uint32_t)scaled < -limit % limit );

    return scaled >> 32;
}
