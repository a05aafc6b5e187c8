/* SPDX-License-Identifier: MIT */
/* A seed, expanded by the ChaCha20 key stream of RFC 8439. */

#ifndef XENVEIL_RANDOM_H
#define XENVEIL_RANDOM_H

#include "kaslr.h"

struct kaslr_random {
    uint32_t state[16];
    uint32_t block[16];
    unsigned int used;
};

/* Each use has its own nonce, so the order depends on the seed alone. */
enum kaslr_stream {
    KASLR_STREAM_BASE,
    KASLR_STREAM_ORDER,
};

void kaslr_random_init(struct kaslr_random *random,
                       const uint8_t seed[KASLR_SEED_SIZE],
                       enum kaslr_stream stream);
uint32_t kaslr_random_word(struct kaslr_random *random);

/* Uniform in [0, limit), for a limit above 0. */
uint32_t kaslr_random_below(struct kaslr_random *random, uint32_t limit);

#endif /* XENVEIL_RANDOM_H */
