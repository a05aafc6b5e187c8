/* SPDX-License-Identifier: MIT */

#include "fixup.h"

#define always_inline inline __attribute__((always_inline))

static always_inline void relocate(struct fixups *fixups, struct window window,
                                   enum kaslr_reloc_kind kind)
{
    const uint64_t width = kind == KASLR_RELOC_64 ? 8 : 4;
    const uint64_t offset = kind == KASLR_RELOC_INVERSE_32 ? -fixups->offset
                                                           : fixups->offset;
    const uint32_t base = fixups->base + window.start;
    struct kaslr_relocs list = fixups->relocs[kind];

    for ( ; list.count; list.count--, list.entries += 4 )
    {
        uint32_t at = get32(list.entries) - base;

        if ( at + width > window.size )
            break;

        if ( kind == KASLR_RELOC_64 )
            put64(window.bytes + at, get64(window.bytes + at) + offset);
        else
            put32(window.bytes + at, get32(window.bytes + at) + offset);
    }

    fixups->relocs[kind] = list;
}

static always_inline void repair_refs(struct fixups *fixups,
                                      struct window window, bool moving)
{
    const uint32_t *unit_moves = fixups->unit_moves, fixed = fixups->nr_units;
    struct kaslr_relocs list = fixups->refs;
    uint32_t last = fixups->last_ref - window.start, at;

    for ( ; list.count; list.count--, list.entries += 4, last = at )
    {
        uint32_t ref = get32(list.entries), unit = ref >> PLAN_REF_UNIT_SHIFT;
        uint32_t change;

        at = last + (ref & PLAN_REF_GAP);
        if ( unit > fixed )
            continue;
        if ( at + 4ULL > window.size )
            break;

        change = unit_moves[unit];
        if ( moving )
            change -= window.moves[at >> window.shift] &
                      -!!(ref & PLAN_REF_RELATIVE);
        put32(window.bytes + at, get32(window.bytes + at) + change);
    }

    fixups->refs = list;
    fixups->last_ref = last + window.start;
}

void kaslr_fix_up(struct fixups *fixups, struct window window)
{
    if ( window.moves )
        repair_refs(fixups, window, true);
    else
        repair_refs(fixups, window, false);

    relocate(fixups, window, KASLR_RELOC_64);
    relocate(fixups, window, KASLR_RELOC_INVERSE_32);
    relocate(fixups, window, KASLR_RELOC_32);
}

bool kaslr_has_fix_ups(const struct fixups *fixups, uint32_t end)
{
    unsigned int kind;

    for ( kind = 0; kind < KASLR_RELOC_KINDS; kind++ )
        if ( fixups->relocs[kind].count &&
             get32(fixups->relocs[kind].entries) - fixups->base < end )
            return true;

    return fixups->refs.count && fixups->last_ref < end;
}
