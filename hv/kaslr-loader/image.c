/* SPDX-License-Identifier: MIT */
/*
 * Reads a bzImage's header, and its payload: an ELF file followed by lists of
 * relocations.  The offsets are those of Documentation/arch/x86/boot.rst and
 * the ELF-64 specification.
 */

#include "identify.h"
#include "plan.h"
#include "xenveil-note.h"

#define SETUP_SECTS          0x1f1
#define SETUP_MAGIC          0x202
#define SETUP_VERSION        0x206
#define SETUP_PAYLOAD_OFFSET 0x248
#define SETUP_PAYLOAD_LENGTH 0x24c
#define SETUP_END            0x250

#define EHDR_SIZE 64
#define PHDR_SIZE 56
#define SHDR_SIZE 64
#define NHDR_SIZE 12

/* Real kernels shrink to a tenth at best, apart from their padding. */
#define MAX_RATIO       16
#define MAX_PADDING     (64U << 20)
#define MAX_RELOCS_SIZE (64U << 20)
#define MAX_NOTES_SIZE  (64U << 10)
#define MAX_PHDRS       64

enum { PT_LOAD = 1, PT_NOTE = 4, EM_X86_64 = 62, NT_GNU_BUILD_ID = 3 };

enum kaslr_error kaslr_check_expansion(uint64_t packed, uint64_t unpacked)
{
    return unpacked > MAX_PADDING + MAX_RATIO * packed ? KASLR_BOMB : KASLR_OK;
}

enum kaslr_error kaslr_check_bzimage(struct kaslr_payload *payload,
                                     const void *file, size_t size)
{
    const uint8_t *bytes = file;
    uint64_t offset, length;

    if ( size < SETUP_MAGIC + 4 || memcmp(bytes + SETUP_MAGIC, "HdrS", 4) )
        return KASLR_NOT_BZIMAGE;

    if ( size < SETUP_END )
        return KASLR_TRUNCATED;

    /* Older headers do not say where the payload is. */
    if ( get16(bytes + SETUP_VERSION) < 0x208 )
        return KASLR_NO_RELOCATIONS;

    offset = (bytes[SETUP_SECTS] + 1) * 512ULL +
             get32(bytes + SETUP_PAYLOAD_OFFSET);
    length = get32(bytes + SETUP_PAYLOAD_LENGTH);
    if ( !fits(offset, length, size) )
        return KASLR_TRUNCATED;

    if ( length < 8 )
        return KASLR_CORRUPT;

    /* Every payload ends in its decompressed size. */
    *payload = (struct kaslr_payload){
        offset, length, get32(bytes + offset + length - 4)
    };
    if ( payload->unpacked_size > KASLR_MAX_IMAGE_SIZE )
        return KASLR_TOO_LARGE;

    return kaslr_check_expansion(length, payload->unpacked_size);
}

static enum kaslr_error parse_notes(struct kaslr_image *image,
                                    const uint8_t *notes, uint64_t size)
{
    uint64_t at = 0;

    while ( fits(at, NHDR_SIZE, size) )
    {
        uint32_t name_size = get32(notes + at);
        uint32_t body_size = get32(notes + at + 4);
        uint32_t type = get32(notes + at + 8);
        const uint8_t *name = notes + at + NHDR_SIZE;

        at += NHDR_SIZE + align_up(name_size, 4);
        if ( !fits(at, body_size, size) )
            return KASLR_CORRUPT;

        if ( name_size == sizeof(XENVEIL_NOTE_NAME) &&
             !memcmp(name, XENVEIL_NOTE_NAME, name_size) )
        {
            if ( type == XENVEIL_NOTE_TYPE && body_size >= 8 &&
                 get32(notes + at) >= XENVEIL_NOTE_VERSION )
                image->layers = get32(notes + at + 4);
            if ( type == XENVEIL_NOTE_RANDOMIZED )
                image->randomized = true;
        }

        if ( type == NT_GNU_BUILD_ID && body_size <= KASLR_MAX_BUILD_ID &&
             name_size == sizeof("GNU") && !memcmp(name, "GNU", name_size) )
        {
            image->build_id = notes + at;
            image->build_id_size = body_size;
        }

        at += align_up(body_size, 4);
    }

    return KASLR_OK;
}

static enum kaslr_error parse_segment(struct kaslr_image *image,
                                      const uint8_t *elf, size_t size,
                                      const uint8_t *phdr)
{
    uint32_t type = get32(phdr);
    uint64_t offset = get64(phdr + 8), address = get64(phdr + 24);
    uint64_t file_size = get64(phdr + 32), memory_size = get64(phdr + 40);
    uint64_t alignment = get64(phdr + 48);

    if ( type != PT_LOAD && type != PT_NOTE )
        return KASLR_OK;

    if ( !fits(offset, file_size, size) )
        return KASLR_TRUNCATED;

    if ( !fits(address, memory_size, KASLR_MAX_IMAGE_SIZE) )
        return KASLR_TOO_LARGE;

    if ( type == PT_NOTE )
    {
        if ( file_size > MAX_NOTES_SIZE )
            return KASLR_CORRUPT;

        image->notes = (struct kaslr_range){ address, address + memory_size };
        return parse_notes(image, elf + offset, file_size);
    }

    if ( image->nr_segments == KASLR_MAX_SEGMENTS )
        return KASLR_TOO_LARGE;

    /* Segments must ascend, as kaslr_load() makes one pass upwards. */
    if ( file_size > memory_size || address < image->span.end ||
         (alignment & (alignment - 1)) || alignment > KASLR_MAX_IMAGE_SIZE )
        return KASLR_CORRUPT;

    if ( !image->nr_segments )
        image->span.start = address;
    image->span.end = address + memory_size;
    if ( alignment > image->alignment )
        image->alignment = alignment;

    image->segments[image->nr_segments++] =
        (struct kaslr_segment){ elf + offset, file_size, address };

    return KASLR_OK;
}

/*
 * Each list ascends and has a zero before it.  The words are addresses in the
 * top 2 GiB, so the zeros could not be mistaken for entries.  Linux 6.15
 * dropped the list in the middle.
 */
static enum kaslr_error parse_relocs(struct kaslr_image *image,
                                     const uint8_t *words, size_t size)
{
    struct kaslr_relocs lists[KASLR_RELOC_KINDS];
    unsigned int nr = 0;
    size_t i, count = size / 4;

    if ( size > MAX_RELOCS_SIZE )
        return KASLR_BAD_RELOCATIONS;

    /* libxenguest pads what it gunzips with zeros. */
    while ( count && !get32(words + (count - 1) * 4) )
        count--;

    if ( !count || get32(words) )
        return KASLR_OK;

    for ( i = 0; i < count; nr++ )
    {
        size_t first = ++i;

        if ( nr == KASLR_RELOC_KINDS )
            return KASLR_BAD_RELOCATIONS;

        while ( i < count && get32(words + i * 4) )
            i++;

        lists[nr] = (struct kaslr_relocs){ words + first * 4, i - first };
    }

    if ( size % 4 || nr < 2 || !lists[0].count )
        return KASLR_BAD_RELOCATIONS;

    image->relocs[KASLR_RELOC_64] = lists[0];
    image->relocs[KASLR_RELOC_32] = lists[nr - 1];
    if ( nr == KASLR_RELOC_KINDS )
        image->relocs[KASLR_RELOC_INVERSE_32] = lists[1];

    return KASLR_OK;
}

/* Loading needs no sections, so only a damaged plan's header is an error. */
static enum kaslr_error find_plan(struct kaslr_image *image, const uint8_t *elf,
                                  size_t size, uint64_t shoff, uint64_t shsize)
{
    uint64_t at = get16(elf + 62) * (uint64_t)SHDR_SIZE, names;

    if ( at >= shsize )
        return KASLR_OK;

    names = get64(elf + shoff + at + 24);

    for ( at = shoff; names < size && at < shoff + shsize; at += SHDR_SIZE )
    {
        uint64_t name = names + get32(elf + at), offset = get64(elf + at + 24);

        if ( !fits(name, sizeof(PLAN_SECTION), size) ||
             memcmp(elf + name, PLAN_SECTION, sizeof(PLAN_SECTION)) )
            continue;

        if ( !fits(offset, get64(elf + at + 32), size) )
            return KASLR_CORRUPT;

        image->plan = elf + offset;
        image->plan_size = get64(elf + at + 32);
    }

    return KASLR_OK;
}

enum kaslr_error kaslr_parse(struct kaslr_image *image, const void *payload,
                             size_t size)
{
    const uint8_t *elf = payload;
    uint64_t phoff, shoff, phsize, shsize, end, at;
    enum kaslr_error error = kaslr_identify(elf, size);

    *image = (struct kaslr_image){ .alignment = KASLR_ALIGN };

    if ( error )
        return error;

    if ( size < 4 || memcmp(elf, "\177ELF", 4) )
        return KASLR_NOT_LINUX;

    if ( size < EHDR_SIZE )
        return KASLR_TRUNCATED;

    if ( elf[4] != 2 || elf[5] != 1 || get16(elf + 18) != EM_X86_64 )
        return KASLR_NOT_X86_64;

    image->entry = get64(elf + 24);
    phoff = get64(elf + 32);
    shoff = get64(elf + 40);
    phsize = get16(elf + 56) * (uint64_t)PHDR_SIZE;
    shsize = get16(elf + 60) * (uint64_t)SHDR_SIZE;
    if ( get16(elf + 54) != PHDR_SIZE || phsize > MAX_PHDRS * PHDR_SIZE )
        return KASLR_CORRUPT;

    if ( !fits(phoff, phsize, size) || !fits(shoff, shsize, size) )
        return KASLR_TRUNCATED;

    for ( at = phoff; at < phoff + phsize; at += PHDR_SIZE )
    {
        error = parse_segment(image, elf, size, elf + at);
        if ( error )
            return error;
    }

    if ( image->entry < image->span.start || image->entry >= image->span.end ||
         image->span.start % KASLR_ALIGN )
        return KASLR_NOT_LINUX;

    /* objcopy puts the section headers last, so the relocations follow them. */
    end = shoff + shsize;

    return find_plan(image, elf, size, shoff, shsize) ?:
           parse_relocs(image, elf + end, size - end);
}

enum kaslr_error kaslr_check_relocatable(const struct kaslr_image *image)
{
    if ( image->randomized )
        return KASLR_RANDOMIZED;

    return image->relocs[KASLR_RELOC_32].count ? KASLR_OK
                                               : KASLR_NO_RELOCATIONS;
}
