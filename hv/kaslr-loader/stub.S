/* SPDX-License-Identifier: MIT */
/*
 * The guest's first instructions: from the PVH boot protocol to Linux's 64-bit
 * one.  The kernel's own PVH entry will not do.  Before 6.12 it runs only at
 * its link address, and it never sets KASLR_FLAG, without which the direct
 * map, vmalloc, vmemmap and modules stay where they are.
 *
 * Only the guest runs this code.  %ebx points to struct hvm_start_info.
 */

#include "entry.h"

#define AREA(offset)  (KASLR_ENTRY_ADDRESS + (offset))
#define GUEST(label)  AREA(label - kaslr_stub_start)
#define PARAM(offset) AREA(KASLR_ENTRY_PARAMS + (offset))

/* struct hvm_start_info, version 1 */
#define START_NR_MODULES    12
#define START_MODLIST       16
#define START_CMDLINE       24
#define START_RSDP          32
#define START_MEMMAP        40
#define START_MEMMAP_COUNT  48

/* struct boot_params */
#define ACPI_RSDP_ADDR      0x070
#define EXT_RAMDISK_IMAGE   0x0c0
#define EXT_RAMDISK_SIZE    0x0c4
#define E820_ENTRIES        0x1e8
#define HDR_VERSION         0x206
#define HDR_TYPE_OF_LOADER  0x210
#define HDR_LOADFLAGS       0x211
#define HDR_RAMDISK_IMAGE   0x218
#define HDR_RAMDISK_SIZE    0x21c
#define HDR_CMD_LINE_PTR    0x228
#define E820_TABLE          0x2d0

#define E820_MAX            128
#define E820_RESERVED       2
#define LOADER_XEN          0x90
#define KASLR_FLAG          0x02
#define BOOT_CS             0x10
#define BOOT_DS             0x18

.macro copy from, to
        mov     \from, %eax
        mov     %eax, \to
.endm

        .section .rodata
        .balign 16
        .globl  kaslr_stub_start, kaslr_stub_end
        .hidden kaslr_stub_start, kaslr_stub_end
        .code32
kaslr_stub_start:
        cld
        movw    $0x020c, PARAM(HDR_VERSION)
        movb    $LOADER_XEN, PARAM(HDR_TYPE_OF_LOADER)
        movb    $KASLR_FLAG, PARAM(HDR_LOADFLAGS)
        copy    START_CMDLINE(%ebx), PARAM(HDR_CMD_LINE_PTR)
        copy    START_RSDP(%ebx), PARAM(ACPI_RSDP_ADDR)
        copy    START_RSDP+4(%ebx), PARAM(ACPI_RSDP_ADDR+4)

        /* The first module is the ramdisk. */
        cmpl    $0, START_NR_MODULES(%ebx)
        je      1f
        mov     START_MODLIST(%ebx), %esi
        copy    0(%esi), PARAM(HDR_RAMDISK_IMAGE)
        copy    4(%esi), PARAM(EXT_RAMDISK_IMAGE)
        copy    8(%esi), PARAM(HDR_RAMDISK_SIZE)
        copy    12(%esi), PARAM(EXT_RAMDISK_SIZE)
1:
        /* A PVH map entry is an e820 entry and four bytes of padding. */
        mov     START_MEMMAP(%ebx), %esi
        mov     $PARAM(E820_TABLE), %edi
        xor     %edx, %edx
2:      cmp     START_MEMMAP_COUNT(%ebx), %edx
        jae     3f
        mov     $5, %ecx
        rep movsl
        add     $4, %esi
        inc     %edx
        cmp     $E820_MAX - 1, %edx
        jb      2b
3:
        /* The ISA hole, which the kernel's PVH entry reserves too. */
        movl    $0xa0000, 0(%edi)
        movl    $0x60000, 8(%edi)
        movl    $E820_RESERVED, 16(%edi)
        inc     %edx
        mov     %dl, PARAM(E820_ENTRIES)

        lgdt    GUEST(gdt_pointer)
        mov     $0x20, %eax             /* CR4.PAE */
        mov     %eax, %cr4
        mov     $AREA(KASLR_ENTRY_PML4), %eax
        mov     %eax, %cr3
        mov     $0xc0000080, %ecx       /* EFER */
        rdmsr
        bts     $8, %eax                /* LME */
        wrmsr
        mov     $0x80000011, %eax       /* CR0.PG, ET and PE */
        mov     %eax, %cr0
        ljmp    $BOOT_CS, $GUEST(long_mode)

        .code64
long_mode:
        mov     $BOOT_DS, %eax
        mov     %eax, %ds
        mov     %eax, %es
        mov     %eax, %ss
        mov     $AREA(KASLR_ENTRY_TARGET), %esp
        mov     $PARAM(0), %esi
        jmp     *(%rsp)

        .balign 8
gdt:
        .quad   0, 0
        .quad   0x00af9b000000ffff      /* BOOT_CS */
        .quad   0x00cf93000000ffff      /* BOOT_DS */
gdt_pointer:
        .word   gdt_pointer - gdt - 1
        .long   GUEST(gdt)
kaslr_stub_end:

        .section .note.GNU-stack, "", @progbits
