// SPDX-License-Identifier: GPL-2.0-only
/*
 * Register randomization. Of the registers that cost the same, the allocator takes
 * the first in its order of preference. This pass runs just before the allocator,
 * and draws that order anew for each function.
 */

#include "diversify.h"

#include "regs.h"
#include "function-abi.h"
#include "insn-config.h"
#include "df.h"
#include "ira.h"
#include "ira-int.h"

/* A register trades places only with one of its own cost. */
enum cost { UNSHUFFLED, CLOBBERED, CLOBBERED_REX, SAVED };

static enum cost cost_of(int regno)
{
	if (!GENERAL_REGNO_P(regno))
		return UNSHUFFLED;

	if (!default_function_abi.clobbers_full_reg_p(regno))
		return SAVED;

	return REX_INT_REGNO_P(regno) ? CLOBBERED_REX : CLOBBERED;
}

/* The result depends on @rank alone, so the last function's order needs no undoing. */
static void sort_class(int reg_class, const unsigned int *rank)
{
	short *regs = ira_class_hard_regs[reg_class];
	int count = ira_class_hard_regs_num[reg_class], i, j;

	for (i = 0; i < count; i++) {
		enum cost cost = cost_of(regs[i]);

		for (j = i + 1; j < count && cost != UNSHUFFLED; j++)
			if (cost_of(regs[j]) == cost && rank[regs[j]] < rank[regs[i]])
				std::swap(regs[i], regs[j]);

		ira_class_hard_reg_index[reg_class][regs[i]] = i;
	}
}

void shuffle_registers(void)
{
	unsigned int rank[FIRST_PSEUDO_REGISTER], i;
	struct stream stream;

	start_stream(&stream, "registers");
	for (i = 0; i < FIRST_PSEUDO_REGISTER; i++) {
		rank[i] = i;
		std::swap(rank[i], rank[draw_below(&stream, i + 1)]);
	}

	for (i = 0; i < N_REG_CLASSES; i++)
		sort_class(i, rank);
}
