// SPDX-License-Identifier: GPL-2.0-only
/* A module whose calls are timed in a process. The real plugin and link step build it. */

#include <linux/delay.h>
#include <linux/module.h>

#include "calls.h"

#define MOVING	__section("moving")
#define EIGHT_TIMES(call)	({ call; call; call; call; call; call; call; call; })

static MOVING void call_brief(unsigned long rounds)
{
	while (rounds--)
		EIGHT_TIMES(__rcu_read_lock());
}

static MOVING void call_sleeper(unsigned long rounds)
{
	while (rounds--)
		EIGHT_TIMES(msleep(20));
}

static MOVING void do_nothing(unsigned long rounds)
{
}

const struct calls calls = { call_brief, call_sleeper, do_nothing };

MODULE_DESCRIPTION("xenveil's benchmark of calls");
MODULE_LICENSE("GPL");
