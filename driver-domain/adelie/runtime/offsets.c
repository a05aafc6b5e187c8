// SPDX-License-Identifier: GPL-2.0-only
/* Generates the offsets of fields that entry.S and linker/shortcuts.S use. */

#include <linux/kbuild.h>
#include <linux/sched.h>

static void __used offsets(void)
{
	OFFSET(X86_preempt_count, pcpu_hot, preempt_count);
	OFFSET(TASK_start_time, task_struct, start_time);
#ifdef CONFIG_PREEMPT_RCU
	OFFSET(TASK_rcu_nesting, task_struct, rcu_read_lock_nesting);
	OFFSET(TASK_rcu_special, task_struct, rcu_read_unlock_special);
#endif
}
