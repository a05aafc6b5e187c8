/* SPDX-License-Identifier: MIT */
/* Applies a kernel's relocations and its plan's references, both ascending. */

#ifndef XENVEIL_FIXUP_H
#define XENVEIL_FIXUP_H

#include "plan.h"

/* What is left to do. */
struct fixups {
    uint32_t base;              /* position 0, as the relocations have it */
    uint64_t offset;
    struct kaslr_relocs relocs[KASLR_RELOC_KINDS];

    struct kaslr_relocs refs;
    uint32_t last_ref;
    uint32_t nr_units;
    const uint32_t *unit_moves; /* and a 0 for all that stays put */
};

/*
 * A copy of what was linked at @start.  Unless it stays put, @moves says how
 * far each 2^@shift bytes of it are going to move.
 */
struct window {
    uint8_t *bytes;
    uint32_t start, size;
    const uint32_t *moves;
    unsigned int shift;
};

/*
 * Each list stops at its first entry outside the window.  An entry that is in
 * no window therefore stays in its list for good.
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
