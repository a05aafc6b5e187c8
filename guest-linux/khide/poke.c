// SPDX-License-Identifier: GPL-2.0-only
/*
 * text_poke_queue() for hidden code. Xen is told what the instruction should
 * do, and encodes it to fit the site; it pauses the other CPUs meanwhile, so
 * no INT3 is needed.
 */

#include <linux/memory.h>
#include <linux/unaligned.h>

#include <asm/sections.h>
#include <asm/text-patching.h>

#include "private.h"

#define CS_PREFIX	0x2e

static struct xen_khide_patch queue[XEN_KHIDE_MAX_PATCHES];
static unsigned int queued;

void khide_poke_finish(void)
{
	unsigned int done = 0;

	while (done < queued) {
		struct xen_khide_op op = {
			.u.patches = { (unsigned long)&queue[done], queued - done },
		};
		int err = khide_call(XEN_KHIDE_patch, &op);

		done += op.u.patches.done;
		if (WARN(err, "KHide: Xen refused a patch (%d)\n", err))
			done++;
	}

	/* The queue is a list of places in the code. */
	memset(queue, 0, queued * sizeof(*queue));
	queued = 0;
}

bool khide_poke_queue(void *addr, const void *insn)
{
	struct xen_khide_patch patch = {};

	if (!khide_hides(addr))
		return false;

	lockdep_assert_held(&text_mutex);

	if (khide_write_generated(addr, insn, CALL_INSN_SIZE))
		return true;

	patch.gpa = slow_virt_to_phys(addr);

	switch (*(const u8 *)insn) {
	case CALL_INSN_OPCODE:
	case JMP32_INSN_OPCODE:
		patch.form = XEN_KHIDE_FORM_branch;
		patch.distance = get_unaligned((s32 *)(insn + 1)) + CALL_INSN_SIZE;
		break;
	case RET_INSN_OPCODE:
		patch.form = XEN_KHIDE_FORM_return;
		break;
	case CS_PREFIX:		/* static calls' padded XOR */
		patch.form = XEN_KHIDE_FORM_zero;
		break;
	default:		/* anything else has no form, and is refused */
		if (!memcmp(insn, x86_nops[CALL_INSN_SIZE], CALL_INSN_SIZE))
			patch.form = XEN_KHIDE_FORM_nop;
	}

	if (queued == ARRAY_SIZE(queue)) {
		khide_poke_finish();
		cond_resched();
	}
	queue[queued++] = patch;

	return true;
}
