/* SPDX-License-Identifier: MIT */
/* The offsets are those of the PE and ELF specifications. */

#include "bytes.h"
#include "identify.h"

#define PE_POINTER      0x3c
#define PE_HEADER_SIZE  24
#define PE_SECTION_SIZE 40
#define PE_X86_64       0x8664

#define PT_LOAD           1
#define GRUB_MODULE_MAGIC 0x676d696d

static enum kaslr_error identify_pe(const uint8_t *file, size_t size)
{
    uint64_t at = get32(file + PE_POINTER);
    unsigned int sections;

    if ( !fits(at, PE_HEADER_SIZE, size) || memcmp(file + at, "PE\0", 4) )
        return KASLR_NOT_LINUX;

    if ( get16(file + at + 4) != PE_X86_64 )
        return KASLR_NOT_X86_64;

    sections = get16(file + at + 6);
    at += PE_HEADER_SIZE + get16(file + at + 20);

    for ( ; sections-- && fits(at, PE_SECTION_SIZE, size);
          at += PE_SECTION_SIZE )
        if ( !memcmp(file + at, ".linux\0", 8) )
            return KASLR_UNIFIED_IMAGE;

    return KASLR_EFI_PROGRAM;
}

/*
 * GRUB for PVH is a 32-bit file, and GRUB for PV a 64-bit one.  Each has a
 * segment for its modules.
 */
static enum kaslr_error identify_elf(const uint8_t *file, size_t size)
{
    bool wide = file[4] == 2;
    uint64_t at = wide ? get64(file + 32) : get32(file + 28);
    unsigned int count = get16(file + (wide ? 56 : 44)), step = wide ? 56 : 32;

    for ( ; count-- && fits(at, step, size); at += step )
    {
        uint64_t offset = wide ? get64(file + at + 8) : get32(file + at + 4);

        if ( get32(file + at) == PT_LOAD && fits(offset, 4, size) &&
             get32(file + offset) == GRUB_MODULE_MAGIC )
            return KASLR_GRUB;
    }

    return KASLR_OK;
}

enum kaslr_error kaslr_identify(const uint8_t *file, size_t size)
{
    if ( size < 64 )
        return KASLR_OK;

    if ( !memcmp(file, "07070", 5) )
        return KASLR_RAMDISK;

    if ( !memcmp(file, KASLR_UNPACKED_MAGIC, strlen(KASLR_UNPACKED_MAGIC)) )
        return KASLR_UNPACKED_COPY;

    if ( !memcmp(file, "MZ", 2) )
        return identify_pe(file, size);

    return memcmp(file, "\177ELF", 4) ? KASLR_OK : identify_elf(file, size);
}
