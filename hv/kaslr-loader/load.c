/* SPDX-License-Identifier: MIT */
/* Copies the kernel in one pass upwards, and relocates it on the way. */

#include "fixup.h"
#include "stream.h"

#define CHUNK_SIZE (8U << 10)

/* The low half of __START_KERNEL_map. */
#define KERNEL_MAP 0x80000000U

struct loader {
    uint8_t *dest;
    const struct kaslr_image *image;
    uint64_t filled;
    struct fixups fixups;

    const struct kaslr_plan *plan;
    const uint32_t *order;
    uint32_t *scratch;
};

/* Returns the first byte of @segment that has not been copied yet. */
static const uint8_t *source(const struct loader *loader,
                             const struct kaslr_segment *segment)
{
    return segment->data +
           (loader->image->span.start + loader->filled - segment->address);
}

/* A field may lie across two chunks, so the end of each waits for the next. */
static void copy_until(struct loader *loader,
                       const struct kaslr_segment *segment, uint64_t end)
{
    uint8_t buffer[CHUNK_SIZE + 2 * CACHE_LINE]
        __attribute__((aligned(CACHE_LINE)));
    struct window window = { .bytes = buffer, .start = loader->filled };

    while ( loader->filled < end )
    {
        const uint8_t *from = source(loader, segment);
        uint8_t *to = loader->dest + window.start;
        uint32_t size = end - loader->filled, head, done, at;

        if ( size > CHUNK_SIZE )
            size = CHUNK_SIZE;

        memcpy(buffer + window.size, from, size);
        loader->filled += size;
        window.size += size;
        kaslr_fix_up(&loader->fixups, window);

        if ( loader->filled == end )
            break;

        head = -(uintptr_t)to % CACHE_LINE;
        done = head + ((window.size - head - sizeof(uint64_t)) & -CACHE_LINE);
        memcpy(to, buffer, head);
        for ( at = head; at < done; at += CACHE_LINE )
        {
            __builtin_prefetch(from + CHUNK_SIZE + at);
            stream(to + at, buffer + at, CACHE_LINE);
        }

        window.start += done;
        window.size -= done;
        memcpy(buffer, buffer + done, window.size);
    }

    memcpy(loader->dest + window.start, buffer, window.size);
}

static void copy_table(struct loader *loader,
                       const struct kaslr_segment *segment,
                       const struct kaslr_table *table)
{
    copy_until(loader, segment, table->position);
    kaslr_move_table(loader->dest + table->position, source(loader, segment),
                     loader->plan, table, loader->order, &loader->fixups,
                     loader->scratch);
    loader->filled += table->nr_rows * table->row_size;
}

static void zero_until(struct loader *loader, uint64_t end)
{
    memset(loader->dest + loader->filled, 0, end - loader->filled);
    loader->filled = end;
}

/* Notes must not be relocated: all may read them in sysfs (CVE-2024-26816). */
static void restore_notes(const struct loader *loader,
                          const struct kaslr_segment *segment)
{
    const struct kaslr_image *image = loader->image;
    uint64_t at = image->notes.start - segment->address;
    uint64_t size = image->notes.end - image->notes.start;

    if ( fits(at, size, segment->size) )
        memcpy(loader->dest + (image->notes.start - image->span.start),
               segment->data + at, size);
}

static enum kaslr_error load(struct loader *loader, uint64_t virtual_offset)
{
    const struct kaslr_image *image = loader->image;
    const struct kaslr_plan *plan = loader->plan;
    struct fixups *fixups = &loader->fixups;
    unsigned int i, table = 0, nr_tables = plan ? plan->nr_tables : 0;

    fixups->base = KERNEL_MAP + image->span.start;
    fixups->offset = virtual_offset;
    memcpy(fixups->relocs, image->relocs, sizeof(fixups->relocs));

    for ( i = 0; i < image->nr_segments; i++ )
    {
        const struct kaslr_segment *segment = &image->segments[i];
        uint64_t start = segment->address - image->span.start;
        uint64_t end = start + segment->size;

        zero_until(loader, start);

        for ( ; table < nr_tables && plan->tables[table].position < end;
              table++ )
            if ( plan->tables[table].nr_rows )
                copy_table(loader, segment, &plan->tables[table]);

        copy_until(loader, segment, end);
        restore_notes(loader, segment);
    }

    zero_until(loader, kaslr_image_size(image));
    end_streams();

    for ( i = 0; i < KASLR_RELOC_KINDS; i++ )
        if ( fixups->relocs[i].count )
            return KASLR_BAD_RELOCATIONS;

    return fixups->refs.count ? KASLR_BAD_PLAN : KASLR_OK;
}

enum kaslr_error kaslr_load(void *dest, const struct kaslr_image *image,
                            uint64_t virtual_offset)
{
    return load(&(struct loader){ .dest = dest, .image = image },
                virtual_offset);
}

size_t kaslr_scratch_words(const struct kaslr_plan *plan)
{
    return plan->nr_units + 1 + kaslr_table_words(plan) + plan->symbols.count;
}

enum kaslr_error kaslr_load_shuffled(void *dest,
                                     const struct kaslr_image *image,
                                     uint64_t virtual_offset,
                                     const struct kaslr_plan *plan,
                                     const uint32_t *order, uint32_t *scratch)
{
    struct loader loader = {
        .dest = dest, .image = image, .plan = plan, .order = order,
        .scratch = scratch + plan->nr_units + 1,
        .fixups = {
            .refs = plan->refs, .nr_units = plan->nr_units,
            .unit_moves = scratch,
        },
    };
    bool shuffled = kaslr_unit_moves(scratch, plan, order);
    enum kaslr_error error;

    scratch[plan->nr_units] = 0;

    error = load(&loader, virtual_offset);
    if ( error )
        return error;

    if ( shuffled )
        loader.dest[plan->flag] = 1;

    return kaslr_index_symbols(dest, plan, order, scratch);
}
