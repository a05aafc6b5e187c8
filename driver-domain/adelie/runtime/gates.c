// SPDX-License-Identifier: GPL-2.0-only
/*
 * The CPU's mitigations turn a module's returns, and the jumps of its stubs, into
 * relative jumps to thunks in the kernel. Such a jump would miss once the module
 * has moved. So it is redirected to a page of gates, which is mapped right after
 * each generation. A gate is a copy of its thunk if a copy mitigates just as well,
 * and otherwise jumps to the thunk.
 */

#include <linux/khide-integrity.h>
#include <linux/unaligned.h>

#include <asm/nospec-branch.h>
#include <asm/text-patching.h>

#include "private.h"
#include "sections.h"

#define CS_PREFIX	0x2e

/* The mitigation of Indirect Target Selection needs each gate in a cache line's upper half. */
#define GATE_OFFSET(gate)	((gate) * 64 + 32)

static const u8 plain_return[] = { 0xc3, 0xcc };
static const u8 plain_jump[] = { 0x41, 0xff, 0xe7, 0xcc };	/* jmp *%r15 */
static const u8 retpoline[] = {
	0xe8, 0x01, 0x00, 0x00, 0x00, 0xcc,			/* call 1f; int3 */
	0x4c, 0x89, 0x3c, 0x24, 0xc3, 0xcc,			/* 1: mov %r15, (%rsp); ret */
};

/*
 * The return thunks of Retbleed, SRSO and call-depth tracking work only at their
 * own address. With those, a module must stay within a direct jump's reach of them.
 */
bool adelie_stays_near(void)
{
	return cpu_feature_enabled(X86_FEATURE_RETHUNK) && x86_return_thunk != its_return_thunk;
}

static u8 *target_of(u8 *branch)
{
	return branch + JMP32_INSN_SIZE + get_unaligned((s32 *)(branch + 1));
}

static void retarget(u8 *branch, const void *target)
{
	put_unaligned((u8 *)target - branch - JMP32_INSN_SIZE, (s32 *)(branch + 1));
}

static bool moves(const struct adelie_module *m, const void *code)
{
	return (unsigned long)code - m->home < m->size;
}

static void redirect(struct adelie_module *m, u8 *site, enum adelie_gate gate)
{
	site += *site == CS_PREFIX;
	if (*site != JMP32_INSN_OPCODE)
		return;

	m->gate_targets[gate] = target_of(site);
	retarget(site, (void *)m->home + m->size + GATE_OFFSET(gate));
}

/*
 * Call-depth tracking sends a call to "sarq $5, %gs:depth(%rip)", in the padding
 * before the function. Moving code needs an absolute operand there. That form is
 * one byte longer, so it starts a byte earlier, and the call is adjusted.
 */
static void account_absolutely(struct adelie_module *m, u8 *call)
{
	static const u8 relative[] = { 0x65, 0x48, 0xc1, 0x3d };
	static const u8 absolute[] = { 0x65, 0x48, 0xc1, 0x3c, 0x25 };
	u8 *pad = target_of(call);

	if (*call != CALL_INSN_OPCODE || !moves(m, pad) || !moves(m, pad - 1))
		return;

	if (!memcmp(pad, relative, sizeof(relative))) {
		s32 *operand = (s32 *)(pad + sizeof(relative));

		/* The shift count follows the operand. */
		put_unaligned(get_unaligned(operand) + (long)(operand + 1) + 1, operand);
		memcpy(pad - 1, absolute, sizeof(absolute));
	}
	if (!memcmp(pad - 1, absolute, sizeof(absolute)))
		retarget(call, pad - 1);
}

static void redirect_return(struct adelie_module *m, u8 *site)
{
	redirect(m, site, RETURN_GATE);
}

static void redirect_jump(struct adelie_module *m, u8 *site)
{
	redirect(m, site, JUMP_GATE);
}

/* Each row of the table starts with the relative address of a site. */
static void for_sites(struct adelie_module *m, const struct load_info *info, const char *table,
		      size_t row_size, void (*visit)(struct adelie_module *m, u8 *site))
{
	size_t size = 0;
	void *rows = find_section(info, table, &size);

	for (size_t at = 0; at < size; at += row_size)
		if (moves(m, offset_to_ptr(rows + at)))
			visit(m, offset_to_ptr(rows + at));
}

/* Call this after the kernel has patched the module, and while the module is still writable. */
void adelie_redirect_branches(struct adelie_module *m, const struct load_info *info)
{
	if (cpu_feature_enabled(X86_FEATURE_RETHUNK))
		for_sites(m, info, ".return_sites", sizeof(s32), redirect_return);
	for_sites(m, info, ".retpoline_sites", sizeof(s32), redirect_jump);

	if (cpu_feature_enabled(X86_FEATURE_CALL_DEPTH)) {
		for_sites(m, info, ".call_sites", sizeof(s32), account_absolutely);
		for_sites(m, info, ".altinstructions", sizeof(struct alt_instr), account_absolutely);
	}
}

/* Writes the gates into the read-only @page, which is going to be mapped at @address. */
void adelie_write_gates(const struct adelie_module *m, const void *page, unsigned long address)
{
	u8 code[GATE_OFFSET(NR_GATES)];

	memset(code, INT3_INSN_OPCODE, sizeof(code));
	if (adelie_stays_near()) {
		for (int gate = 0; gate < NR_GATES; gate++)
			if (m->gate_targets[gate])
				__text_gen_insn(code + GATE_OFFSET(gate), JMP32_INSN_OPCODE,
						(void *)address + GATE_OFFSET(gate),
						m->gate_targets[gate], JMP32_INSN_SIZE);
	} else {
		memcpy(code + GATE_OFFSET(RETURN_GATE), plain_return, sizeof(plain_return));
		if (cpu_feature_enabled(X86_FEATURE_RETPOLINE))
			memcpy(code + GATE_OFFSET(JUMP_GATE), retpoline, sizeof(retpoline));
		else
			memcpy(code + GATE_OFFSET(JUMP_GATE), plain_jump, sizeof(plain_jump));
	}

	if (!khide_write_generated((void *)page, code, sizeof(code))) {
		memcpy(adelie_unprotect(page), code, sizeof(code));
		adelie_protect();
	}
}
