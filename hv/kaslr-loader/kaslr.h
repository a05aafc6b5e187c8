/* SPDX-License-Identifier: MIT */
/*
 * Loads an x86-64 Linux kernel at a random virtual and physical address, and
 * with its functions in a random order.
 *
 * The library does no I/O, allocates nothing and has no state of its own.
 * The image is untrusted.  A caller goes through these steps:
 *
 *   kaslr_check_bzimage()   on the file, before it decompresses the payload
 *   kaslr_parse()           on the payload
 *   kaslr_place()           draws a layout
 *   kaslr_load()            copies and relocates the kernel
 *   kaslr_build_entry()     writes the code that a PVH guest starts in
 *
 * To shuffle the functions too, kaslr_parse_plan(), kaslr_draw_order() and
 * kaslr_load_shuffled() take the place of kaslr_load().
 */

#ifndef XENVEIL_KASLR_H
#define XENVEIL_KASLR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "entry.h"

#define KASLR_SEED_SIZE      32
#define KASLR_ALIGN          (2ULL << 20)
#define KASLR_MAX_IMAGE_SIZE (512ULL << 20)
#define KASLR_MAX_SEGMENTS   16
#define KASLR_MAX_UNITS      1000000
#define KASLR_MAX_TABLES     16
#define KASLR_MAX_RANGES     16
#define KASLR_MAX_BUILD_ID   32
#define KASLR_RECORD_SIZE    640
#define KASLR_RELEASE_SIZE   65

enum kaslr_error {
    KASLR_OK,
    KASLR_NOT_LINUX,
    KASLR_NOT_BZIMAGE,
    KASLR_NOT_X86_64,
    KASLR_TRUNCATED,
    KASLR_CORRUPT,
    KASLR_TOO_LARGE,
    KASLR_NO_RELOCATIONS,
    KASLR_BAD_RELOCATIONS,
    KASLR_NOKASLR,
    KASLR_TOO_MANY_RANGES,
    KASLR_NO_ROOM,
    KASLR_BOMB,
    KASLR_RANDOMIZED,
    KASLR_NO_PLAN,
    KASLR_NEWER_PLAN,
    KASLR_BAD_PLAN,
    KASLR_TOO_MANY_UNITS,
    KASLR_GRUB,
    KASLR_UNIFIED_IMAGE,
    KASLR_EFI_PROGRAM,
    KASLR_RAMDISK,
    KASLR_UNPACKED_COPY,
};

/* The cause and the remedy, as a sentence without its full stop. */
const char *kaslr_strerror(enum kaslr_error error);

struct kaslr_range {
    uint64_t start, end;
};

struct kaslr_segment {
    const uint8_t *data;
    uint64_t size;
    uint64_t address;           /* physical, as linked */
};

enum kaslr_reloc_kind {
    KASLR_RELOC_64,
    KASLR_RELOC_INVERSE_32,
    KASLR_RELOC_32,
    KASLR_RELOC_KINDS,
};

struct kaslr_relocs {
    const uint8_t *entries;
    size_t count;
};

/* An image points into the payload, which must outlive it. */
struct kaslr_image {
    struct kaslr_segment segments[KASLR_MAX_SEGMENTS];
    unsigned int nr_segments;
    struct kaslr_range span;    /* physical, as linked, with the bss */
    struct kaslr_range notes;
    uint64_t alignment;
    uint64_t entry;
    struct kaslr_relocs relocs[KASLR_RELOC_KINDS];

    const uint8_t *build_id;
    size_t build_id_size;
    uint32_t layers;            /* XENVEIL_LAYER_*, from the kernel's note */
    bool randomized;            /* it is an output of "xenveil randomize" */

    const uint8_t *plan;
    size_t plan_size;
};

/* A checked plan, which points into the payload too.  See plan.h. */
struct kaslr_plan {
    uint32_t nr_units;
    uint32_t nr_tables;
    struct kaslr_table {
        const uint8_t *rows;
        uint32_t position, row_size, key, nr_rows;
    } tables[KASLR_MAX_TABLES];
    struct kaslr_relocs refs;
    struct kaslr_symbols {
        uint32_t count, first, table, name_table, names, markers, name_index;
    } symbols;
    uint32_t flag;
    uint32_t largest_slice;     /* in bytes, or up to twice that */
};

/* Where a bzImage has its compressed payload, and the size that it claims. */
struct kaslr_payload {
    uint64_t offset, size, unpacked_size;
};

/* The guest's memory, and what the kernel must stay clear of in it. */
struct kaslr_memory {
    struct kaslr_range ram[KASLR_MAX_RANGES];   /* must not overlap */
    unsigned int nr_ram;
    struct kaslr_range busy[KASLR_MAX_RANGES];
    unsigned int nr_busy;
};

struct kaslr_layout {
    uint64_t virtual_offset;
    uint64_t physical_address;
    uint64_t virtual_slots;     /* how many values each was drawn from */
    uint64_t physical_slots;
};

/* Refuses a bomb: no kernel's @packed bytes grow to so many @unpacked ones. */
enum kaslr_error kaslr_check_expansion(uint64_t packed, uint64_t unpacked);

enum kaslr_error kaslr_check_bzimage(struct kaslr_payload *payload,
                                     const void *file, size_t size);

/* This accepts a kernel without relocations, to learn its layers. */
enum kaslr_error kaslr_parse(struct kaslr_image *image, const void *payload,
                             size_t size);
enum kaslr_error kaslr_check_relocatable(const struct kaslr_image *image);

/* Refuses "nokaslr", and adds what mem= and memmap= take away to @memory. */
enum kaslr_error kaslr_apply_cmdline(struct kaslr_memory *memory,
                                     const char *cmdline);
enum kaslr_error kaslr_reserve(struct kaslr_memory *memory, uint64_t start,
                               uint64_t end);

enum kaslr_error kaslr_place(struct kaslr_layout *layout,
                             const struct kaslr_image *image,
                             const struct kaslr_memory *memory,
                             const uint8_t seed[KASLR_SEED_SIZE]);

static inline uint64_t kaslr_image_size(const struct kaslr_image *image)
{
    return image->span.end - image->span.start;
}

/* Fills all kaslr_image_size() bytes at @dest. */
enum kaslr_error kaslr_load(void *dest, const struct kaslr_image *image,
                            uint64_t virtual_offset);

enum kaslr_error kaslr_parse_plan(struct kaslr_plan *plan,
                                  const struct kaslr_image *image);

/*
 * An order lists each of the plan's units once.  Layout records keep only the
 * seed, so the order that a seed gives must never change.
 */
void kaslr_draw_order(uint32_t *order, uint32_t nr_units,
                      const uint8_t seed[KASLR_SEED_SIZE]);

/* Writes how far each unit moves, modulo 2^32.  Returns whether any does. */
bool kaslr_unit_moves(uint32_t *moves, const struct kaslr_plan *plan,
                      const uint32_t *order);

size_t kaslr_scratch_words(const struct kaslr_plan *plan);
enum kaslr_error kaslr_load_shuffled(void *dest,
                                     const struct kaslr_image *image,
                                     uint64_t virtual_offset,
                                     const struct kaslr_plan *plan,
                                     const uint32_t *order, uint32_t *scratch);

/*
 * Fills the KASLR_ENTRY_SIZE bytes that the guest will have at
 * KASLR_ENTRY_ADDRESS, which is also where it starts.
 */
void kaslr_build_entry(void *dest, const struct kaslr_image *image,
                       const struct kaslr_layout *layout);

/* The BIOS that takes an HVM guest to the entry area. */
extern const uint8_t kaslr_firmware[KASLR_FIRMWARE_SIZE];

/* Reads "uname -r" from a bzImage, or writes "".  It needs no escapes. */
void kaslr_read_release(char release[KASLR_RELEASE_SIZE], const void *file,
                        size_t size);

/*
 * Writes the layout record of docs/kaslr.md, and returns its length.  @plan is
 * NULL if the functions were not shuffled.
 */
size_t kaslr_format_record(char record[KASLR_RECORD_SIZE], const char *release,
                           const struct kaslr_image *image,
                           const struct kaslr_layout *layout,
                           const struct kaslr_plan *plan,
                           const uint8_t seed[KASLR_SEED_SIZE]);

#endif /* XENVEIL_KASLR_H */
