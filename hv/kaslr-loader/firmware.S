/* SPDX-License-Identifier: MIT */
/*
 * Takes SeaBIOS's place in an HVM guest whose kernel the builder has loaded.
 * hvmloader has set up PCI and made the tables and the memory map.  This puts
 * those where Linux looks for them, and goes on to stub.S as a PVH guest would.
 *
 * A real BIOS would get the kernel from QEMU, which keeps a copy that the guest
 * can read at any time.
 *
 * Only the guest runs this code.  hvmloader puts it right below 1 MiB.
 */

#include "entry.h"

#define GUEST(label)  (0x100000 - KASLR_FIRMWARE_SIZE + label - kaslr_firmware)
#define BIOS_SEGMENT  0xf0000

/* hvmloader's struct seabios_info */
#define INFO_TABLES         0x1010
#define INFO_NR_TABLES      0x1014
#define INFO_E820           0x1018
#define INFO_NR_E820        0x101c

/* struct hvm_start_info, version 1 */
#define START_MEMMAP        40
#define START_MEMMAP_COUNT  48

/* Of the pointers to ACPI's, SMBIOS's and the MP tables, ACPI's is longest. */
#define POINTER_SIZE        36
#define PIR_SIGNATURE       0x52495024
#define PIR_SIZE            6
#define TABLE_ROOM          0x400

#define FLAT_CS             0x08
#define FLAT_DS             0x10

        .section .rodata
        .balign 16
        .globl  kaslr_firmware
        .hidden kaslr_firmware
        .code16
kaslr_firmware:
real_mode:
        cli
        cld
        lgdtl   %cs:GUEST(gdt_pointer) - BIOS_SEGMENT
        mov     $0x11, %eax             /* CR0.ET and PE */
        mov     %eax, %cr0
        ljmpl   $FLAT_CS, $GUEST(protected_mode)

        .code32
protected_mode:
        mov     $FLAT_DS, %eax
        mov     %eax, %ds
        mov     %eax, %es
        mov     %eax, %ss

        /* reboot=bios and S3 return here, but a kernel cannot boot twice. */
        btsl    $0, GUEST(has_run)
        jc      reboot

        mov     INFO_TABLES, %ebx
        mov     $BIOS_SEGMENT, %ebp
        xor     %edx, %edx
1:      cmp     INFO_NR_TABLES, %edx
        jae     3f
        mov     (%ebx, %edx, 4), %esi
        mov     $POINTER_SIZE, %ecx
        cmpl    $PIR_SIGNATURE, (%esi)
        jne     2f
        movzwl  PIR_SIZE(%esi), %ecx
2:      mov     %ebp, %edi
        rep movsb
        add     $TABLE_ROOM, %ebp
        inc     %edx
        jmp     1b
3:
        /* A PVH map entry is an e820 entry and four bytes of padding. */
        mov     $KASLR_START_INFO, %ebx
        mov     INFO_E820, %esi
        mov     START_MEMMAP(%ebx), %edi
        xor     %edx, %edx
4:      cmp     INFO_NR_E820, %edx
        jae     5f
        mov     $5, %ecx
        rep movsl
        add     $4, %edi
        inc     %edx
        cmp     $KASLR_START_MEMMAP_MAX, %edx
        jb      4b
5:      mov     %edx, START_MEMMAP_COUNT(%ebx)

        mov     $KASLR_ENTRY_ADDRESS, %eax
        jmp     *%eax

        /* Reboot by a triple fault.  The null descriptor gives an empty IDT. */
reboot:
        lidt    GUEST(gdt)
        ud2

        .balign 8
gdt:
        .quad   0
        .quad   0x00cf9b000000ffff      /* FLAT_CS */
        .quad   0x00cf93000000ffff      /* FLAT_DS */
gdt_pointer:
        .word   gdt_pointer - gdt - 1
        .long   GUEST(gdt)
has_run:
        .long   0

        /* The reset vector */
        .org    kaslr_firmware + KASLR_FIRMWARE_SIZE - 16
        .code16
        jmp     real_mode
        .org    kaslr_firmware + KASLR_FIRMWARE_SIZE

        .section .note.GNU-stack, "", @progbits
