/* SPDX-License-Identifier: MIT */
/* The entry area, which entry.c builds and stub.S runs in. */

#ifndef XENVEIL_ENTRY_H
#define XENVEIL_ENTRY_H

/* Stock Xen starts Linux here too, so the ramdisk behind is above ZONE_DMA. */
#define KASLR_ENTRY_ADDRESS  0x1000000

#define KASLR_ENTRY_TARGET   0x0ff8     /* the kernel's entry; stack below */
#define KASLR_ENTRY_PARAMS   0x1000     /* struct boot_params */
#define KASLR_ENTRY_PML4     0x2000
#define KASLR_ENTRY_PDPT     0x3000
#define KASLR_ENTRY_PDS      0x4000     /* the first GiB, and the kernel's */
#define KASLR_ENTRY_SIZE     0x7000

/* For firmware.S, which completes the start info with the memory map. */
#define KASLR_FIRMWARE_SIZE    0x1000
#define KASLR_START_INFO       (KASLR_ENTRY_ADDRESS + KASLR_ENTRY_SIZE)
#define KASLR_START_MEMMAP_MAX 127

/* The entry area has one PDPT, which maps this much. */
#define KASLR_PHYSICAL_LIMIT (512ULL << 30)

#endif /* XENVEIL_ENTRY_H */
