/* SPDX-License-Identifier: MIT */
/* Written out because libxenguest links no crypto library. */

#include "bytes.h"
#include "random.h"

static void mix(uint32_t *sum, uint32_t addend, uint32_t *out, unsigned int by)
{
    *sum += addend;
    *out ^= *sum;
    *out = (*out << by) | (*out >> (32 - by));
}

static void quarter_round(uint32_t *x, unsigned int a, unsigned int b,
                          unsigned int c, unsigned int d)
{
    mix(&x[a], x[b], &x[d], 16);
    mix(&x[c], x[d], &x[b], 12);
    mix(&x[a], x[b], &x[d], 8);
    mix(&x[c], x[d], &x[b], 7);
}

static void next_block(struct kaslr_random *random)
{
    uint32_t *x = random->block;
    unsigned int round, i;

    memcpy(x, random->state, sizeof(random->block));

    for ( round = 0; round < 20; round += 2 )
    {
        for ( i = 0; i < 4; i++ )
            quarter_round(x, i, 4 + i, 8 + i, 12 + i);
        for ( i = 0; i < 4; i++ )
            quarter_round(x, i, 4 + (i + 1) % 4, 8 + (i + 2) % 4,
                          12 + (i + 3) % 4);
    }

    for ( i = 0; i < 16; i++ )
        x[i] += random->state[i];

    random->state[12]++;
    random->used = 0;
}

void kaslr_random_init(struct kaslr_random *random,
                       const uint8_t seed[KASLR_SEED_SIZE])
{
    *random = (struct kaslr_random){ .used = 16 };
    memcpy(random->state, "expand 32-byte k", 16);
    memcpy(random->state + 4, seed, KASLR_SEED_SIZE);
}

uint32_t kaslr_random_word(struct kaslr_random *random)
{
    if ( random->used == 16 )
        next_block(random);

    return random->block[random->used++];
}

uint32_t kaslr_random_below(struct kaslr_random *random, uint32_t limit)
{
    /* Words below 2^32 mod limit would make small results likelier. */
    uint32_t biased = -limit % limit, word;

    do {
        word = kaslr_random_word(random);
    } while ( word < biased );

    return word % limit;
}
