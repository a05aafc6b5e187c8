// SPDX-License-Identifier: GPL-2.0-only
/*
 * The text of /proc/adelie, which is also reported to "xenveil status". It must
 * never hold an address. docs/adelie.md has the format.
 */

#include <linux/proc_fs.h>
#include <linux/seq_buf.h>
#include <linux/seq_file.h>

#include "private.h"

#define LINE_SIZE	256

static void describe_stacks(struct seq_buf *text)
{
	unsigned long misses;
	unsigned int stacks;

	adelie_count_stacks(&stacks, &misses);
	seq_buf_printf(text, "* period_ms=%u places=%llu stacks=%u stack_misses=%lu\n",
		       adelie_period_ms, adelie_places(), stacks, misses);
}

static void describe_module(struct seq_buf *text, const struct adelie_module *m)
{
	ktime_t now = ktime_get(), oldest = now;
	unsigned int live = 0;

	if (m->why_fixed) {
		seq_buf_printf(text, "%s fixed: %s\n", m->mod->name, m->why_fixed);
		return;
	}

	for (int i = 0; i < ARRAY_SIZE(m->generations); i++) {
		if (m->generations[i].token) {
			oldest = min(oldest, m->generations[i].born);
			live++;
		}
	}

	/* An address ages only while its code is in use. */
	oldest = READ_ONCE(adelie_unused) && live < 2 ? now :
		 clamp(READ_ONCE(adelie_rest_ended), oldest, now);

	seq_buf_printf(text, "%s moves=%llu period_us=%llu generations=%u oldest_us=%lld late_moves=%llu\n",
		       m->mod->name, m->moves, m->period_ns / NSEC_PER_USEC, live,
		       ktime_us_delta(now, oldest), m->late_moves);
}

void adelie_describe(struct seq_buf *text, unsigned int *next)
{
	guard(adelie)();
	for (; *next < adelie_modules_end && seq_buf_buffer_left(text) >= LINE_SIZE; ++*next) {
		const struct adelie_module *m = adelie_modules[*next];

		if (!*next)
			describe_stacks(text);
		else if (m && (m->why_fixed || m->size))
			describe_module(text, m);
	}
}

static int show(struct seq_file *file, void *unused)
{
	DECLARE_SEQ_BUF(text, 2 * LINE_SIZE);
	unsigned int next = 0;

	do {
		seq_buf_clear(&text);
		adelie_describe(&text, &next);
		seq_puts(file, seq_buf_str(&text));
	} while (seq_buf_used(&text));

	return 0;
}

static int __init create_file(void)
{
	proc_create_single("adelie", 0400, NULL, show);
	return 0;
}
fs_initcall(create_file);
