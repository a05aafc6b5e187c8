/* SPDX-License-Identifier: LGPL-2.1-only */

#include <string.h>

/* This picks the widest vectors that the CPU has. */
#include <xxh_x86dispatch.h>

#include "xg_unpacked.h"
#include "kaslr/identify.h"

struct unpacked_source unpacked_source(const void *bytes, size_t size)
{
    XXH128_hash_t digest = XXH3_128bits(bytes, size);

    return (struct unpacked_source){
        bytes, size, { digest.low64, digest.high64 }
    };
}

struct unpacked_header unpacked_header(const struct unpacked_source *source,
                                       const void *payload, size_t size)
{
    return (struct unpacked_header){
        .magic = KASLR_UNPACKED_MAGIC,
        .version = UNPACKED_VERSION,
        .source_size = source->size,
        .source_digest = { source->digest[0], source->digest[1] },
        .payload_size = size,
        .payload_digest = XXH3_64bits(payload, size),
    };
}

const char *unpacked_check(const void *file, size_t size,
                           const struct unpacked_source *source, bool cached)
{
    const size_t tail = cached ? source->size : 0;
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

    if ( header.source_size != source->size ||
         memcmp(header.source_digest, source->digest, sizeof(source->digest)) )
        return "was made from another kernel";

    if ( size < tail || size - tail < header.payload_size )
        return "is cut short";

    if ( size - tail != header.payload_size ||
         memcmp(payload + header.payload_size, source->bytes, tail) ||
         XXH3_64bits(payload, header.payload_size) != header.payload_digest )
        return "is damaged";

    return NULL;
}
