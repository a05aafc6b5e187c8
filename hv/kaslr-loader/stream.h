/* SPDX-License-Identifier: MIT */
/*
 * Copies that bypass the cache.  The C library's memcpy() does so only for
 * large sizes, and the loader writes a whole kernel in small pieces.
 */

#ifndef XENVEIL_STREAM_H
#define XENVEIL_STREAM_H

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "bytes.h"

#define CACHE_LINE 64

/* @to and @size are multiples of this. */
#define STREAM_UNIT 16

static inline void stream(uint8_t *to, const uint8_t *from, size_t size)
{
#ifdef __SSE2__
    size_t at;

#pragma GCC unroll 4
    for ( at = 0; at < size; at += STREAM_UNIT )
        _mm_stream_si128((__m128i *)(to + at),
                         _mm_loadu_si128((const __m128i *)(from + at)));
#else
    memcpy(to, from, size);
#endif
}

static inline void end_streams(void)
{
#ifdef __SSE2__
    _mm_sfence();
#endif
}

#endif /* XENVEIL_STREAM_H */
