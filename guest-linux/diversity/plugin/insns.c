// SPDX-License-Identifier: GPL-2.0-only
/* What the passes ask about GCC's final list of instructions. */

#include "diversify.h"

#include "predict.h"

enum heat heat_of(rtx_insn *insn)
{
	profile_count entry = ENTRY_BLOCK_PTR_FOR_FN(cfun)->count;
	basic_block block = BLOCK_FOR_INSN(insn);

	if (!block || !entry.nonzero_p() || !block->count.initialized_p())
		return block && probably_never_executed_bb_p(cfun, block) ? COLD : WARM;

	if (probably_never_executed_bb_p(cfun, block) || block->count < entry.apply_scale(1, 10))
		return COLD;

	return block->count > entry.apply_scale(3, 2) ? HOT : WARM;
}

bool is_instruction(rtx_insn *insn)
{
	return NONDEBUG_INSN_P(insn) && GET_CODE(PATTERN(insn)) != USE &&
	       GET_CODE(PATTERN(insn)) != CLOBBER;
}

bool is_asm(rtx_insn *insn)
{
	rtx body = PATTERN(insn);

	if (GET_CODE(body) == PARALLEL && GET_CODE(XVECEXP(body, 0, 0)) == ASM_INPUT)
		return true;

	return GET_CODE(body) == ASM_INPUT || asm_noperands(body) >= 0;
}

bool starts_cold_part(rtx_insn *insn)
{
	return NOTE_P(insn) && NOTE_KIND(insn) == NOTE_INSN_SWITCH_TEXT_SECTIONS;
}

/* Returns the next instruction, label or barrier, or NULL. */
rtx_insn *next_code(rtx_insn *insn)
{
	do {
		insn = NEXT_INSN(insn);
	} while (insn && !is_instruction(insn) && !LABEL_P(insn) && !BARRIER_P(insn));

	return insn;
}

/*
 * Is this a barrier that execution never passes? After a call or
 * __builtin_unreachable(), a barrier rests on a promise that objtool may not know
 * of, so those do not count.
 */
bool is_gap(rtx_insn *insn)
{
	rtx_insn *last = BARRIER_P(insn) ? prev_nonnote_nondebug_insn(insn) : NULL;

	if (last && CALL_P(last))
		return SIBLING_CALL_P(last);

	return last && JUMP_P(last) && (simplejump_p(last) || returnjump_p(last));
}
