/* SPDX-License-Identifier: MIT */
/*
 * Moves the slices of a table.  It reads upwards, and touches each destination
 * once: a scattered write misses the cache, and a second one would miss again.
 * So a batch of slices is fixed up in a small buffer, on its way there.
 */

#include "fixup.h"
#include "stream.h"

/* A batch ends with the slice that brings it to this size. */
#define BATCH_SIZE (1U << 10)

/* Moves are written in runs of this many.  One run covers most slices. */
#define FILL 16

/* How many slices ahead to fetch the destination. */
#define AHEAD 24

struct mover {
    uint8_t *to;
    struct kaslr_table table;
    uint32_t nr_units;
    const uint32_t *starts, *unit_moves;
};

/* Fetches the next batch into the cache while this one is fixed up. */
static inline void prefetch(const uint8_t *from, uint32_t size)
{
    uint32_t at;

    for ( at = 0; at < size; at += CACHE_LINE )
        __builtin_prefetch(from + at);
}

static inline uint32_t key_change(enum plan_key key, uint32_t unit_move,
                                  uint32_t slice_move)
{
    return key == PLAN_KEY_RELATIVE ? unit_move - slice_move :
           key == PLAN_KEY_NEGATED ? -unit_move : unit_move;
}

/* @from holds the slices from @unit to @end, which start @at in the table. */
static void scatter(const struct mover mover, const uint8_t *from, uint32_t at,
                    uint32_t unit, uint32_t end)
{
    const struct kaslr_table table = mover.table;
    const bool is_code = table.key == PLAN_KEY_NONE &&
                         !(((uintptr_t)mover.to | table.row_size) %
                           STREAM_UNIT);
    uint32_t size;

    for ( ; unit < end; unit++, from += size, at += size )
    {
        uint32_t start, change, row;
        uint8_t *to;

        /* In most tables, most units have no rows. */
        while ( !slice_rows(&table, unit) )
            if ( ++unit == end )
                return;

        size = slice_rows(&table, unit) * table.row_size;
        start = mover.starts[unit] * table.row_size;
        to = mover.to + start;
        if ( is_code )
        {
            stream(to, from, size);
            continue;
        }

        if ( unit + AHEAD < mover.nr_units )
        {
            uint8_t *next = mover.to +
                            mover.starts[unit + AHEAD] * table.row_size;

            __builtin_prefetch(next, 1);
            __builtin_prefetch(next + slice_rows(&table, unit + AHEAD) *
                                      table.row_size, 1);
        }

        if ( table.key == PLAN_KEY_NONE || table.row_size > 4 )
            memcpy(to, from, size);

        if ( table.key == PLAN_KEY_NONE )
            continue;

        change = key_change(table.key, mover.unit_moves[unit], start - at);
        for ( row = 0; row < size; row += table.row_size )
            put32(to + row, get32(from + row) + change);
    }
}

/* Notes how far each row of a batch moves, and returns the unit after it. */
static uint32_t begin_batch(const struct mover mover, struct window *window,
                            uint32_t *moves, uint32_t at, uint32_t unit)
{
    const unsigned int shift = window->shift;
    uint32_t size = 0, i;

    for ( ; unit < mover.nr_units && size < BATCH_SIZE; unit++ )
    {
        uint32_t move = mover.starts[unit] * mover.table.row_size - at - size;
        uint32_t *fill = moves + (size >> shift);

        size += slice_rows(&mover.table, unit) * mover.table.row_size;
        do {
            for ( i = 0; i < FILL; i++ )
                fill[i] = move;
        } while ( (fill += FILL) < moves + (size >> shift) );
    }

    window->start = mover.table.position + at;
    window->size = size;

    return unit;
}

/* A batch needs this many bytes for its buffer, and words for its moves. */
static size_t batch_room(const struct kaslr_plan *plan)
{
    return BATCH_SIZE + plan->largest_slice + FILL;
}

size_t kaslr_table_words(const struct kaslr_plan *plan)
{
    return plan->nr_units + batch_room(plan) + batch_room(plan) / 4;
}

void kaslr_move_table(uint8_t *to, const uint8_t *from,
                      const struct kaslr_plan *plan,
                      const struct kaslr_table *table, const uint32_t *order,
                      struct fixups *fixups, uint32_t *scratch)
{
    const struct mover mover = {
        to, *table, plan->nr_units, scratch, fixups->unit_moves
    };
    uint32_t *moves = scratch + plan->nr_units, unit = 0, at = 0, end;
    struct window window = {
        .bytes = (uint8_t *)(moves + batch_room(plan)),
        .moves = moves, .shift = __builtin_ctz(table->row_size),
    };

    kaslr_slice_starts(scratch, plan, table, order);

    if ( !kaslr_has_fix_ups(fixups, table->position +
                                    table->nr_rows * table->row_size) )
        scatter(mover, from, 0, 0, plan->nr_units);
    else
        for ( ; unit < plan->nr_units; unit = end, at += window.size )
        {
            end = begin_batch(mover, &window, moves, at, unit);
            memcpy(window.bytes, from + at, window.size);
            prefetch(from + at + window.size, window.size);
            kaslr_fix_up(fixups, window);
            scatter(mover, window.bytes, at, unit, end);
        }
}
