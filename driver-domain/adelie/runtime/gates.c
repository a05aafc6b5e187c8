// SPDX-License-Identifier: GPL-2.0-only
/*
 * The CPU's mitigations turn a module's returns, and the jumps of its stubs, into
 * relative jumps to thunks in the kernel. Such a jump would miss once the module
 * has moved. So it is redirected to a page of gates, which is mapped right after
 * each generation. A gate is a copy of its thunk if a copy mitigates just as well,
 * and otherwise jumps to the thunk. A generation that is near the kernel also has a
 * direct gate for each stub, which spares the stub its indirect jump.
 */

#include <linux/khide.h>
#include <linux/khide-integrity.h>
#include <linux/unaligned.h>

#include <asm/nospec-branch.h>
#include <asm/text-patching.h>

#include "private.h"
#include "sections.h"

#define CS_PREFIX	0x2e

/* The mitigation of Indirect Target Selection needs each gate in a cache line's upper half. */
#define GATE_OFFSET(gate)	((gate) * 64 + 32)

#define DIRECT_GATE_SIZE	8
#define DIRECT_GATE_OFFSET(n)	(GATE_OFFSET(NR_GATES) + (n) * DIRECT_GATE_SIZE)

/* A stub ends with a load of its destination and a jump to a thunk, as in linker/stubs.S. */
#define LOAD_SIZE		7
#define LOAD_DESTINATION	3
#define STUB_JUMP_SIZE		6
#define BRIEF_STUB_SIZE		(LOAD_SIZE + STUB_JUMP_SIZE + 1)

static const u8 load_r11[] = { 0x49, 0xc7, 0xc3 };

static const u8 plain_gates[NR_GATES][4] = {
	[RETURN_GATE] =	{ 0xc3, 0xcc, 0xcc, 0xcc },		/* ret */
	[JUMP_GATE] =	{ 0x41, 0xff, 0xe7, 0xcc },		/* jmp *%r15 */
	[BRIEF_GATE] =	{ 0x41, 0xff, 0xe3, 0xcc },		/* jmp *%r11 */
};

/* call 1f; int3; 1: mov %reg, (%rsp); ret */
static const u8 retpolines[NR_GATES][12] = {
	[JUMP_GATE] =	{ 0xe8, 0x01, 0x00, 0x00, 0x00, 0xcc, 0x4c, 0x89, 0x3c, 0x24, 0xc3, 0xcc },
	[BRIEF_GATE] =	{ 0xe8, 0x01, 0x00, 0x00, 0x00, 0xcc, 0x4c, 0x89, 0x1c, 0x24, 0xc3, 0xcc },
};

/*
 * The return thunks of Retbleed, SRSO and call-depth tracking work only at their
 * own address. With those, a module must stay within a direct jump's reach of them.
 */
bool adelie_stays_near(void)
{
	return cpu_feature_enabled(X86_FEATURE_RETHUNK) && x86_return_thunk != its_return_thunk;
}

/* Direct gates can be read, and would show where the functions are that KHide hides. */
static bool jumps_directly(void)
{
	return adelie_stays_near() && !khide_enabled;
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

/* Overwrites the code from @start to @end with a jump to a new direct gate. */
static void add_direct_gate(struct adelie_module *m, u8 *start, u8 *end, s32 destination)
{
	memset(start, INT3_INSN_OPCODE, end - start);
	*start = JMP32_INSN_OPCODE;
	retarget(start, (void *)m->home + m->size + DIRECT_GATE_OFFSET(m->nr_destinations));
	m->destinations[m->nr_destinations++] = destination;
}

static bool is_brief(const u8 *load)
{
	return !memcmp(load, load_r11, sizeof(load_r11));
}

/* Has the stub skip ahead to the usual way out, which follows the brief one. */
static void skip_if_brief(struct adelie_module *m, u8 *site)
{
	u8 *load = site - LOAD_SIZE;

	if (is_brief(load)) {
		memset(load, INT3_INSN_OPCODE, BRIEF_STUB_SIZE);
		__text_gen_insn(load, JMP8_INSN_OPCODE, load, load + BRIEF_STUB_SIZE, JMP8_INSN_SIZE);
	}
}

static void redirect_jump(struct adelie_module *m, u8 *site)
{
	u8 *load = site - LOAD_SIZE;
	bool brief = is_brief(load);

	if (*load == JMP8_INSN_OPCODE)
		return;

	if (jumps_directly()) {
		/* The usual way out still overwrites %r15, which would give the address away. */
		add_direct_gate(m, brief ? load : site, site + STUB_JUMP_SIZE,
				get_unaligned((s32 *)(load + LOAD_DESTINATION)));
	} else {
		redirect(m, site, brief ? BRIEF_GATE : JUMP_GATE);
	}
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

/* A brief call cannot be preempted, which would defeat a kernel that preempts at any point. */
void adelie_choose_calls(struct adelie_module *m, const struct load_info *info)
{
	if (preempt_model_preemptible())
		for_sites(m, info, ".retpoline_sites", sizeof(s32), skip_if_brief);
}

/* Call this after the kernel has patched the module, and while the module is still writable. */
int adelie_redirect_branches(struct adelie_module *m, const struct load_info *info)
{
	size_t size = 0;

	if (jumps_directly() && find_section(info, ".retpoline_sites", &size)) {
		m->destinations = kvmalloc_array(size / sizeof(s32), sizeof(s32), GFP_KERNEL);
		if (!m->destinations)
			return -ENOMEM;
	}

	if (cpu_feature_enabled(X86_FEATURE_RETHUNK))
		for_sites(m, info, ".return_sites", sizeof(s32), redirect_return);
	for_sites(m, info, ".retpoline_sites", sizeof(s32), redirect_jump);

	if (cpu_feature_enabled(X86_FEATURE_CALL_DEPTH)) {
		for_sites(m, info, ".call_sites", sizeof(s32), account_absolutely);
		for_sites(m, info, ".altinstructions", sizeof(struct alt_instr), account_absolutely);
	}

	m->gate_pages = PFN_UP(DIRECT_GATE_OFFSET(m->nr_destinations));
	return 0;
}

static void write_direct_gates(const struct adelie_module *m, const void *pages,
			       unsigned long address)
{
	for (unsigned int n = 0; n < m->nr_destinations;) {
		unsigned long offset = DIRECT_GATE_OFFSET(n);
		unsigned int end = min(m->nr_destinations,
				       n + (u32)(PAGE_SIZE - offset_in_page(offset)) / DIRECT_GATE_SIZE);
		u64 *gate = adelie_unprotect(pages + offset);
		u32 next = address + offset + JMP32_INSN_SIZE;

		/* Each gate is a jump and three INT3s. */
		for (; n < end; n++, next += DIRECT_GATE_SIZE)
			*gate++ = 0xcccccc0000000000 | JMP32_INSN_OPCODE |
				  (u64)(u32)(m->destinations[n] - next) << 8;
		adelie_protect();
	}
}

/* Writes the gates into the read-only @pages, which are going to be mapped at @address. */
void adelie_write_gates(const struct adelie_module *m, const void *pages, unsigned long address)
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
		for (int gate = 0; gate < NR_GATES; gate++) {
			if (gate != RETURN_GATE && cpu_feature_enabled(X86_FEATURE_RETPOLINE))
				memcpy(code + GATE_OFFSET(gate), retpolines[gate], sizeof(*retpolines));
			else
				memcpy(code + GATE_OFFSET(gate), plain_gates[gate], sizeof(*plain_gates));
		}
	}

	if (!khide_write_generated((void *)pages, code, sizeof(code))) {
		memcpy(adelie_unprotect(pages), code, sizeof(code));
		adelie_protect();
	}

	write_direct_gates(m, pages, address);
}
