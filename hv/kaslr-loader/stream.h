/* SPDX-License-Identifier: MIT */
/*
 * A plain load is one large memcpy(), which the C library writes past the
 * cache.  These do that for small pieces.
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
