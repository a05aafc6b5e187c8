/* SPDX-License-Identifier: MIT */
/* Little-endian access at any alignment, and overflow-proof bounds. */

#ifndef XENVEIL_BYTES_H
#define XENVEIL_BYTES_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "only little-endian hosts are supported");

#define DEFINE_ACCESSORS(bits)                                          \
    static inline uint##bits##_t get##bits(const uint8_t *p)            \
    {                                                                   \
        uint##bits##_t value;                                           \
                                                                        \
        memcpy(&value, p, sizeof(value));                               \
        return value;                                                   \
    }                                                                   \
                                                                        \
    static inline void put##bits(uint8_t *p, uint##bits##_t value)      \
    {                                                                   \
        memcpy(p, &value, sizeof(value));                               \
    }

DEFINE_ACCESSORS(16)
DEFINE_ACCESSORS(32)
DEFINE_ACCESSORS(64)

static inline bool fits(uint64_t offset, uint64_t size, uint64_t limit)
{
    return offset <= limit && size <= limit - offset;
}

static inline uint64_t align_up(uint64_t value, uint64_t alignment)
{
    return (value + alignment - 1) & ~(alignment - 1);
}

#endif /* XENVEIL_BYTES_H */
