/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * An unpacked copy holds a bzImage's decompressed payload, so that a start need
 * not decompress it.  Numbers are little-endian.
 *
 *   struct unpacked_header
 *   uint8_t payload[payload_size]  the ELF file, with its plan and relocations
 *   uint8_t source[]               the bzImage itself; only in the cache
 *
 * XXH3 shows damage and staleness, but anybody can make two files with one
 * digest.  A guest with a boot loader chooses its kernel's bytes, so an entry
 * of the cache counts only for the very bytes that it was made from.
 *
 * dom0-tools/packaging/write_unpacked.py writes this format too, and leaves
 * out the padding between the ELF file's segments.
 */

#ifndef XG_UNPACKED_H
#define XG_UNPACKED_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define UNPACKED_VERSION 1

/*
 * A bzImage's first bytes have its release, which for our kernels ends in a
 * fingerprint of the build.  Their last bytes have a CRC of the whole.
 */
#define UNPACKED_END_SIZE (64U << 10)

struct unpacked_header {
    char magic[16];             /* KASLR_UNPACKED_MAGIC */
    uint64_t version;
    /* XXH3-64 of the last bytes, seeded with that of the first, and the size */
    uint64_t source_ends;
    uint64_t source_digest[2];  /* XXH3-128, the low half first */
    uint64_t payload_size;
    uint64_t payload_digest;    /* XXH3-64 */
};

/* A bzImage.  The caller sets the first two fields, and zeroes the rest. */
struct unpacked_source {
    const void *bytes;
    size_t size;
    bool has_digest;
    uint64_t digest[2];
};

/* How a copy is matched with its source.  Each includes those before it. */
enum unpacked_proof {
    UNPACKED_BY_ENDS,
    UNPACKED_BY_DIGEST,
    UNPACKED_BY_BYTES,          /* for an entry of the cache */
};

const uint64_t *unpacked_digest(struct unpacked_source *source);
struct unpacked_header unpacked_header(struct unpacked_source *source,
                                       const void *payload, size_t size);

/*
 * Returns NULL, or why the @size bytes at @file are no copy of @source.  The
 * whole payload is checked, whatever the @proof.
 */
const char *unpacked_check(const void *file, size_t size,
                           struct unpacked_source *source,
                           enum unpacked_proof proof);

#pragma GCC visibility pop

#endif /* XG_UNPACKED_H */
