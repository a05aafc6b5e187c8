/* SPDX-License-Identifier: MIT */
/*
 * A made-up kernel with a shuffle plan, which can be linked in any order.  Its
 * units are on average as large, and as full of references, as real ones.
 */

#ifndef MODEL_H
#define MODEL_H

#include <elf.h>

#include "check.h"
#include "plan.h"

#define MODEL_START   0x1000000
#define MODEL_BASE    (0xffffffff80000000 + MODEL_START)
#define FIXED_SYMBOLS 5

enum { CODE, EXTABLE, NAMES, SYMBOLS, ORC_IP, ORC, MCOUNT, TABLES };

static const struct plan_table table_kinds[TABLES] = {
    [CODE] = { 0, 16, PLAN_KEY_NONE },
    [EXTABLE] = { 0, 12, PLAN_KEY_RELATIVE },
    [NAMES] = { 0, 1, PLAN_KEY_NONE },
    [SYMBOLS] = { 0, 4, PLAN_KEY_NEGATED },
    [ORC_IP] = { 0, 4, PLAN_KEY_RELATIVE },
    [ORC] = { 0, 6, PLAN_KEY_NONE },
    [MCOUNT] = { 0, 8, PLAN_KEY_ABSOLUTE },
};

struct words {
    uint32_t *at;
    size_t count;
};

struct model {
    struct plan_header header;
    struct plan_table tables[TABLES];
    uint16_t *rows[TABLES];
    uint64_t salt;
    uint32_t pointers, size;

    /* What the last link made. */
    uint8_t *image;
    uint64_t offset;
    uint32_t *addresses, last_ref;
    struct words refs, relocs[KASLR_RELOC_KINDS];
};

static void push(struct words *list, uint32_t word)
{
    if ( !(list->count & (list->count + 1)) )
        list->at = realloc(list->at, 8 * (list->count + 1));
    list->at[list->count++] = word;
}

/*
 * Reseeds the generator, so that a unit's contents are the same in any order.
 */
static void recall(const struct model *m, unsigned int table, uint32_t unit)
{
    state = m->salt + table * 0x1000000ULL + unit;
    state = any();
}

static uint32_t name_size(void)
{
    return below(50) ? 2 + below(20) : 131 + below(100);
}

static void make_model(struct model *m, uint32_t nr_units)
{
    uint32_t at = 64, symbols = 0;

    *m = (struct model){ .salt = any() };
    for ( unsigned int t = 0; t < TABLES; t++ )
        m->rows[t] = calloc(nr_units, 2);
    m->addresses = calloc(nr_units + 1, 4);

    for ( uint32_t u = 0; u < nr_units; u++ )
    {
        m->rows[CODE][u] = 1 + below(below(8) ? 20 : 130);
        m->rows[EXTABLE][u] = below(40) ? 0 : 1 + below(4);
        symbols += m->rows[SYMBOLS][u] = below(5);
        m->rows[ORC_IP][u] = m->rows[ORC][u] = 1 + below(m->rows[CODE][u]);
        m->rows[MCOUNT][u] = !!below(5);
        recall(m, NAMES, u);
        for ( unsigned int i = 0; i < m->rows[SYMBOLS][u]; i++ )
            m->rows[NAMES][u] += name_size();
    }

    for ( unsigned int t = 0; t < TABLES; t++ )
    {
        m->tables[t] = table_kinds[t];
        m->tables[t].position = at;
        for ( uint32_t u = 0; u < nr_units; u++ )
            at += m->rows[t][u] * table_kinds[t].row_size;
        at += below(3) * below(1500);
    }

    symbols += 2 * FIXED_SYMBOLS;
    m->pointers = at;
    at += 8 * nr_units;
    m->header = (struct plan_header){
        .version = PLAN_VERSION, .nr_units = nr_units, .nr_tables = TABLES,
        .nr_symbols = symbols, .first_symbol = FIXED_SYMBOLS,
        .symbol_table = SYMBOLS, .name_table = NAMES,
        .names = m->tables[NAMES].position - 20,
        .flag = at, .name_index = at + 1, .markers = at + 1 + 3 * symbols,
    };
    m->size = m->header.markers + 4 * (symbols / 256 + 1);
    m->image = malloc(m->size);
}

static void free_model(struct model *m)
{
    for ( unsigned int t = 0; t < TABLES; t++ )
        free(m->rows[t]);
    for ( unsigned int k = 0; k < KASLR_RELOC_KINDS; k++ )
        free(m->relocs[k].at);
    free(m->refs.at);
    free(m->addresses);
    free(m->image);
}

static void add_reloc(struct model *m, enum kaslr_reloc_kind kind, uint32_t at)
{
    push(&m->relocs[kind], (uint32_t)MODEL_BASE + at);
}

/* Records a reference to the unit, and returns the unit's position. */
static uint32_t refer_to(struct model *m, uint32_t unit, uint32_t at,
                         uint32_t relative)
{
    for ( ; at - m->last_ref > PLAN_REF_GAP; m->last_ref += PLAN_REF_GAP )
        push(&m->refs, ~0U);
    push(&m->refs, unit << PLAN_REF_UNIT_SHIFT | relative | (at - m->last_ref));
    m->last_ref = at;

    return m->addresses[unit];
}

/* Records a reference to a random unit, or to something outside all units. */
static uint32_t add_ref(struct model *m, uint32_t at, uint32_t relative)
{
    uint32_t nr_units = m->header.nr_units;

    return refer_to(m, below(4) ? below(nr_units) : nr_units, at, relative);
}

static void link_code(struct model *m, uint32_t at, uint32_t end)
{
    for ( ; at < end; at += 4 )
    {
        uint32_t word = any(), kind = below(128);

        if ( kind < 14 )
            word = add_ref(m, at, PLAN_REF_RELATIVE) - at - 4;
        else if ( kind < 17 )
        {
            word = MODEL_BASE + m->offset + (kind == 14 ? add_ref(m, at, 0) : 8);
            add_reloc(m, KASLR_RELOC_32, at);
        }
        else if ( kind == 17 )
        {
            /* This word refers to a per-CPU variable. */
            word = refer_to(m, m->header.nr_units, at, PLAN_REF_RELATIVE) -
                   m->offset - at;
            add_reloc(m, KASLR_RELOC_INVERSE_32, at);
        }
        put32(m->image + at, word);
    }
}

static void link_names(struct model *m, uint32_t at, uint32_t unit,
                       uint32_t *numbers, uint32_t *number)
{
    for ( unsigned int i = 0; i < m->rows[SYMBOLS][unit]; i++, ++*number )
    {
        uint32_t size = name_size();

        numbers[i] = *number;
        if ( *number % 256 == 0 )
            put32(m->image + m->header.markers + *number / 256 * 4,
                  at - m->header.names);

        memset(m->image + at, unit + i, size);
        if ( size <= 128 )
            m->image[at] = size - 1;
        else
            put16(m->image + at, 0x180 | ((size - 2) & 0x7f));
        at += size;
    }
}

static void link_row(struct model *m, unsigned int table, uint32_t at,
                     uint32_t code)
{
    uint8_t *row = m->image + at;

    if ( table == SYMBOLS )
        put32(row, -1 - code);
    else if ( table == ORC )
        put32(row + 1, any());
    else if ( table == MCOUNT )
    {
        put64(row, MODEL_BASE + m->offset + code);
        add_reloc(m, KASLR_RELOC_64, at);
    }
    else
        put32(row, code - at);

    if ( table == EXTABLE )
        put32(row + 4, add_ref(m, at + 4, PLAN_REF_RELATIVE) - at - 4);
}

/* Names sort in the reverse of their linked order. */
static void link_name_index(struct model *m, uint32_t *numbers)
{
    uint32_t count = m->header.nr_symbols, unit = 0, row = 0;

    for ( uint32_t old = 0; old < count; old++ )
    {
        uint8_t *entry = m->image + m->header.name_index + 3 * (count - 1 - old);
        uint32_t number = old;

        if ( old >= FIXED_SYMBOLS && old < count - FIXED_SYMBOLS )
        {
            while ( row == m->rows[SYMBOLS][unit] )
                unit++, row = 0;
            number = numbers[4 * unit + row++];
        }

        entry[0] = number >> 16;
        entry[1] = number >> 8;
        entry[2] = number;
    }
}

/* Links the units in this order, or in the plan's own if @order is NULL. */
static void link_model(struct model *m, const uint32_t *order, uint64_t offset)
{
    uint32_t nr_units = m->header.nr_units, number = FIXED_SYMBOLS;
    uint32_t *numbers = calloc(nr_units, 16), at = m->tables[CODE].position;
    uint64_t outer_state = state;

    memset(m->image, 0, m->size);
    m->offset = offset;
    m->refs.count = m->last_ref = 0;
    for ( unsigned int k = 0; k < KASLR_RELOC_KINDS; k++ )
        m->relocs[k].count = 0;

    for ( uint32_t i = 0; i < nr_units; i++ )
    {
        uint32_t u = order ? order[i] : i;

        m->addresses[u] = at;
        at += 16 * m->rows[CODE][u];
        m->image[m->header.flag] |= u != i;
    }

    put32(m->image, MODEL_BASE + offset);
    add_reloc(m, KASLR_RELOC_32, 0);
    recall(m, TABLES, 0);
    link_code(m, 4, m->tables[CODE].position);

    for ( unsigned int t = 0; t < TABLES; t++ )
    {
        uint32_t row_size = m->tables[t].row_size;

        at = m->tables[t].position;
        for ( uint32_t i = 0; i < nr_units; i++ )
        {
            uint32_t u = order ? order[i] : i, rows = m->rows[t][u];

            recall(m, t, u);
            if ( t == CODE )
                link_code(m, at, at + rows * row_size);
            else if ( t == NAMES )
                link_names(m, at, u, numbers + 4 * u, &number);
            else
                for ( uint32_t row = 0; row < rows; row++ )
                    link_row(m, t, at + row * row_size, m->addresses[u] + row);
            at += rows * row_size;
        }
    }

    recall(m, TABLES, 1);
    for ( at = m->pointers; at < m->header.flag; at += 8 )
    {
        put64(m->image + at, MODEL_BASE + offset + add_ref(m, at, 0));
        add_reloc(m, KASLR_RELOC_64, at);
    }

    link_name_index(m, numbers);
    free(numbers);
    state = outer_state;
}

/* Returns the model as an ELF file with relocations, which the caller frees. */
static uint8_t *model_payload(struct model *m, size_t *size)
{
    static const char names[] = "\0" PLAN_SECTION;
    Elf64_Ehdr header = {
        .e_ident = { 0x7f, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB },
        .e_machine = EM_X86_64, .e_entry = MODEL_START,
        .e_phoff = sizeof(header), .e_phentsize = sizeof(Elf64_Phdr),
        .e_phnum = 1, .e_shnum = 2,
    };
    Elf64_Phdr segment = {
        .p_type = PT_LOAD, .p_offset = sizeof(header) + sizeof(segment),
        .p_vaddr = MODEL_BASE, .p_paddr = MODEL_START,
        .p_filesz = m->size, .p_memsz = m->size,
    };
    Elf64_Shdr sections[2] = { [1].sh_name = 1 };
    char *payload;
    FILE *out = open_memstream(&payload, size);

    link_model(m, NULL, 0);
    m->header.nr_refs = m->refs.count;

    fwrite(&header, sizeof(header), 1, out);
    fwrite(&segment, sizeof(segment), 1, out);
    fwrite(m->image, m->size, 1, out);

    sections[1].sh_offset = ftell(out);
    fwrite(&m->header, sizeof(m->header), 1, out);
    fwrite(m->tables, sizeof(m->tables), 1, out);
    for ( unsigned int t = 0; t < TABLES; t++ )
        fwrite(m->rows[t], 2, m->header.nr_units, out);
    fwrite(m->refs.at, 4, m->refs.count, out);
    sections[0].sh_offset = ftell(out);
    sections[1].sh_size = ftell(out) - sections[1].sh_offset;

    fwrite(names, sizeof(names), 1, out);
    header.e_shoff = ftell(out);
    fwrite(sections, sizeof(sections), 1, out);

    for ( unsigned int k = 0; k < KASLR_RELOC_KINDS; k++ )
    {
        fwrite("\0\0\0", 4, 1, out);
        if ( m->relocs[k].count )
            fwrite(m->relocs[k].at, 4, m->relocs[k].count, out);
    }

    fclose(out);

    return memcpy(payload, &header, sizeof(header));
}

#endif
