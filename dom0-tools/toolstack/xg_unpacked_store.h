/* SPDX-License-Identifier: LGPL-2.1-only */
/*
 * Where unpacked copies are kept: beside the bzImage, as the packages have
 * them, or in a cache.  Nothing here fails a start.  Whatever is wrong gives a
 * warning, and the caller then decompresses the bzImage.
 */

#ifndef XG_UNPACKED_STORE_H
#define XG_UNPACKED_STORE_H

#include "xg_unpacked.h"

#pragma GCC visibility push(hidden)

/*
 * The copy of DIR/NAME is DIR/unpacked-NAME, after links are followed.  Nothing
 * proves that its payload is NAME's, so DIR must be in the packages' folder.
 */
#define UNPACKED_PREFIX "unpacked-"

struct unpacked_store {
    const char *cache;          /* the folder, by its absolute path */
    const char *packaged;       /* the packages' folder, with a final slash */
    unsigned int max_entries;
    uint64_t max_bytes;
    uint64_t max_entry_bytes;   /* so that no one start empties the cache */
    uint64_t keep_free;         /* the bytes to leave on the cache's disk */
    void (*warn)(void *context, const char *message);
    void *context;
};

/* A checked copy.  The caller unmaps @file. */
struct unpacked_copy {
    void *file, *payload;
    size_t file_size, payload_size;
};

/* @path is the file of @source, or NULL if a guest had a say in its name. */
bool unpacked_find(const struct unpacked_store *store,
                   struct unpacked_source *source, const char *path,
                   struct unpacked_copy *copy);

/* The bytes of @source must not have changed since they gave @payload. */
void unpacked_keep(const struct unpacked_store *store,
                   struct unpacked_source *source, const void *payload,
                   size_t size);

#pragma GCC visibility pop

#endif /* XG_UNPACKED_STORE_H */
