/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * An unpacked copy holds a bzImage's decompressed payload, so that a start need
 * not decompress it.  Numbers are little-endian.
 *
 *   struct unpacked_header
 *   uint8_t payload[payload_size]  the ELF file, with its plan and relocations
 *   uint8_t source[source_size]    the bzImage itself; only in the cache
 *
 * XXH3 shows damage and staleness, but anybody can make two files with one
 * digest.  A guest with a boot loader chooses its kernel's bytes, so an entry
 * of the cache counts only for the very bytes that it was made from.
 *
 * dom0-tools/packaging/write_unpacked.py writes this format too.
 */

#ifndef XG_UNPACKED_H
#define XG_UNPACKED_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define UNPACKED_VERSION 1

struct unpacked_header {
    char magic[16];             /* KASLR_UNPACKED_MAGIC */
    uint64_t version;
    uint64_t source_size;
    uint64_t source_digest[2];  /* XXH3-128, the low half first */
    uint64_t payload_size;
    uint64_t payload_digest;    /* XXH3-64 */
};

/* A bzImage. */
struct unpacked_source {
    const void *bytes;
    size_t size;
    uint64_t digest[2];
};

struct unpacked_source unpacked_source(const void *bytes, size_t size);
struct unpacked_header unpacked_header(const struct unpacked_source *source,
                                       const void *payload, size_t size);

/* Returns NULL, or why the @size bytes at @file are no copy of @source. */
const char *unpacked_check(const void *file, size_t size,
                           const struct unpacked_source *source, bool cached);

#pragma GCC visibility pop

#endif /* XG_UNPACKED_H */
