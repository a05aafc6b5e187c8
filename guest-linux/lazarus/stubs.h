/* SPDX-License-Identifier: GPL-2.0-only */

#ifndef _LAZARUS_STUBS_H
#define _LAZARUS_STUBS_H

#include <linux/types.h>

#include <asm/lazarus.h>

extern u8 lazarus_stubs[], lazarus_gates[], lazarus_stubs_end[];
extern u8 lazarus_vectors[][LAZARUS_STUB_SIZE], lazarus_vector_gates[][LAZARUS_GATE_SIZE];
extern u8 lazarus_syscalls[][LAZARUS_STUB_SIZE];
extern u8 lazarus_sysenter[], lazarus_syscall32[], lazarus_syscall32_ignore[];
extern u8 lazarus_sysenter_gate[];

/* A row of the table that the LAZARUS_JUMP macro fills. */
struct lazarus_jump {
	u8 *from, *to;
};

extern const struct lazarus_jump __lazarus_jumps[], __lazarus_jumps_end[];

static inline bool in_stubs(const u8 *code)
{
	return code >= lazarus_stubs && code < lazarus_stubs_end;
}

static inline unsigned long runs_at(const u8 *code)
{
	return in_stubs(code) ? LAZARUS_BASE + (code - lazarus_stubs) : (unsigned long)code;
}

#endif /* _LAZARUS_STUBS_H */
