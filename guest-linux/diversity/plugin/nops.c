// SPDX-License-Identifier: GPL-2.0-only
/*
 * NOP insertion, after "mach" and after lifting, when no other pass will drop
 * or reorder instructions. A NOP costs the same time at any length, so the
 * tuned mode draws lengths instead of inserting many.
 */

#include "diversify.h"
#include "nop-sizes.h"

/* Filler in a gap is never run. It traps, so that a near miss slides nowhere. */
#define GAP_PERCENT 40
#define MAX_FILLER 4

static const unsigned int percent_by_heat[] = { [COLD] = 6, [WARM] = 3, [HOT] = 0 };

/*
 * One NOP of each size, from 1 byte up. The assembler's .nops would have no entry
 * in the line table.
 */
static const char *const nops_by_size[MAX_SHIFT] = {
	"nop",
	"xchg %ax, %ax",
	"nopl (%rax)",
	"nopl 1(%rax)",
	"nopl 1(%rax,%rax)",
	"nopw 1(%rax,%rax)",
	"nopl 256(%rax)",
};

static const char *const fillers[MAX_FILLER] = {
	".skip 1, 0xcc", ".skip 2, 0xcc", ".skip 3, 0xcc", ".skip 4, 0xcc",
};

static rtx assembly(const char *text)
{
	return gen_rtx_ASM_INPUT_loc(VOIDmode, text, BUILTINS_LOCATION);
}

static void nop_before(rtx_insn *insn, unsigned int size)
{
	if (size)
		emit_insn_before_setloc(assembly(nops_by_size[size - 1]), insn, INSN_LOCATION(insn));
}

/* Returns a size from 1 to @most with a chance of @percent, and otherwise 0. */
static unsigned int draw_size(struct stream *stream, unsigned int percent, unsigned int most)
{
	return draw_below(stream, 100) < percent ? 1 + draw_below(stream, most) : 0;
}

/*
 * No NOP goes before an asm, which may mark the instruction before it, or into the
 * stub of a lifted call, which belongs to no basic block.
 */
static bool takes_nop(rtx_insn *insn)
{
	return is_instruction(insn) && !is_asm(insn) && BLOCK_FOR_INSN(insn);
}

void insert_flat_nops(unsigned int percent)
{
	struct stream stream;
	rtx_insn *insn;

	start_stream(&stream, "nops");
	for (insn = get_insns(); insn; insn = NEXT_INSN(insn))
		if (takes_nop(insn))
			nop_before(insn, draw_size(&stream, percent, MAX_FLAT_NOP));
}

void insert_tuned_nops(void)
{
	struct stream stream;
	rtx_insn *insn, *next;
	bool must_shift = true;

	start_stream(&stream, "nops");
	for (insn = get_insns(); insn; insn = next) {
		unsigned int size;

		next = NEXT_INSN(insn);
		if (is_gap(insn) && next_code(insn)) {
			size = draw_size(&stream, GAP_PERCENT, MAX_FILLER);
			if (size)
				emit_insn_after_noloc(assembly(fillers[size - 1]), insn, NULL);
		}

		must_shift |= starts_cold_part(insn);

		/* The CPU fuses a conditional jump with the test before it. */
		if (!takes_nop(insn) || any_condjump_p(insn))
			continue;

		if (must_shift)
			size = draw_below(&stream, MAX_SHIFT + 1);
		else
			size = draw_size(&stream, percent_by_heat[heat_of(insn)], MAX_TUNED_NOP);
		nop_before(insn, size);

		must_shift = CALL_P(insn) && next_code(insn) && !BARRIER_P(next_code(insn));
	}
}
