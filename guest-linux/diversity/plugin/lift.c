// SPDX-License-Identifier: GPL-2.0-only
/*
 * Call-site lifting. A return address on the stack would locate the code around
 * its call, so the call moves to a stub:
 *
 *		jmp stub		stub:	call function
 *	back:					jmp back
 *
 * Stubs go, in random order, into gaps that nothing runs through: after jumps
 * and returns, and where other calls were. A gap nearby keeps both jumps at two
 * bytes. The pass runs after "mach", as anything earlier would undo it.
 */

#include "diversify.h"

#include "insn-attr.h"
#include "output.h"

/* The reach of an 8-bit jump in bytes, less what other stubs and the NOPs are going to add. */
#define REACH 80

/*
 * The size that we assume for an asm. GCC's estimate counts its lines, but in the
 * kernel most of those lines fill other sections.
 */
#define ASM_SIZE 4

struct gap {
	rtx_insn *barrier;
	int position;
};

struct stub {
	rtx_insn *call;
	rtx_code_label *label, *back;
	unsigned int own_gap;
};

static bool may_lift(rtx_insn *insn, bool all)
{
	rtx_insn *next = insn;

	if (!CALL_P(insn) || SIBLING_CALL_P(insn) || find_reg_note(insn, REG_SETJMP, NULL))
		return false;

	/*
	 * A call that does not return must stay, since unreachable() may follow it, as
	 * an asm that marks the instruction before it.
	 */
	do {
		next = next_code(next);
	} while (next && (LABEL_P(next) || (NONJUMP_INSN_P(next) && is_asm(next))));

	return next && !BARRIER_P(next) && (all || heat_of(insn) != HOT);
}

/* Emits a jump to @label after @insn, and returns the barrier that follows the jump. */
static rtx_insn *jump_after(rtx_insn *insn, rtx_code_label *label, location_t location)
{
	rtx_jump_insn *jump = emit_jump_insn_after_setloc(targetm.gen_jump(label), insn, location);

	JUMP_LABEL(jump) = label;
	LABEL_NUSES(label)++;
	return emit_barrier_after(jump);
}

/* Replaces the call with a jump to its stub, and returns the barrier that follows the jump. */
static rtx_insn *cut_out(struct stub *stub)
{
	rtx_insn *barrier;

	stub->label = gen_label_rtx();
	stub->back = gen_label_rtx();
	emit_label_after(stub->back, stub->call);
	barrier = jump_after(stub->call, stub->label, INSN_LOCATION(stub->call));
	remove_insn(stub->call);
	set_block_for_insn(stub->call, NULL);
	return barrier;
}

static void paste(const struct stub *stub, rtx_insn *barrier)
{
	emit_label_after(stub->label, barrier);
	add_insn_after(stub->call, stub->label, NULL);
	jump_after(stub->call, stub->back, INSN_LOCATION(stub->call));
}

static unsigned int choose_gap(struct stream *stream, const vec<gap> &gaps, unsigned int own)
{
	unsigned int first = own, last = own, chosen;

	while (first && gaps[own].position - gaps[first - 1].position <= REACH)
		first--;
	while (last + 1 < gaps.length() && gaps[last + 1].position - gaps[own].position <= REACH)
		last++;

	if (first == last) {
		first -= first > 0;
		last += last + 1 < gaps.length();
	}
	if (first == last)
		return own;

	chosen = first + draw_below(stream, last - first);
	return chosen + (chosen >= own);
}

/*
 * Lifts the calls of a function's hot part or of its cold part, so that no stub is
 * in another section than its call. Returns the note that starts the cold part, or
 * NULL at the end of the function.
 */
static rtx_insn *lift_in_section(struct stream *stream, rtx_insn *insn, bool all)
{
	auto_vec<stub> stubs;
	auto_vec<gap> gaps;
	int position = 0;
	unsigned int i;

	for (; insn && !starts_cold_part(insn); insn = NEXT_INSN(insn)) {
		if (is_gap(insn)) {
			gaps.safe_push({ insn, position });
		} else if (is_instruction(insn)) {
			position += is_asm(insn) ? ASM_SIZE : get_attr_min_length(insn);
			if (may_lift(insn, all)) {
				stubs.safe_push({ insn, NULL, NULL, gaps.length() });
				gaps.safe_push({ NULL, position });
			}
		}
	}

	for (i = 0; i < stubs.length(); i++) {
		gaps[stubs[i].own_gap].barrier = cut_out(&stubs[i]);
		std::swap(stubs[i], stubs[draw_below(stream, i + 1)]);
	}

	for (i = 0; i < stubs.length(); i++)
		paste(&stubs[i], gaps[choose_gap(stream, gaps, stubs[i].own_gap)].barrier);

	return insn;
}

void lift_calls(bool all)
{
	struct stream stream;
	rtx_insn *cold;

	start_stream(&stream, "lift");
	cold = lift_in_section(&stream, get_insns(), all);
	if (cold)
		lift_in_section(&stream, NEXT_INSN(cold), all);
}
