/* SPDX-License-Identifier: GPL-2.0-only */
/* What a moving module and the kernel agree on. docs/adelie.md explains the terms. */

#ifndef _ASM_X86_ADELIE_ABI_H
#define _ASM_X86_ADELIE_ABI_H

#define ADELIE_VERSION		1

/* The section that holds a module's struct adelie_keys, and the offsets of its fields. */
#define ADELIE_KEYS_SECTION	".rodata..adelie"
#define ADELIE_KEYS_TOKEN	8
#define ADELIE_KEYS_SHIFT	16
#define ADELIE_KEYS_DELTA	32
#define ADELIE_KEYS_SIZE	64

/* Code in sections with this prefix stays at home. */
#define ADELIE_FIXED_TEXT	".text..fixed"

#ifndef __ASSEMBLY__

/* Modules include this file before all headers but compiler_types.h, so it can use no others. */
void adelie_enter(void);
void adelie_catch_up(void);
void *adelie_caller(void *return_address) __attribute_const__;

#ifdef ADELIE_PLUGIN
/* The stubs are added after modpost has run, and modpost must see the symbols that they use. */
asm(".globl adelie_enter, adelie_catch_up, adelie_running");
asm(".globl __x86_indirect_thunk_r15, __x86_return_thunk");

#define __builtin_return_address(level) adelie_caller(__builtin_return_address(level))
#endif

#endif /* __ASSEMBLY__ */

#endif /* _ASM_X86_ADELIE_ABI_H */
