// SPDX-License-Identifier: GPL-2.0-only
/* Generates the offsets of fields that the files in assembly use. */

#include <linux/kbuild.h>
#include <linux/sched.h>

#include "private.h"

static void __used offsets(void)
{
	OFFSET(X86_preempt_count, pcpu_hot, preempt_count);
	OFFSET(TASK_start_time, task_struct, start_time);
	OFFSET(MODULE_keys, adelie_module, keys);
	OFFSET(DETACHED_return_address, adelie_detached, return_address);
}
