/* SPDX-License-Identifier: MIT */
/* The KASLR loader, on made-up kernels and memory maps. */

#include <elf.h>

#include "bytes.h"
#include "check.h"
#include "random.h"
#include "xenveil-note.h"

#define MIB      (1ULL << 20)
#define START    (16 * MIB)
#define SPAN     (96 << 10)
#define SEGMENTS 3
#define NOTES    64     /* offset in the first segment */

struct kernel {
    uint8_t file[2 * SPAN];
    size_t size, elf_size;
    uint8_t expected[SPAN];     /* loaded, and moved by offset */
    uint64_t offset;
};

static void append(struct kernel *kernel, uint32_t word)
{
    put32(kernel->file + kernel->size, word);
    kernel->size += 4;
}

static void add_relocations(struct kernel *kernel, const Elf64_Phdr *phdrs)
{
    const uint64_t notes_size = phdrs[SEGMENTS].p_filesz;
    bool has_inverse = below(4);

    for ( unsigned int kind = 0; kind < KASLR_RELOC_KINDS; kind++ )
    {
        if ( kind == KASLR_RELOC_INVERSE_32 && !has_inverse )
            continue;

        append(kernel, 0);
        for ( unsigned int s = 0; s < SEGMENTS; s++ )
            /* Fields are unaligned, and two kinds never overlap. */
            for ( uint64_t at = 6 + kind * 8; at + 8 <= phdrs[s].p_filesz;
                  at += 24 * (1 + below(20)) )
            {
                uint8_t *word = kernel->expected + phdrs[s].p_paddr - START + at;
                bool starts_in_notes = !s && at - NOTES < notes_size;

                /* No field of a real kernel is half in its notes. */
                if ( starts_in_notes != (!s && at + 7 - NOTES < notes_size) )
                    continue;

                append(kernel, 0x80000000 + phdrs[s].p_paddr + at);
                if ( starts_in_notes )
                    continue;
                if ( kind == KASLR_RELOC_64 )
                    put64(word, get64(word) + kernel->offset);
                else
                    put32(word, get32(word) + (kind == KASLR_RELOC_32 ? 1 : -1) *
                                kernel->offset);
            }
    }
}

static void make_kernel(struct kernel *kernel)
{
    static const uint32_t note[] = {
        8, 8, XENVEIL_NOTE_TYPE, 0x766e6578, 0x006c6965, 1, XENVEIL_LAYER_KHIDE,
    };
    Elf64_Ehdr header = {
        .e_ident = { 0x7f, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB },
        .e_machine = EM_X86_64, .e_entry = START + 16,
        .e_phoff = sizeof(header), .e_phentsize = sizeof(Elf64_Phdr),
        .e_phnum = SEGMENTS + 1, .e_shnum = 1,
    };
    Elf64_Phdr phdrs[SEGMENTS + 1];
    size_t at = 512;

    memset(kernel, 0, sizeof(*kernel));
    kernel->offset = (1 + below(400)) * KASLR_ALIGN;

    for ( unsigned int s = 0; s < SEGMENTS; s++ )
    {
        uint64_t size = 8 * (32 + below(SPAN / SEGMENTS / 8 - 32));

        phdrs[s] = (Elf64_Phdr){
            .p_type = PT_LOAD, .p_offset = at, .p_filesz = size,
            .p_paddr = START + s * (SPAN / SEGMENTS),
            .p_memsz = s + 1 < SEGMENTS ? size : SPAN / SEGMENTS,
        };
        for ( uint64_t i = 0; i < size; i += 8 )
            put64(kernel->file + at + i, any());
        if ( !s )
            memcpy(kernel->file + at + NOTES, note, sizeof(note));
        memcpy(kernel->expected + phdrs[s].p_paddr - START, kernel->file + at,
               size);
        at += size;
    }

    phdrs[SEGMENTS] = (Elf64_Phdr){
        .p_type = PT_NOTE, .p_offset = 512 + NOTES, .p_paddr = START + NOTES,
        .p_filesz = sizeof(note), .p_memsz = sizeof(note),
    };
    header.e_shoff = at;
    memcpy(kernel->file, &header, sizeof(header));
    memcpy(kernel->file + sizeof(header), phdrs, sizeof(phdrs));
    kernel->size = kernel->elf_size = at + sizeof(Elf64_Shdr);

    add_relocations(kernel, phdrs);
}

/* Each buffer has its exact size, so that ASan sees any step outside. */
static enum kaslr_error load(const struct kernel *kernel, size_t size,
                             bool compare)
{
    uint8_t *file = memcpy(malloc(size), kernel->file, size), *dest = NULL;
    struct kaslr_image image;
    enum kaslr_error error = kaslr_parse(&image, file, size) ?:
                             kaslr_check_relocatable(&image);

    kaslr_check_bzimage(&(struct kaslr_payload){}, file, size);
    if ( !error && kaslr_image_size(&image) <= 4 * MIB )
    {
        dest = malloc(kaslr_image_size(&image));
        memset(dest, 0xaa, kaslr_image_size(&image));
        error = kaslr_load(dest, &image, kernel->offset);
    }

    if ( compare )
    {
        CHECK(!error && kaslr_image_size(&image) == SPAN);
        CHECK(!memcmp(dest, kernel->expected, SPAN));
        CHECK(image.layers == XENVEIL_LAYER_KHIDE);
    }

    free(dest);
    free(file);

    return error;
}

static struct kernel kernel;

static void relocation(void)
{
    make_kernel(&kernel);
    load(&kernel, kernel.size, true);
    /* libxenguest's gunzip leaves zeros behind the payload. */
    load(&kernel, kernel.size + 16, true);

    CHECK(load(&kernel, kernel.elf_size, false) == KASLR_NO_RELOCATIONS);
    CHECK(load(&kernel, kernel.elf_size + 12, false) == KASLR_BAD_RELOCATIONS);
    CHECK(load(&kernel, 4 + below(kernel.elf_size - 4), false) ==
          KASLR_TRUNCATED);

    append(&kernel, 0x80000000 + (below(2) ? START - 1 : START + SPAN - 3));
    CHECK(load(&kernel, kernel.size, false) == KASLR_BAD_RELOCATIONS);
}

static void corruption(void)
{
    make_kernel(&kernel);
    if ( !below(8) )
        memcpy(kernel.file + 0x202, "HdrS\x0f\x02", 6);

    for ( int i = 0; i < 20; i++ )
    {
        size_t at = below(4) ? below(640) : below(kernel.size);
        uint64_t value = awkward(), old = get64(kernel.file + (at & ~3));

        memcpy(kernel.file + (at & ~3), &value, 1 << below(4));
        CHECK(*kaslr_strerror(load(&kernel, below(8) ? kernel.size : below(700),
                                   false)));
        if ( below(4) )
            put64(kernel.file + (at & ~3), old);
    }
}

static bool is_slot(const struct kaslr_memory *memory, uint64_t at,
                    uint64_t size)
{
    bool in_ram = false;

    for ( unsigned int i = 0; i < memory->nr_ram; i++ )
        in_ram |= at >= memory->ram[i].start && at + size <= memory->ram[i].end;
    for ( unsigned int i = 0; i < memory->nr_busy; i++ )
        in_ram &= at + size <= memory->busy[i].start || at >= memory->busy[i].end;

    return in_ram && at >= START && at % KASLR_ALIGN == 0;
}

static uint64_t translate(const uint8_t *area, uint64_t address)
{
    uint64_t entry = KASLR_ENTRY_ADDRESS + KASLR_ENTRY_PML4;

    for ( int shift = 39; shift >= 21; shift -= 9 )
    {
        entry = get64(area + (entry & ~0xfffULL) - KASLR_ENTRY_ADDRESS +
                      (address >> shift & 511) * 8);
        CHECK(entry & 1);
    }

    return (entry & ~0xfffULL) + address % KASLR_ALIGN;
}

static void placement(void)
{
    struct kaslr_image image = {
        .span = { START, START + 1 + below(80 * MIB) },
        .alignment = KASLR_ALIGN, .entry = START,
    };
    struct kaslr_memory memory = {
        .ram = { { 0, below(400 * MIB) },
                 { 5070 * MIB, 5070 * MIB + below(2) * below(200 * MIB) } },
        .nr_ram = 2,
    };
    uint64_t size = align_up(kaslr_image_size(&image), KASLR_ALIGN), slots = 0;
    static uint8_t area[KASLR_ENTRY_SIZE];
    uint8_t bytes[KASLR_SEED_SIZE];
    struct kaslr_layout layout, again;

    for ( int i = below(4); i--; )
    {
        uint64_t start = below(300 * MIB);

        kaslr_reserve(&memory, start, start + 1 + below(40 * MIB));
    }

    for ( uint64_t at = 0; at < 5400 * MIB; at += KASLR_ALIGN )
        slots += is_slot(&memory, at, size);

    some_bytes(bytes, sizeof(bytes));
    CHECK(kaslr_place(&layout, &image, &memory, bytes) ==
          (slots ? KASLR_OK : KASLR_NO_ROOM));
    if ( !slots )
        return;

    CHECK(layout.physical_slots == slots);
    CHECK(is_slot(&memory, layout.physical_address, size));
    CHECK(layout.virtual_offset && layout.virtual_offset % KASLR_ALIGN == 0);
    CHECK(START + layout.virtual_offset + size <= 1024 * MIB);

    kaslr_place(&again, &image, &memory, bytes);
    CHECK(!memcmp(&layout, &again, sizeof(layout)));

    kaslr_build_entry(area, &image, &layout);
    CHECK(translate(area, KASLR_ENTRY_ADDRESS) == KASLR_ENTRY_ADDRESS);
    for ( uint64_t at = 0; at < size; at += KASLR_ALIGN )
        CHECK(translate(area, layout.physical_address + at) ==
              layout.physical_address + at);
}

/* Uniform draws exceed each bound with a probability of about 0.0001. */
static void uniformity(void)
{
    struct kaslr_image image = {
        .span = { START, START + 48 * MIB }, .alignment = KASLR_ALIGN,
    };
    struct kaslr_memory memory = { .ram = { { 0, 190 * MIB } }, .nr_ram = 1 };
    unsigned int virt[480] = {}, phys[64] = {}, joint[64] = {}, draws = 20000;

    for ( unsigned int i = 0; i < draws; i++ )
    {
        uint8_t bytes[KASLR_SEED_SIZE];
        struct kaslr_layout layout;
        unsigned int v, p;

        some_bytes(bytes, sizeof(bytes));
        kaslr_place(&layout, &image, &memory, bytes);
        CHECK(layout.virtual_slots == 480 && layout.physical_slots == 64);
        virt[v = layout.virtual_offset / KASLR_ALIGN - 1]++;
        phys[p = (layout.physical_address - START) / KASLR_ALIGN]++;
        joint[v % 8 * 8 + p % 8]++;
    }

    CHECK(chi_squared(virt, 480, draws) < 603);
    CHECK(chi_squared(phys, 64, draws) < 114);
    CHECK(chi_squared(joint, 64, draws) < 114);
}

/* RFC 8439, appendix A.1: test vectors 1, 2 and 3. */
static void chacha20(void)
{
    uint8_t key[KASLR_SEED_SIZE] = {};
    struct kaslr_random random;
    uint32_t words[32];

    kaslr_random_init(&random, key, KASLR_STREAM_BASE);
    for ( int i = 0; i < 32; i++ )
        words[i] = kaslr_random_word(&random);
    CHECK(!memcmp(words, "\x76\xb8\xe0\xad\xa0\xf1\x3d\x90", 8));
    CHECK(!memcmp(words + 15, "\xb2\xee\x65\x86\x9f\x07\xe7\xbe", 8));

    key[31] = 1;
    kaslr_random_init(&random, key, KASLR_STREAM_BASE);
    for ( int i = 0; i < 32; i++ )
        words[i] = kaslr_random_word(&random);
    CHECK(!memcmp(words + 16, "\x3a\xeb\x52\x24\xec\xf8\x49\x92", 8));
}

static void cmdline(void)
{
    static const struct {
        const char *text;
        enum kaslr_error error;
        struct kaslr_range last;
    } cases[] = {
        { "nokaslr", KASLR_NOKASLR, {} },
        { " a\tnokaslr\r\n", KASLR_NOKASLR, {} },
        { "xnokaslr nokaslr2 a=nokaslr mem=nopentium", KASLR_OK, {} },
        { "mem=128M", KASLR_OK, { 128 * MIB, UINT64_MAX } },
        { "memmap=1g", KASLR_OK, { 1024 * MIB, UINT64_MAX } },
        { "memmap=8M@1G,0x1000$010", KASLR_OK, { 8, 0x1008 } },
        { "memmap=4M!64M quiet", KASLR_OK, { 64 * MIB, 68 * MIB } },
    };
    static const char *const words[] = {
        "mem=", "memmap=", "nokaslr", " ", ",", "$", "@", "0x", "99999", "E",
        "\"", "\xff", "1",
    };
    unsigned int index = seed % (sizeof(cases) / sizeof(*cases));
    struct kaslr_memory memory = {};
    char text[2048] = "", *exact;

    CHECK(kaslr_apply_cmdline(&memory, cases[index].text) == cases[index].error);
    CHECK(memory.nr_busy == !!cases[index].last.end);
    CHECK(!memcmp(memory.busy, &cases[index].last, sizeof(*memory.busy)));

    for ( int i = below(200); i--; )
        strcat(text, words[below(sizeof(words) / sizeof(*words))]);
    kaslr_apply_cmdline(&memory, exact = strdup(text));
    CHECK(memory.nr_busy <= KASLR_MAX_RANGES);
    free(exact);
}

/* "load OFFSET": the payload on standard input, loaded, on standard output. */
static int load_stdin(uint64_t offset)
{
    static uint8_t payload[128 * MIB], loaded[128 * MIB];
    size_t size = fread(payload, 1, sizeof(payload), stdin);
    struct kaslr_image image;

    CHECK(!kaslr_parse(&image, payload, size));
    CHECK(!kaslr_check_relocatable(&image));
    CHECK(!kaslr_load(loaded, &image, offset));

    return !fwrite(loaded, kaslr_image_size(&image), 1, stdout);
}

int main(int argc, char **argv)
{
    if ( !strcmp(argv[1], "load") )
        return load_stdin(strtoull(argv[2], NULL, 0));

    return run_property((struct property[]){
        { "relocation", relocation }, { "corruption", corruption },
        { "placement", placement }, { "uniformity", uniformity },
        { "chacha20", chacha20 }, { "cmdline", cmdline }, {},
    }, argv);
}
