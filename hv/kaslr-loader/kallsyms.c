/* SPDX-License-Identifier: MIT */
/* The indexes of kallsyms, as Linux's scripts/kallsyms.c lays them out. */

#include "plan.h"

/* A name is its length, in one or two bytes of ULEB128, and its tokens. */
static bool skip_names(const uint8_t *dest, uint32_t *at, uint32_t end,
                       uint32_t count)
{
    for ( ; count; count-- )
    {
        if ( !fits(*at, 2, end) )
            return false;

        *at += dest[*at] & 0x80 ? 2 + (dest[*at] & 0x7f) + (dest[*at + 1] << 7)
                                : 1 + dest[*at];
    }

    return *at < end;
}

/* The markers say where the name of every 256th symbol starts. */
static bool write_markers(uint8_t *dest, const struct kaslr_plan *plan,
                          const uint32_t *order)
{
    const struct kaslr_symbols *symbols = &plan->symbols;
    const struct kaslr_table *table = &plan->tables[symbols->table];
    const struct kaslr_table *names = &plan->tables[symbols->name_table];
    uint32_t symbol = symbols->first, name = names->position, i;
    uint32_t marked = align_up(symbol, PLAN_SYMBOLS_PER_MARKER);

    for ( i = 0; i < plan->nr_units; i++ )
    {
        uint32_t symbols_end = symbol + slice_rows(table, order[i]);
        uint32_t names_end = name + slice_rows(names, order[i]);

        for ( ; marked < symbols_end; marked += PLAN_SYMBOLS_PER_MARKER )
        {
            if ( !skip_names(dest, &name, names_end, marked - symbol) )
                return false;

            symbol = marked;
            put32(dest + symbols->markers +
                  marked / PLAN_SYMBOLS_PER_MARKER * 4, name - symbols->names);
        }

        symbol = symbols_end;
        name = names_end;
    }

    return true;
}

static void renumber(uint32_t *numbers, uint32_t *starts,
                     const struct kaslr_plan *plan, const uint32_t *order)
{
    const struct kaslr_symbols symbols = plan->symbols;
    const struct kaslr_table table = plan->tables[symbols.table];
    const uint32_t nr_units = plan->nr_units;
    uint32_t old, unit, row;

    kaslr_slice_starts(starts, plan, &table, order);

    for ( old = 0; old < symbols.first; old++ )
        numbers[old] = old;

    for ( unit = 0; unit < nr_units; unit++ )
        for ( row = 0; row < slice_rows(&table, unit); row++ )
            numbers[old++] = symbols.first + starts[unit] + row;

    for ( ; old < symbols.count; old++ )
        numbers[old] = old;
}

/*
 * The index holds the symbols' numbers, sorted by name, in three big-endian
 * bytes each.  Symbols of equal name keep their places in it, so that a listing
 * by name reveals nothing of the functions' order.
 */
static bool write_name_index(uint8_t *index, uint32_t count,
                             const uint32_t *numbers)
{
    const uint8_t *end = index + 3 * count;

    for ( ; index < end; index += 3 )
    {
        uint32_t number = index[0] << 16 | index[1] << 8 | index[2];

        if ( number >= count )
            return false;

        number = numbers[number];
        index[0] = number >> 16;
        index[1] = number >> 8;
        index[2] = number;
    }

    return true;
}

enum kaslr_error kaslr_index_symbols(uint8_t *dest,
                                     const struct kaslr_plan *plan,
                                     const uint32_t *order, uint32_t *scratch)
{
    uint32_t *numbers = scratch + plan->nr_units;

    renumber(numbers, scratch, plan, order);

    return write_markers(dest, plan, order) &&
           write_name_index(dest + plan->symbols.name_index,
                            plan->symbols.count, numbers)
           ? KASLR_OK : KASLR_BAD_PLAN;
}
