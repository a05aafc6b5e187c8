/* SPDX-License-Identifier: MIT */
/* Reads a shuffle plan, and says where an order puts its slices. */

#include "plan.h"

#define MAX_ROW_SIZE 64
#define MAX_SYMBOLS  (1U << 24)

static bool is_in_file(const struct kaslr_image *image, uint64_t position,
                       uint64_t size)
{
    uint64_t address = image->span.start + position;
    unsigned int i;

    for ( i = 0; i < image->nr_segments; i++ )
        if ( address >= image->segments[i].address &&
             fits(address - image->segments[i].address, size,
                  image->segments[i].size) )
            return true;

    return false;
}

static bool parse_tables(struct kaslr_plan *plan,
                         const struct kaslr_image *image, const uint8_t *data)
{
    const uint8_t *rows = data + plan->nr_tables * sizeof(struct plan_table);
    uint64_t end = 0;
    unsigned int i;

    for ( i = 0; i < plan->nr_tables; i++, rows += 2 * plan->nr_units )
    {
        struct kaslr_table *table = &plan->tables[i];
        struct plan_table stored;
        uint64_t nr_rows = 0;
        uint32_t unit, most = 0;

        memcpy(&stored, data + i * sizeof(stored), sizeof(stored));
        *table = (struct kaslr_table){
            .rows = rows, .position = stored.position,
            .row_size = stored.row_size, .key = stored.key,
        };

        for ( unit = 0; unit < plan->nr_units; unit++ )
        {
            nr_rows += slice_rows(table, unit);
            most |= slice_rows(table, unit);
        }

        if ( table->key >= PLAN_KEYS || table->row_size > MAX_ROW_SIZE ||
             table->row_size < (table->key == PLAN_KEY_NONE ? 1 : 4) ||
             table->position < end ||
             !is_in_file(image, table->position, nr_rows * table->row_size) )
            return false;

        table->nr_rows = nr_rows;
        if ( most * table->row_size > plan->largest_slice )
            plan->largest_slice = most * table->row_size;
        end = table->position + nr_rows * table->row_size;
    }

    plan->refs.entries = rows;

    return true;
}

static bool parse_symbols(struct kaslr_plan *plan,
                          const struct kaslr_image *image,
                          const struct plan_header *header)
{
    uint64_t count = header->nr_symbols;
    uint64_t nr_markers = (count + PLAN_SYMBOLS_PER_MARKER - 1) /
                          PLAN_SYMBOLS_PER_MARKER;

    plan->symbols = (struct kaslr_symbols){
        .count = count, .first = header->first_symbol,
        .table = header->symbol_table, .name_table = header->name_table,
        .names = header->names, .markers = header->markers,
        .name_index = header->name_index,
    };

    return count <= MAX_SYMBOLS &&
           header->symbol_table < plan->nr_tables &&
           header->name_table < plan->nr_tables &&
           fits(header->first_symbol,
                plan->tables[header->symbol_table].nr_rows, count) &&
           plan->tables[header->name_table].row_size == 1 &&
           plan->tables[header->name_table].position >= header->names &&
           is_in_file(image, header->markers, 4 * nr_markers) &&
           is_in_file(image, header->name_index, 3 * count);
}

enum kaslr_error kaslr_parse_plan(struct kaslr_plan *plan,
                                  const struct kaslr_image *image)
{
    struct plan_header header;

    if ( !image->plan )
        return KASLR_NO_PLAN;

    if ( image->plan_size >= 4 && get32(image->plan) > PLAN_VERSION )
        return KASLR_NEWER_PLAN;

    if ( image->plan_size < sizeof(header) )
        return KASLR_BAD_PLAN;

    memcpy(&header, image->plan, sizeof(header));
    if ( header.nr_units > KASLR_MAX_UNITS )
        return KASLR_TOO_MANY_UNITS;

    if ( !header.version || header.nr_units < 2 || !header.nr_tables ||
         header.nr_tables > KASLR_MAX_TABLES ||
         image->plan_size !=
         sizeof(header) + 4ULL * header.nr_refs +
         header.nr_tables * (sizeof(struct plan_table) + 2 * header.nr_units) )
        return KASLR_BAD_PLAN;

    *plan = (struct kaslr_plan){
        .nr_units = header.nr_units, .nr_tables = header.nr_tables,
        .refs.count = header.nr_refs, .flag = header.flag,
    };

    return parse_tables(plan, image, image->plan + sizeof(header)) &&
           parse_symbols(plan, image, &header) &&
           is_in_file(image, plan->flag, 1) ? KASLR_OK : KASLR_BAD_PLAN;
}

void kaslr_slice_starts(uint32_t *starts, const struct kaslr_plan *plan,
                        const struct kaslr_table *table, const uint32_t *order)
{
    const uint32_t nr_units = plan->nr_units;
    uint32_t i, row = 0;

    for ( i = 0; i < nr_units; i++ )
    {
        uint32_t unit = order[i], rows = slice_rows(table, unit);

        starts[unit] = row;
        row += rows;
    }
}

bool kaslr_unit_moves(uint32_t *moves, const struct kaslr_plan *plan,
                      const uint32_t *order)
{
    const struct kaslr_table code = plan->tables[0];
    uint32_t unit, row = 0, any = 0;

    kaslr_slice_starts(moves, plan, &code, order);

    for ( unit = 0; unit < plan->nr_units; unit++ )
    {
        moves[unit] = (moves[unit] - row) * code.row_size;
        any |= moves[unit];
        row += slice_rows(&code, unit);
    }

    return any;
}
