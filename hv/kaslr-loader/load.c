/* SPDX-License-Identifier: MIT */
/* Copies the kernel a chunk at a time, and relocates each while in cache. */

#include "bytes.h"
#include "kaslr.h"

#define CHUNK_SIZE (16U << 10)

/* The low half of __START_KERNEL_map. */
#define KERNEL_MAP 0x80000000U

struct loader {
    uint8_t *dest;
    const struct kaslr_image *image;
    uint64_t offset;
    uint64_t filled;
    struct kaslr_relocs left[KASLR_RELOC_KINDS];
};

/*
 * Stops at the first entry outside what is filled.  One that is outside the
 * image therefore stays in the list, where kaslr_load() finds it at the end.
 */
static inline void relocate(struct loader *loader, enum kaslr_reloc_kind kind)
{
    const struct kaslr_image *image = loader->image;
    const uint64_t width = kind == KASLR_RELOC_64 ? 8 : 4;
    const uint64_t filled = loader->filled, offset = loader->offset;
    const uint64_t notes = image->notes.start - image->span.start;
    const uint64_t notes_size = image->notes.end - image->notes.start;
    const uint32_t base = KERNEL_MAP + image->span.start;
    struct kaslr_relocs list = loader->left[kind];
    uint8_t *dest = loader->dest;

    for ( ; list.count; list.count--, list.entries += 4 )
    {
        uint64_t at = (uint32_t)(get32(list.entries) - base);

        if ( at + width > filled )
            break;

        /* Anybody may read /sys/kernel/notes (CVE-2024-26816). */
        if ( at - notes < notes_size )
            continue;

        if ( kind == KASLR_RELOC_64 )
            put64(dest + at, get64(dest + at) + offset);
        else if ( kind == KASLR_RELOC_32 )
            put32(dest + at, get32(dest + at) + offset);
        else
            put32(dest + at, get32(dest + at) - offset);
    }

    loader->left[kind] = list;
}

static void zero_until(struct loader *loader, uint64_t address)
{
    uint64_t end = address - loader->image->span.start;

    memset(loader->dest + loader->filled, 0, end - loader->filled);
    loader->filled = end;
}

enum kaslr_error kaslr_load(void *dest, const struct kaslr_image *image,
                            uint64_t virtual_offset)
{
    struct loader loader = {
        .dest = dest, .image = image, .offset = virtual_offset,
    };
    unsigned int i;

    memcpy(loader.left, image->relocs, sizeof(loader.left));

    for ( i = 0; i < image->nr_segments; i++ )
    {
        const struct kaslr_segment *segment = &image->segments[i];
        uint64_t done, size;

        zero_until(&loader, segment->address);

        for ( done = 0; done < segment->size; done += size )
        {
            size = segment->size - done;
            if ( size > CHUNK_SIZE )
                size = CHUNK_SIZE;

            memcpy(loader.dest + loader.filled, segment->data + done, size);
            loader.filled += size;

            relocate(&loader, KASLR_RELOC_64);
            relocate(&loader, KASLR_RELOC_INVERSE_32);
            relocate(&loader, KASLR_RELOC_32);
        }
    }

    zero_until(&loader, image->span.end);

    for ( i = 0; i < KASLR_RELOC_KINDS; i++ )
        if ( loader.left[i].count )
            return KASLR_BAD_RELOCATIONS;

    return KASLR_OK;
}
