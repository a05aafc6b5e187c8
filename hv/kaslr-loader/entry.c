/* SPDX-License-Identifier: MIT */
/* Builds the entry area: the stub, and an identity map for startup_64. */

#include "bytes.h"
#include "kaslr.h"

#define PAGE_SIZE     4096
#define PRESENT_WRITE 0x03
#define LARGE_PAGE    0x80

extern const uint8_t kaslr_stub_start[], kaslr_stub_end[];

static void map_gigabyte(uint8_t *area, unsigned int table, uint64_t gigabyte)
{
    uint64_t pd = KASLR_ENTRY_PDS + table * PAGE_SIZE, i;

    put64(area + KASLR_ENTRY_PDPT + gigabyte * 8,
          (KASLR_ENTRY_ADDRESS + pd) | PRESENT_WRITE);

    for ( i = 0; i < PAGE_SIZE / 8; i++ )
        put64(area + pd + i * 8,
              (gigabyte << 30) | (i << 21) | LARGE_PAGE | PRESENT_WRITE);
}

void kaslr_build_entry(void *dest, const struct kaslr_image *image,
                       const struct kaslr_layout *layout)
{
    uint64_t start = layout->physical_address;
    uint8_t *area = dest;

    memset(area, 0, KASLR_ENTRY_SIZE);
    memcpy(area, kaslr_stub_start,
           (uintptr_t)kaslr_stub_end - (uintptr_t)kaslr_stub_start);
    put64(area + KASLR_ENTRY_TARGET, start + image->entry - image->span.start);

    put64(area + KASLR_ENTRY_PML4,
          (KASLR_ENTRY_ADDRESS + KASLR_ENTRY_PDPT) | PRESENT_WRITE);
    map_gigabyte(area, 0, 0);
    map_gigabyte(area, 1, start >> 30);
    map_gigabyte(area, 2, (start + kaslr_image_size(image) - 1) >> 30);
}
