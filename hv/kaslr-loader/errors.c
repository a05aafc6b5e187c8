/* SPDX-License-Identifier: MIT */

#include "kaslr.h"

const char *kaslr_strerror(enum kaslr_error error)
{
    switch ( error )
    {
    case KASLR_OK:
        break;

    case KASLR_NOT_LINUX:
        return "the image is not a Linux kernel; use a bzImage (vmlinuz)";

    case KASLR_NOT_BZIMAGE:
        return "the image is a bare ELF file, in which lost relocations would "
               "go unnoticed; use the bzImage (vmlinuz)";

    case KASLR_NOT_X86_64:
        return "the image is not an x86-64 kernel; use a 64-bit one";

    case KASLR_TRUNCATED:
        return "the kernel image is truncated; copy or install it again";

    case KASLR_CORRUPT:
        return "the kernel image is corrupt; copy or install it again";

    case KASLR_TOO_LARGE:
        return "the kernel exceeds the limits of 512 MiB and 16 segments; "
               "use a smaller one";

    case KASLR_NO_RELOCATIONS:
        return "the kernel image has no relocations; use the bzImage (vmlinuz) "
               "of a kernel built with CONFIG_RANDOMIZE_BASE=y";

    case KASLR_BAD_RELOCATIONS:
        return "the kernel's relocations are truncated or corrupt; copy or "
               "install the image again";

    case KASLR_NOKASLR:
        return "the guest's command line has \"nokaslr\"; remove that word, "
               "or set kaslr = \"off\"";

    case KASLR_TOO_MANY_RANGES:
        return "mem= and memmap= reserve more than 15 ranges; merge some";

    case KASLR_NO_ROOM:
        return "the guest's memory has no room for the kernel beside its "
               "ramdisk; raise memory=";

    case KASLR_BOMB:
        return "the kernel image unpacks to more than 64 MiB plus 16 times its "
               "size, as a decompression bomb does; use a real kernel";

    case KASLR_RANDOMIZED:
        return "the kernel image is already randomized; use the one that it "
               "was made from, or boot it with kaslr = \"off\"";

    case KASLR_NO_PLAN:
        return "the kernel has no shuffle plan, so its functions cannot move; "
               "use \"base\" instead of \"function\", or xenveil's guest kernel";

    case KASLR_NEWER_PLAN:
        return "the kernel's shuffle plan is of a newer format; upgrade "
               "xenveil, or use \"base\" instead of \"function\"";

    case KASLR_BAD_PLAN:
        return "the kernel's shuffle plan is corrupt; copy or install the "
               "image again";

    case KASLR_TOO_MANY_UNITS:
        return "the kernel exceeds the limit of 1,000,000 functions; use "
               "\"base\" instead of \"function\"";

    case KASLR_GRUB:
        return "the file is GRUB, which loads a kernel out of the builder's "
               "sight; name the guest's own kernel (vmlinuz), or use "
               "bootloader = \"pygrub\"";

    case KASLR_UNIFIED_IMAGE:
        return "the file is a unified kernel image, which only UEFI starts; "
               "name the kernel and the ramdisk in it, as from "
               "'objcopy -O binary -j .linux FILE vmlinuz' and '-j .initrd'";

    case KASLR_EFI_PROGRAM:
        return "the file is an EFI program, such as a boot loader; name the "
               "kernel (vmlinuz) that it would start";

    case KASLR_RAMDISK:
        return "the file is a ramdisk; name it with ramdisk=, and a bzImage "
               "(vmlinuz) as the kernel";

    case KASLR_UNPACKED_COPY:
        return "the file is a kernel's unpacked copy, which the builder finds "
               "by itself; name the bzImage (vmlinuz) that it was made from";
    }

    return "no error";
}
