/* SPDX-License-Identifier: LGPL-2.1-only */

#include <string.h>

/* This picks the widest vectors that the CPU has. */
#include <xxh_x86dispatch.h>

#include "xg_unpacked.h"
#include "kaslr/identify.h"

static uint64_t ends_of(const struct unpacked_source *source)
{
    size_t size = source->size < UNPACKED_END_SIZE ? source->size
                                                   : UNPACKED_END_SIZE;
    const uint8_t *first = source->bytes, *last = first + source->size - size;

    return XXH3_64bits_withSeed(last, size,
                                XXH3_64bits_withSeed(first, size,
                                                     source->size));
}

const uint64_t *unpacked_digest(struct unpacked_source *source)
{
    if ( !source->has_digest )
    {
        XXH128_hash_t digest = XXH3_128bits(source->bytes, source->size);

        source->digest[0] = digest.low64;
        source->digest[1] = digest.high64;
        source->has_digest = true;
    }

    return source->digest;
}

struct unpacked_header unpacked_header(struct unpacked_source *source,
                                       const void *payload, size_t size)
{
    const uint64_t *digest = unpacked_digest(source);

    return (struct unpacked_header){
        .magic = KASLR_UNPACKED_MAGIC,
        .version = UNPACKED_VERSION,
        .source_ends = ends_of(source),
        .source_digest = { digest[0], digest[1] },
        .payload_size = size,
        .payload_digest = XXH3_64bits(payload, size),
    };
}

const char *unpacked_check(const void *file, size_t size,
                           struct unpacked_source *source,
                           enum unpacked_proof proof)
{
    const size_t tail = proof == UNPACKED_BY_BYTES ? source->size : 0;
    struct unpacked_header header;
    const uint8_t *payload;

    if ( size < sizeof(header) )
        return "is cut short";

    memcpy(&header, file, sizeof(header));
    payload = (const uint8_t *)file + sizeof(header);
    size -= sizeof(header);

    if ( memcmp(header.magic, KASLR_UNPACKED_MAGIC, sizeof(header.magic)) )
        return "is damaged";

    if ( header.version != UNPACKED_VERSION )
        return "is of another format";

    if ( header.source_ends != ends_of(source) ||
         (proof != UNPACKED_BY_ENDS &&
          memcmp(header.source_digest, unpacked_digest(source),
                 sizeof(header.source_digest))) )
        return "was made from another kernel";

    if ( size < tail || size - tail < header.payload_size )
        return "is cut short";

    if ( size - tail != header.payload_size ||
         memcmp(payload + header.payload_size, source->bytes, tail) ||
         XXH3_64bits(payload, header.payload_size) != header.payload_digest )
        return "is damaged";

    return NULL;
}
