/* SPDX-License-Identifier: MIT */
/* Applies a kernel's relocations and its plan's references, both ascending. */

#ifndef XENVEIL_FIXUP_H
#define XENVEIL_FIXUP_H

#include "plan.h"

/* The relocations and references that have not been applied yet. */
struct fixups {
    uint32_t base;              /* position 0, as the relocations have it */
    uint64_t offset;
    struct kaslr_relocs relocs[KASLR_RELOC_KINDS];

    struct kaslr_relocs refs;
    uint32_t last_ref;
    uint32_t nr_units;
    const uint32_t *unit_moves; /* ends in a 0, for targets in no unit */
};

/*
 * A copy of the bytes that were linked at @start.  @moves says how far each
 * 2^@shift of them are going to move, and is NULL if they stay in place.
 */
struct window {
    uint8_t *bytes;
    uint32_t start, size;
    const uint32_t *moves;
    unsigned int shift;
};

/*
 * Applies each list up to its first entry outside the window.  An entry that is
 * in no window is thus left over at the end, which shows a corrupt image.
 */
void kaslr_fix_up(struct fixups *fixups, struct window window);

bool kaslr_has_fix_ups(const struct fixups *fixups, uint32_t end);

/* Copies a table, with its slices in @order. */
void kaslr_move_table(uint8_t *to, const uint8_t *from,
                      const struct kaslr_plan *plan,
                      const struct kaslr_table *table, const uint32_t *order,
                      struct fixups *fixups, uint32_t *scratch);
size_t kaslr_table_words(const struct kaslr_plan *plan);

#endif /* XENVEIL_FIXUP_H */
