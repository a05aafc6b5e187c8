/* SPDX-License-Identifier: MIT */
/*
 * The shuffle plan: a section of the kernel's ELF file that is not loaded.
 * guest-linux/fgkaslr/planner writes it.  Numbers are little-endian, and a
 * position is a distance from the start of the loaded image.
 *
 *   struct plan_header
 *   struct plan_table  tables[nr_tables]       by position
 *   uint16_t           rows[nr_tables][nr_units]
 *   uint32_t           refs[nr_refs]           by position
 *
 * A unit is a function, or the cold part of one.  Each table is a run of
 * slices, one for each unit, that must stand in the order of the units.
 * Table 0 is the code itself.
 */

#ifndef XENVEIL_PLAN_H
#define XENVEIL_PLAN_H

#include "bytes.h"
#include "kaslr.h"

#define PLAN_SECTION ".xenveil.plan"
#define PLAN_VERSION 1

struct plan_header {
    uint32_t version;
    uint32_t nr_units;
    uint32_t nr_tables;
    uint32_t nr_refs;
    uint32_t flag;              /* a byte that becomes 1 if any unit moves */

    /* kallsyms */
    uint32_t nr_symbols;
    uint32_t first_symbol;      /* the first that is in a unit */
    uint32_t symbol_table;      /* which table is in kallsyms_offsets */
    uint32_t name_table;        /* which table is in kallsyms_names */
    uint32_t names;
    uint32_t markers;
    uint32_t name_index;        /* kallsyms_seqs_of_names */
};

/* What the first 32 bits of each row say about the row's own unit. */
enum plan_key {
    PLAN_KEY_NONE,
    PLAN_KEY_RELATIVE,          /* a distance from the row */
    PLAN_KEY_ABSOLUTE,
    PLAN_KEY_NEGATED,
    PLAN_KEYS,
};

struct plan_table {
    uint32_t position;
    uint32_t row_size;
    uint32_t key;
};

/*
 * A reference is a 32-bit field, other than a row's key, that changes when
 * units move.  Its entry holds its distance from the reference before, and the
 * unit that it points into.  Unit nr_units stands for any target that does not
 * move.  An entry with a higher unit changes nothing, and only adds distance.
 */
#define PLAN_REF_GAP        0x7ff
#define PLAN_REF_RELATIVE   0x800
#define PLAN_REF_UNIT_SHIFT 12

/* A row of kallsyms_markers stands for this many symbols. */
#define PLAN_SYMBOLS_PER_MARKER 256

static inline uint32_t slice_rows(const struct kaslr_table *table,
                                  uint32_t unit)
{
    return get16(table->rows + 2 * (size_t)unit);
}

/* In which row of @table each unit's slice starts, when they are in @order. */
void kaslr_slice_starts(uint32_t *starts, const struct kaslr_plan *plan,
                        const struct kaslr_table *table, const uint32_t *order);

/* Rebuilds the two indexes of kallsyms, whose tables are in @order by now. */
enum kaslr_error kaslr_index_symbols(uint8_t *dest,
                                     const struct kaslr_plan *plan,
                                     const uint32_t *order, uint32_t *scratch);

#endif /* XENVEIL_PLAN_H */
